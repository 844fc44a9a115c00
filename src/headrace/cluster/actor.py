"""The Ray actor that runs one worker. It imports the model's code only when it is told to start."""

import gc
import logging
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from headrace.cluster.membership import ClusterConfig, RankResources, WorkerInfo
from headrace.cluster.messages import Address
from headrace.core.disagg import Role
from headrace.core.load import SchedulerStats

if TYPE_CHECKING:
    from headrace.cluster.worker_host import WorkerHost

Result = TypeVar("Result")


def setup_process(environment: Mapping[str, str], name: str) -> None:
    """Sets up the environment and logging of a process that Ray has started. Ray forwards its log to the front end."""
    os.environ.update(environment)
    logging.basicConfig(format=f"{name}: %(message)s", level=logging.WARNING)
    logging.getLogger("headrace").setLevel(logging.INFO)


class WorkerActor:
    """The supervisor calls these methods through Ray. Requests never come this way: they use the host's own links."""

    _host: "WorkerHost"

    def __init__(self, environment: Mapping[str, str], name: str) -> None:
        setup_process(environment, name)

    def location(self) -> tuple[int, str]:
        """Returns this process's id, and the id of the Ray node that it runs on."""
        return os.getpid(), ray.get_runtime_context().get_node_id()

    def start(
        self, cluster_config: ClusterConfig, role: Role, index: int, resources: RankResources, secret: bytes
    ) -> tuple[Address, WorkerInfo]:
        """Loads the model and starts to listen for links.

        `index` numbers the workers of one role. A replacement gets the same one, and so the same disk cache folder.
        """
        from headrace.cluster.worker_host import EncoderHost, ModelHost
        from headrace.service.memory_budget import MemoryContext
        from headrace.service.model_files import find_model

        if cluster_config.prepare:
            self._prepared = cluster_config.prepare()  # Its effect lasts only while the result is kept.
        options = cluster_config.disagg.options_for_role(role, cluster_config.options)
        cache_dir = options.cache_dir / f"{role}-{index}" if options.cache_dir else None
        options = options.model_copy(update={"threads": resources.threads, "cache_dir": cache_dir})
        model = find_model(cluster_config.model, cluster_config.revision)
        memory_context = MemoryContext(owns_process=True, share_bytes=resources.memory_bytes, transfers_kv=True)
        ip = ray.util.get_node_ip_address()
        if role == "encode":
            self._host = EncoderHost(model, options, memory_context, secret, ip)
        else:
            has_encode_workers = cluster_config.disagg.encode.maximum > 0
            self._host = ModelHost(model, options, memory_context, secret, ip, load_vision_tower=not has_encode_workers)
        # Without this, each full garbage collection would stall decoding while it walks torch's objects.
        gc.freeze()
        return self._host.server.address, self._host.info

    def load(self) -> SchedulerStats:
        """Returns the worker's load. This is also its health check, so it raises if the engine is stuck or dead."""
        self._host.check()
        return self._host.load()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return function(self._host, *arguments)

    def close(self) -> None:
        self._host.close()
