"""Measures the nodes of a Ray cluster."""

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.cluster.actor import not_installed_error
from headrace.cluster.resources import NodeSize
from headrace.core.system import memory_limit, usable_threads

MEASURE_TIMEOUT_SECONDS = 120


def measure_nodes() -> dict[str, NodeSize]:
    """Returns the nodes with CPUs, by their ids. Ray does not know a node's physical cores, so a task counts them."""
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}
    calls = []
    for node_id in nodes:
        on_that_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        calls.append(ray.remote(_measure_this_node).options(num_cpus=0, scheduling_strategy=on_that_node).remote())
    try:
        measurements = ray.get(calls, timeout=MEASURE_TIMEOUT_SECONDS)
    except RayError as error:
        raise not_installed_error(error) from error
    return {
        node_id: NodeSize.from_ray_resources(node["Resources"], cores, memory)
        for (node_id, node), (cores, memory) in zip(nodes.items(), measurements, strict=True)
    }


def _measure_this_node() -> tuple[int, int]:
    return usable_threads(), memory_limit()
