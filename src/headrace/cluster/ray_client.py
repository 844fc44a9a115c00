"""A front end's dealings with Ray: it finds the service's supervisor, or starts one."""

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
from headrace.cluster.supervisor import CLOSING_SECONDS, NAMESPACE, Supervisor, describe_error
from headrace.core.errors import LoadError
from headrace.core.system import memory_limit, usable_threads

log = logging.getLogger(__name__)

ANSWER_SECONDS = 120

Answer = TypeVar("Answer")


class RayClient:
    """Ray must have been joined. `environment` is for the processes that it starts."""

    def __init__(self, name: str, cluster_config: ClusterConfig, environment: Mapping[str, str]) -> None:
        self._name, self._charter, self._environment = name, cluster_config, environment
        self._id = secrets.token_hex(8)
        self._supervisor: Any = None

    def membership(self) -> Membership | None:
        try:
            self._supervisor = self._supervisor or self._open()
            if roster := ray.get(self._supervisor.membership.remote(self._id, self._charter), timeout=ANSWER_SECONDS):
                return roster  # type: ignore[no-any-return]
            ray.kill(self._supervisor)  # its last front end has just left
        except RayActorError as error:
            if error.actor_init_failed:
                raise LoadError(f"Ray cannot run Headrace; is it installed on every node? {error}") from error
            log.warning("The supervisor has died, and its workers with it; starting them again")
        except RayError as error:
            raise LoadError(describe_error(error)) from error
        self._supervisor = None
        return None

    def call_workers(self, work: Callable[..., Answer], *arguments: Any) -> dict[str, Answer]:
        """Workers take turns, so that those on one machine can measure it."""
        answers = {}
        for entry, actor in ray.get(self._supervisor.actors.remote()):
            try:
                if entry.role != "encode":
                    answers[entry.name] = ray.get(actor.call.remote(work, *arguments))
            except RayError as error:
                log.warning("%s: %s", entry.name, describe_error(error))
        return answers

    def leave(self) -> None:
        with contextlib.suppress(RayError):
            if self._supervisor and ray.get(self._supervisor.leave.remote(self._id), timeout=CLOSING_SECONDS + 10):
                ray.kill(self._supervisor)

    def _open(self) -> Any:
        claim = plan_rank_resources(_measure_nodes(), self._charter.options, self._charter.disagg)
        named = dict(name=self._name, namespace=NAMESPACE, get_if_exists=True, lifetime="detached")
        return ray.remote(Supervisor).options(num_cpus=0, **named).remote(self._environment, self._charter, claim)


def _measure_nodes() -> list[NodeSize]:
    """Ray does not know a node's physical cores, so each node is asked."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    answers = []
    for node in nodes:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        answers.append(ray.remote(_measure_this_node).options(num_cpus=0, scheduling_strategy=there).remote())
    try:
        sizes = ray.get(answers, timeout=ANSWER_SECONDS)
    except RayError as error:
        raise LoadError(f"Ray cannot run Headrace; is it installed on every node? {error}") from error
    return [NodeSize.from_ray_resources(node["Resources"], *size) for node, size in zip(nodes, sizes, strict=True)]


def _measure_this_node() -> tuple[int, int]:
    return usable_threads(), memory_limit()
