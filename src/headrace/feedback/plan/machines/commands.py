"""The shell commands that start an arrangement, as docs/scaling.md gives them."""

from typing import NamedTuple

from headrace.core.disagg import DisaggConfig
from headrace.feedback.plan.machines.arrangement import Arrangement
from headrace.feedback.target import Target
from headrace.ops.native.library import MAX_ISA_VARIABLE

RAY_PORT = 6379
# Without this file, Ray asks cloud metadata addresses where it runs, even with its usage statistics off.
RAY_PREPARATION = ("echo 'max_workers: 0' > ~/ray_bootstrap_config.yaml", "export RAY_AUTH_MODE=token")


class Command(NamedTuple):
    machine: str
    text: str


def serve_command(model: str, arrangement: Arrangement) -> str:
    disagg = DisaggConfig(ray_address="auto" if len(arrangement.stages) > 1 else None)
    command = Target(model, arrangement.options, disagg=disagg).command("serve")
    if arrangement.instruction_set:
        return f"{MAX_ISA_VARIABLE}={arrangement.instruction_set} {command}"
    return command


def all_commands(model: str, arrangement: Arrangement) -> list[Command]:
    """Returns them in the order in which to run them, with one shell on each machine."""
    head, *others = [stage.machine for stage in arrangement.stages]
    commands = []
    if others:
        start_head = f"ray start --head --port {RAY_PORT} --disable-usage-stats --include-dashboard false"
        lines = [*RAY_PREPARATION, "ray get-auth-token --generate > /dev/null", start_head]
        commands += [Command(head.name, line) for line in lines]
    for machine in others:
        copy_token = f"mkdir -p ~/.ray && scp {head.host}:.ray/auth_token ~/.ray/"
        lines = [*RAY_PREPARATION, copy_token, f"ray start --address {head.host}:{RAY_PORT}"]
        commands += [Command(machine.name, line) for line in lines]
    return [*commands, Command(head.name, serve_command(model, arrangement))]
