"""Places a pipeline's stages on the nodes of a Ray cluster. Use it inside a `ray_session`."""

import logging
import os
from collections.abc import Mapping
from concurrent.futures import wait
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.cluster.actor import RayWorker
from headrace.cluster.membership import RankResources
from headrace.cluster.nodes import measure_nodes
from headrace.cluster.resources import needs_gpus, plan_stage_resources, round_cpus_for_ray
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.ops.native.library import MAX_ISA_VARIABLE
from headrace.pipeline.launcher import StageProcess

log = logging.getLogger(__name__)

PLACEMENT_WARNING_SECONDS = 30
PLACEMENT_TIMEOUT_SECONDS = 300


class RayLauncher:
    may_span_machines = True

    def __init__(self, environment: Mapping[str, str], resources: RankResources | None = None) -> None:
        """A pipeline that is one worker among others is given `resources` for each rank, and Ray chooses its nodes.

        Without them, it has the cluster to itself, and each stage takes its share of one node, however large that is.
        """
        self._environment = dict(environment)
        if MAX_ISA_VARIABLE in os.environ:
            self._environment[MAX_ISA_VARIABLE] = os.environ[MAX_ISA_VARIABLE]
        self._resources = resources

    def prepare(self, options: Options, driver_bytes: int) -> None:
        self._options = options
        self._places: list[tuple[str | None, RankResources]]
        if self._resources:
            self._places = [(None, self._resources)] * options.pipeline_parallel_size
        else:
            own_node = ray.get_runtime_context().get_node_id()
            self._places = list(plan_stage_resources(measure_nodes(), options, own_node, driver_bytes))

    def start(self, index: int) -> StageProcess:
        """If the stage's node has gone, Ray takes any node with room, such as the same machine after a reboot."""
        options = self._options
        node, resources = self._places[index]
        strategy: Any = NodeAffinitySchedulingStrategy(node, soft=True) if node else "SPREAD"
        worker = RayWorker(
            f"stage {index}",
            self._environment,
            num_cpus=round_cpus_for_ray(resources.cpus * options.ranks),
            num_gpus=options.ranks if needs_gpus(options) else 0,
            scheduling_strategy=strategy,
        )
        try:
            location = worker.locate()
            if not wait([location], PLACEMENT_WARNING_SECONDS).done:
                log.warning("Ray has yet to find a node with room for stage %d", index)
            if not wait([location], PLACEMENT_TIMEOUT_SECONDS - PLACEMENT_WARNING_SECONDS).done:
                raise LoadError(
                    f"no node has had room for stage {index} in {PLACEMENT_TIMEOUT_SECONDS} seconds; `ray status` "
                    "shows what is taken"
                )
            placed = location.result()
        except BaseException:
            worker.kill()
            raise
        device = "cuda" if needs_gpus(options) else options.device  # Ray shows a process only the GPUs that it has.
        return StageProcess(worker, placed.pid, placed.host, device, resources.threads, resources.memory_bytes)
