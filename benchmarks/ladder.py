"""The ladder: W8A8 with the prefix cache, and then one serving technique after another, where memory binds.

The hardware is two devices, each half of the cores and a `--memory` that is too small for the model, so that experts
come from disk. Until tensor parallelism joins them, each is a replica with half of the conversations. The workload is
four made-up conversations of coding agents. Every run starts its servers afresh, and the rungs take turns.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import servers
from benchmarks.models import WORK, model_folder
from benchmarks.plots import save_bars
from benchmarks.report import print_table
from benchmarks.sessions import Outcome, Session, converse, made_up_trace, reusable
from headrace.core.state import REPLAY_BUFFER_TOKENS
from headrace.core.system import usable_threads

CONVERSATIONS = 4
TURNS = 6
# ReplaySSM has no flag, since a server measures whether it pays. This program fixes the choice in the server's own
# process. Disaggregated workers are other processes, so they still measure.
WITH_REPLAY = """
import functools
from headrace.cli.main import main
from headrace.service import placement
placement.SchedulerConfig = functools.partial(placement.SchedulerConfig, replay_tokens={})
main()
"""


@dataclass(frozen=True)
class Setup:
    replay_tokens: int = 0
    cache: str = "bfloat16"
    quantization: str = "w8a8"
    speculate: str = "off"
    joined_by: tuple[str, ...] = ()  # These flags make one server of both devices.

    def flags(self) -> list[str]:
        formats = ["--quantization", self.quantization, "--kv-cache-dtype", self.cache]
        return [*formats, "--speculate", self.speculate, *self.joined_by]


TENSOR_PARALLEL = "--tensor-parallel-size", "2"
PIPELINE = "--pipeline-parallel-size", "2"
DISAGGREGATED = "--encode", "1", "--prefill", "1", "--decode", "1"
RUNGS: dict[str, dict[str, object]] = {
    "W8A8 and the prefix cache": {},
    "+ ReplaySSM": dict(replay_tokens=REPLAY_BUFFER_TOKENS),
    "+ mixed-precision cache": dict(cache="mixed"),
    "+ tensor parallelism": dict(joined_by=TENSOR_PARALLEL),
    "+ Layer Split": dict(joined_by=(*TENSOR_PARALLEL, "--layer-split")),
    "+ W4A8": dict(quantization="w4a8"),
    "+ speculation": dict(speculate="auto"),
    "A pipeline, in place of ranks": dict(joined_by=PIPELINE),
    # Two devices are two ranks, two stages or two workers. The workload has no images, so the encode worker only
    # saves the others the vision tower's memory.
    "Encode-Prefill-Decode, in place of ranks": dict(joined_by=DISAGGREGATED),
}


def run_rung(folder: Path, memory: str, setup: Setup, sessions: list[Session]) -> tuple[Outcome, float]:
    """Returns the outcome, and the bytes of experts that were read from disk."""
    program = WITH_REPLAY.format(setup.replay_tokens)
    with contextlib.ExitStack() as stack:
        replicas = [
            stack.enter_context(
                servers.headrace(folder, usable_threads() // 2, "--memory", memory, *setup.flags(), program=program)
            )
            for _ in range(1 if setup.joined_by else 2)
        ]
        outcome = converse(replicas, sessions)
        return outcome, sum(server.metric("headrace:expert_read_bytes_total") for server in replicas)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--memory", default="1.3GB", help="of each device")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rungs", nargs="+", type=int, help="the rungs to run, counted from 0; by default, all")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    folder = model_folder(arguments.model)
    sessions = made_up_trace(CONVERSATIONS, TURNS)
    # Experts are read from packed copies, which other benchmarks should not find.
    os.environ["HF_ASSETS_CACHE"] = str(WORK / "ladder")
    setups = {}
    setup = Setup()
    for name, change in RUNGS.items():
        setup = setups[name] = replace(setup, **change)
    names = [name for index, name in enumerate(RUNGS) if not arguments.rungs or index in arguments.rungs]
    for quantization, has_ranks in {
        (setups[name].quantization, TENSOR_PARALLEL[0] in setups[name].joined_by) for name in names
    }:
        command = [servers.HEADRACE, "quantize", folder, "--quantization", quantization]
        subprocess.run([*command, *(TENSOR_PARALLEL if has_ranks else ())], check=True, stdout=sys.stderr)

    runs: dict[str, list[tuple[Outcome, float]]] = {name: [] for name in names}
    for number in range(arguments.runs):
        for name in reversed(names) if number % 2 else names:
            runs[name].append(run_rung(folder, arguments.memory, setups[name], sessions))
            print(name, runs[name][-1], file=sys.stderr)

    medians = {name: statistics.median(outcome.seconds for outcome, _ in runs[name]) for name in names}
    gains = {name: next(iter(medians.values())) / seconds for name, seconds in medians.items()}
    rows = [
        [
            name,
            f"{statistics.median(read_bytes for _, read_bytes in runs[name]) / 1e9:.1f}",
            f"{statistics.median(outcome.reused for outcome, _ in runs[name]):.1%}",
            ", ".join(f"{outcome.seconds:.1f}" for outcome, _ in runs[name]),
            f"{gains[name]:.2f}x",
        ]
        for name in names
    ]
    prompt_tokens = sum(len(prompt) for turns in sessions for prompt, _ in turns)
    print(f"{prompt_tokens:,} prompt tokens, of which at most {reusable(sessions):.1%} can be reused.\n")
    print_table(["Rung", "GB read", "Reused", "Seconds", "Throughput"], rows)
    if arguments.plot:
        bars = [(name, gain, "") for name, gain in gains.items()]
        save_bars(
            arguments.plot,
            f"Throughput over the first rung: {arguments.model}, two devices of {arguments.memory}",
            bars,
        )


if __name__ == "__main__":
    main()
