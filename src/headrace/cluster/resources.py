"""Shares out a Ray cluster's cores and memory among a service's workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace.cluster.membership import RankResources
from headrace.core.disagg import ROLES, DisaggConfig
from headrace.core.errors import LoadError
from headrace.core.options import Options


@dataclass(frozen=True)
class NodeSize:
    cpus: float  # As Ray counts them, which is one for each hardware thread unless it was told otherwise.
    cores: int  # The physical cores that a process there may use.
    memory: int
    gpus: int = 0

    @staticmethod
    def from_ray_resources(resources: Mapping[str, float], cores: int, memory_limit: int) -> "NodeSize":
        """Ray sets 30% of a node's memory aside for its object store. That stays empty here, so it takes no memory."""
        memory = int(resources.get("memory", 0) + resources.get("object_store_memory", 0))
        return NodeSize(resources["CPU"], cores, min(memory, memory_limit), int(resources.get("GPU", 0)))


def plan_rank_resources(nodes: Sequence[NodeSize], options: Options, pools: DisaggConfig) -> RankResources:
    """Every rank gets the same: the most with which all workers fit. Where ranks outnumber cores, they share them."""
    if not nodes:
        raise LoadError("no node of the Ray cluster has a CPU for workers")
    if needs_gpus(options):
        _check_gpus(nodes, options, pools)
        nodes = [node for node in nodes if node.gpus]
        cpus = min(node.cpus / node.gpus for node in nodes)  # So that no GPU is left without a CPU to drive it.
    else:
        ranks = max(pools.ranks_for_role(role, options) for role in ROLES if pools.count(role).maximum)
        cpus = _cpus_for_each_rank(nodes, ranks, options, pools)
        nodes = [node for node in nodes if node.cpus + 1e-9 >= cpus * ranks]
    memory = int(min(node.memory * cpus / node.cpus for node in nodes))
    cores_per_cpu = min(min(1, node.cores / node.cpus) for node in nodes)
    if options.threads:
        return RankResources(min(cpus, options.threads / cores_per_cpu), options.threads, memory)
    return RankResources(cpus, max(1, math.floor(cpus * cores_per_cpu + 1e-9)), memory)


def needs_gpus(options: Options) -> bool:
    return options.device.startswith("cuda")


def round_cpus_for_ray(cpus: float) -> float:
    """Ray takes whole numbers, or a fraction of one to four places."""
    return math.floor(cpus + 1e-9) or math.floor(cpus * 1e4) / 1e4


def _cpus_for_each_rank(nodes: Sequence[NodeSize], ranks: int, options: Options, pools: DisaggConfig) -> float:
    """For the most workers there may be.

    Where --threads says what each should have, it is for the fewest, so that a pool which grows asks Ray's autoscaler
    for more machines.
    """
    workers = sum(pools.count(role).minimum if options.threads else pools.count(role).maximum for role in ROLES)

    def all_fit(cpus: float) -> bool:
        return sum(math.floor(node.cpus / (cpus * ranks) + 1e-9) for node in nodes) >= workers

    return max(filter(all_fit, {node.cpus / (count * ranks) for node in nodes for count in range(1, workers + 1)}))


def _check_gpus(nodes: Sequence[NodeSize], options: Options, pools: DisaggConfig) -> None:
    """Ray would wait for ever for GPUs that do not exist."""
    wanted = [pools.ranks_for_role(role, options) for role in ROLES for _ in range(pools.count(role).minimum)]
    free = [node.gpus for node in nodes]
    if sum(wanted) > sum(free) or any(_room_for(ranks, free) < _room_for(ranks, wanted) for ranks in set(wanted)):
        raise LoadError(
            f"there are too few GPUs: the workers need {sum(wanted)}, up to {max(wanted)} of them on one node, "
            f"and the Ray cluster's nodes have {', '.join(map(str, free))}"
        )


def _room_for(ranks: int, gpu_counts: Sequence[int]) -> int:
    return sum(count // ranks for count in gpu_counts)
