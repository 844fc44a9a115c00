"""The service that `serve`'s flags ask for: in this process, or in pools of workers."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

from headrace.cluster.frontend import FrontEnd
from headrace.cluster.joining import ray_session
from headrace.cluster.membership import ClusterConfig
from headrace.core.disagg import DisaggConfig
from headrace.core.options import Options
from headrace.feedback.drills import plant_for_good
from headrace.models.registry import Architecture
from headrace.service.local import LocalService
from headrace.service.memory_budget import MemoryContext
from headrace.service.service import Service
from headrace.weights.folder import ModelFolder


@contextlib.contextmanager
def open_service(
    model: str, options: Options, pools: DisaggConfig, name: str | None, media_hosts: Sequence[str], drill: str | None
) -> Iterator[Service]:
    if not pools.is_enabled:
        with contextlib.closing(
            LocalService(model, options, name, MemoryContext(owns_process=True), media_hosts)
        ) as local:
            yield local
        return
    folder = ModelFolder.find(model)
    Architecture.read(folder.path)  # a wrong model should not have to wait for Ray
    place = folder.hub_name or str(folder.path.resolve())
    commit = folder.path.name if folder.hub_name else None  # A snapshot's folder is named for its commit.
    cluster_config = ClusterConfig(place, options, pools, partial(plant_for_good, drill) if drill else None, commit)
    with ray_session(pools.ray_address) as environment:
        from headrace.cluster.ray_client import RayClient

        cluster_client = RayClient(name or model, cluster_config, environment)
        with contextlib.closing(FrontEnd(cluster_config, cluster_client, name or model, media_hosts)) as front:
            yield front
