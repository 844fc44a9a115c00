"""Divides a Ray cluster's cores and memory among a service's workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace.cluster.membership import RankResources
from headrace.core.disagg import ROLES, DisaggConfig
from headrace.core.errors import LoadError
from headrace.core.options import Options

_EPSILON = 1e-9  # Added before rounding down, so that 2.9999999999 CPUs count as 3.


@dataclass(frozen=True)
class NodeSize:
    """What one node of the cluster has for workers."""

    cpus: float  # Ray's count, which is one for each hardware thread unless Ray was told otherwise.
    cores: int  # The physical cores that a process there may use.
    memory: int
    gpus: int = 0

    @staticmethod
    def from_ray_resources(resources: Mapping[str, float], cores: int, memory_limit: int) -> "NodeSize":
        """Ray sets 30% of a node's memory aside for its object store. Workers may use it, as the store stays empty."""
        memory = int(resources.get("memory", 0) + resources.get("object_store_memory", 0))
        return NodeSize(
            cpus=resources["CPU"], cores=cores, memory=min(memory, memory_limit), gpus=int(resources.get("GPU", 0))
        )


def plan_rank_resources(nodes: Sequence[NodeSize], options: Options, disagg: DisaggConfig) -> RankResources:
    """Gives every rank the same resources: the most with which all the workers fit on the nodes.

    If there are more ranks than cores, the ranks share cores.
    """
    if not nodes:
        raise LoadError("no node of the Ray cluster has a CPU for workers")
    if needs_gpus(options):
        _check_gpus(nodes, options, disagg)
        usable_nodes = [node for node in nodes if node.gpus]
        cpus = min(node.cpus / node.gpus for node in usable_nodes)  # With more, some GPU would be left without a CPU.
    else:
        max_ranks = max(disagg.ranks_for_role(role, options) for role in ROLES if disagg.count(role).maximum)
        cpus = _cpus_per_rank(nodes, max_ranks, _num_workers_to_fit(options, disagg))
        usable_nodes = [node for node in nodes if node.cpus + _EPSILON >= cpus * max_ranks]

    memory_bytes = int(min(node.memory * cpus / node.cpus for node in usable_nodes))
    cores_per_cpu = min(min(1, node.cores / node.cpus) for node in usable_nodes)
    if options.threads:
        threads = options.threads
        cpus = min(cpus, threads / cores_per_cpu)
    else:
        threads = max(1, math.floor(cpus * cores_per_cpu + _EPSILON))
    return RankResources(cpus=cpus, threads=threads, memory_bytes=memory_bytes)


def plan_stage_resources(
    nodes: Mapping[str, NodeSize], options: Options, driver_node: str, driver_bytes: int
) -> list[tuple[str, RankResources]]:
    """Chooses a node for each stage of a pipeline that has the cluster to itself, and what each of its ranks gets.

    Each stage in turn goes to the node that can give it the most memory, but every node gets one before any gets two.
    The stages on one node are consecutive, and share it equally. The driver's node comes first, and then the largest.
    """
    memory = {name: node.memory - (driver_bytes if name == driver_node else 0) for name, node in nodes.items()}
    counts = dict.fromkeys(sorted(nodes, key=lambda name: (name != driver_node, -memory[name], name)), 0)
    for _ in range(options.pipeline_parallel_size):
        free = [
            name for name in counts if not needs_gpus(options) or nodes[name].gpus >= (counts[name] + 1) * options.ranks
        ]
        if not free:
            gpus = ", ".join(str(node.gpus) for node in nodes.values())
            raise LoadError(
                f"there are too few GPUs: each stage needs {options.ranks}, and the Ray cluster's nodes have {gpus}"
                if nodes
                else "no node of the Ray cluster has a CPU for stages"
            )
        counts[max(free, key=lambda name: (counts[name] == 0, memory[name] / (counts[name] + 1)))] += 1

    places = []
    for name, count in counts.items():
        node = nodes[name]
        num_ranks = max(1, count * options.ranks)
        threads = options.threads or max(1, math.floor(min(node.cores, node.cpus) / num_ranks))
        cpus = min(node.cpus / num_ranks, threads * max(1, node.cpus / node.cores))
        places += [(name, RankResources(cpus, threads, memory[name] // num_ranks))] * count
    return places


def needs_gpus(options: Options) -> bool:
    return options.device.startswith("cuda")


def round_cpus_for_ray(cpus: float) -> float:
    """Rounds down to a number that Ray accepts: a whole number, or a fraction below 1 with four decimal places."""
    whole_cpus = math.floor(cpus + _EPSILON)
    if whole_cpus >= 1:
        return whole_cpus
    return math.floor(cpus * 1e4) / 1e4


def _num_workers_to_fit(options: Options, disagg: DisaggConfig) -> int:
    """Normally the nodes must have room for the most workers that the autoscaler may ask for.

    If --threads says what each worker should have, only the fewest must fit. Any more then make Ray's own autoscaler
    add machines. Each stage of a pipeline counts as a worker here, since Ray places it by itself.
    """
    counts = {role: disagg.count(role).minimum if options.threads else disagg.count(role).maximum for role in ROLES}
    return sum(count * disagg.stages_for_role(role, options) for role, count in counts.items())


def _cpus_per_rank(nodes: Sequence[NodeSize], ranks_per_worker: int, num_workers: int) -> float:
    """Returns the most CPUs that each rank can have, given that all of a worker's ranks must be on one node."""

    def all_workers_fit(cpus: float) -> bool:
        capacity = sum(math.floor(node.cpus / (cpus * ranks_per_worker) + _EPSILON) for node in nodes)
        return capacity >= num_workers

    # The best answer fills some node exactly, with some number of workers.
    candidates = {node.cpus / (count * ranks_per_worker) for node in nodes for count in range(1, num_workers + 1)}
    return max(filter(all_workers_fit, candidates))


def _check_gpus(nodes: Sequence[NodeSize], options: Options, disagg: DisaggConfig) -> None:
    """Refuses workers that the cluster's GPUs cannot hold, since Ray would wait for ever to place them."""
    gpus_by_worker = []
    for role in ROLES:
        count = disagg.count(role).minimum * disagg.stages_for_role(role, options)
        gpus_by_worker += [disagg.ranks_for_role(role, options)] * count
    gpus_by_node = [node.gpus for node in nodes]
    fits_in_total = sum(gpus_by_worker) <= sum(gpus_by_node)
    fits_on_nodes = all(
        _num_groups(gpus_by_worker, size) <= _num_groups(gpus_by_node, size) for size in set(gpus_by_worker)
    )
    if not fits_in_total or not fits_on_nodes:
        raise LoadError(
            f"there are too few GPUs: the workers need {sum(gpus_by_worker)}, up to {max(gpus_by_worker)} of them on "
            f"one node, and the Ray cluster's nodes have {', '.join(map(str, gpus_by_node))}"
        )


def _num_groups(gpu_counts: Sequence[int], size: int) -> int:
    """Returns how many groups of `size` GPUs these counts hold, if no group may span two of them."""
    return sum(count // size for count in gpu_counts)
