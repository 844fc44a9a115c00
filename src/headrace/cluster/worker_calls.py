"""The functions that the supervisor and front ends call in a disaggregated worker's process.

The supervisor imports this module too, so it imports the model's code only when a worker starts.
"""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.cluster.joining import ray_session
from headrace.cluster.membership import ClusterConfig, RankResources, WorkerInfo
from headrace.comm.channel import Address
from headrace.comm.worker_main import WorkerContext
from headrace.core.disagg import Role
from headrace.core.imports import gc_paused_for_imports
from headrace.core.load import SchedulerStats

if TYPE_CHECKING:
    from headrace.cluster.worker_host import WorkerHost

Result = TypeVar("Result")


@dataclass(frozen=True)
class WorkerSetup:
    config: ClusterConfig
    role: Role
    index: int  # Its number within its role. A replacement gets the same one, and so the same disk cache folder.
    resources: RankResources
    secret: bytes
    host: str
    ray_address: str  # A pipeline joins Ray to place its stages.
    environment: dict[str, str]


@dataclass(frozen=True)
class _Started:
    host: "WorkerHost"
    resources: contextlib.ExitStack  # A pipeline's connection to Ray lasts only while this is kept.


def start(worker: WorkerContext, setup: WorkerSetup) -> tuple[Address, WorkerInfo]:
    """Loads the model and starts to listen for links."""
    with gc_paused_for_imports():
        from headrace.cluster.worker_host import EncoderHost, ModelHost
        from headrace.service.memory_budget import MemoryContext
        from headrace.service.model_files import find_model

    config = setup.config
    if config.prepare:
        config.prepare()
    options = config.disagg.options_for_role(setup.role, config.options)
    cache_dir = options.cache_dir / f"{setup.role}-{setup.index}" if options.cache_dir else None
    options = options.model_copy(update={"threads": setup.resources.threads, "cache_dir": cache_dir})
    model = find_model(config.model, config.revision)
    memory = MemoryContext(owns_process=True, share_bytes=setup.resources.memory_bytes, transfers_kv=True)
    resources = contextlib.ExitStack()
    host: WorkerHost
    if setup.role == "encode":
        host = EncoderHost(model, options, memory, setup.secret, setup.host)
    else:
        launcher = None
        if options.pipeline_parallel_size > 1:
            resources.enter_context(ray_session(setup.ray_address))
            from headrace.cluster.stage_launcher import RayLauncher

            launcher = RayLauncher(setup.environment, setup.resources)
        load_vision_tower = config.disagg.encode.maximum == 0
        host = ModelHost(model, options, memory, setup.secret, setup.host, load_vision_tower, launcher)
    worker.store(_Started(host, resources))
    gc.freeze()  # Without this, each full garbage collection would stall decoding while it walks torch's objects.
    return host.server.address, host.info


def load(worker: WorkerContext) -> SchedulerStats:
    """Returns the worker's load. This is also its health check, so it raises if the engine is stuck or dead."""
    host = worker.get(_Started).host
    host.check()
    return host.load()


def call_with_host(worker: WorkerContext, function: Callable[..., Result], *arguments: Any) -> Result:
    return function(worker.get(_Started).host, *arguments)


def close(worker: WorkerContext) -> None:
    worker.get(_Started).host.close()
