"""The service that `serve`'s flags ask for: in this process, or in pools of workers."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

from headrace.cluster.front import FrontEnd
from headrace.cluster.joining import joined
from headrace.cluster.roster import Charter
from headrace.core.options import Options
from headrace.core.pools import Pools
from headrace.feedback.drills import plant_for_good
from headrace.models.registry import Architecture
from headrace.service.budget import Tenancy
from headrace.service.local import LocalService
from headrace.service.service import Service
from headrace.weights.folder import ModelFolder


@contextlib.contextmanager
def open_service(
    model: str, options: Options, pools: Pools, name: str | None, media_hosts: Sequence[str], drill: str | None
) -> Iterator[Service]:
    if not pools.are_used:
        with contextlib.closing(LocalService(model, options, name, Tenancy(owns_process=True), media_hosts)) as local:
            yield local
        return
    folder = ModelFolder.find(model)
    Architecture.read(folder.path)  # a wrong model should not have to wait for Ray
    place = folder.hub_name or str(folder.path.resolve())
    commit = folder.path.name if folder.hub_name else None  # A snapshot's folder is named for its commit.
    charter = Charter(place, options, pools, partial(plant_for_good, drill) if drill else None, commit)
    with joined(pools.ray_address) as environment:
        from headrace.cluster.liaison import RayLiaison

        liaison = RayLiaison(name or model, charter, environment)
        with contextlib.closing(FrontEnd(charter, liaison, name or model, media_hosts)) as front:
            yield front
