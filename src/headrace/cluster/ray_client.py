"""A front end's connection to its service's supervisor on Ray. It starts the supervisor if there is none."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.cluster.membership import ClusterConfig, Membership
from headrace.cluster.resources import NodeSize, plan_rank_resources
from headrace.cluster.supervisor import CLOSE_TIMEOUT_SECONDS, NAMESPACE, Supervisor, describe_error
from headrace.core.errors import LoadError
from headrace.core.system import memory_limit, usable_threads

log = logging.getLogger(__name__)

CALL_TIMEOUT_SECONDS = 120

Result = TypeVar("Result")


class RayClient:
    """A `ClusterClient`, for use inside a `ray_session`."""

    def __init__(self, name: str, cluster_config: ClusterConfig, environment: Mapping[str, str]) -> None:
        """Front ends with the same `name` find the same supervisor. It and its workers run with `environment` set."""
        self._name = name
        self._config = cluster_config
        self._environment = environment
        self._front_end_id = secrets.token_hex(8)
        self._supervisor: Any = None

    def membership(self) -> Membership | None:
        try:
            if self._supervisor is None:
                self._supervisor = self._get_or_start_supervisor()
            call = self._supervisor.membership.remote(self._front_end_id, self._config)
            membership: Membership | None = ray.get(call, timeout=CALL_TIMEOUT_SECONDS)
            if membership:
                return membership
            # This supervisor's last front end has just left, and its workers have stopped. The next call starts anew.
            ray.kill(self._supervisor)
        except RayActorError as error:
            if error.actor_init_failed:
                raise _not_installed_error(error) from error
            log.warning("The supervisor has died, and its workers with it; starting them again")
        except RayError as error:
            raise LoadError(describe_error(error)) from error
        self._supervisor = None
        return None

    def call_workers(self, function: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
        """Calls one worker at a time, so that workers on the same machine do not disturb each other's measurements."""
        results = {}
        for entry, actor in ray.get(self._supervisor.actors.remote()):
            if entry.role == "encode":
                continue
            try:
                results[entry.name] = ray.get(actor.call.remote(function, *arguments))
            except RayError as error:
                log.warning("%s: %s", entry.name, describe_error(error))
        return results

    def leave(self) -> None:
        if self._supervisor is None:
            return
        with contextlib.suppress(RayError):
            call = self._supervisor.leave.remote(self._front_end_id)
            was_last = ray.get(call, timeout=CLOSE_TIMEOUT_SECONDS + 10)
            if was_last:
                ray.kill(self._supervisor)

    def _get_or_start_supervisor(self) -> Any:
        resources = plan_rank_resources(_measure_nodes(), self._config.options, self._config.disagg)
        # A detached actor outlives the front end that started it, so the other front ends can go on.
        actor_class = ray.remote(Supervisor).options(
            num_cpus=0, name=self._name, namespace=NAMESPACE, get_if_exists=True, lifetime="detached"
        )
        return actor_class.remote(self._environment, self._config, resources)


def _measure_nodes() -> list[NodeSize]:
    """Ray does not know a node's physical cores, so this runs a task on each node to count them."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    calls = []
    for node in nodes:
        on_that_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        calls.append(ray.remote(_measure_this_node).options(num_cpus=0, scheduling_strategy=on_that_node).remote())
    try:
        measurements = ray.get(calls, timeout=CALL_TIMEOUT_SECONDS)
    except RayError as error:
        raise _not_installed_error(error) from error
    return [
        NodeSize.from_ray_resources(node["Resources"], cores, memory)
        for node, (cores, memory) in zip(nodes, measurements, strict=True)
    ]


def _measure_this_node() -> tuple[int, int]:
    return usable_threads(), memory_limit()


def _not_installed_error(error: RayError) -> LoadError:
    return LoadError(f"Ray cannot run Headrace; is it installed on every node? {error}")
