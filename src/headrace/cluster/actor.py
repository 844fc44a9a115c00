"""A worker as Ray sees it. It imports the model's code only once it is told to start."""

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

Answer = TypeVar("Answer")


def setup_process(environment: Mapping[str, str], name: str) -> None:
    """For a process that Ray has started. Ray passes what it logs on to the front end."""
    os.environ.update(environment)
    logging.basicConfig(format=f"{name}: %(message)s", level=logging.WARNING)
    logging.getLogger("headrace").setLevel(logging.INFO)


class WorkerActor:
    _host: "WorkerHost"

    def __init__(self, environment: Mapping[str, str], name: str) -> None:
        setup_process(environment, name)

    def location(self) -> tuple[int, str]:
        return os.getpid(), ray.get_runtime_context().get_node_id()

    def start(
        self, cluster_config: ClusterConfig, role: Role, slot: int, claim: RankResources, secret: bytes
    ) -> tuple[Address, WorkerInfo]:
        """`slot` is its number in the pool, which its successor has too."""
        from headrace.cluster.worker_host import EncoderHost, ModelHost
        from headrace.service.memory_budget import MemoryContext
        from headrace.weights.folder import ModelFolder

        self._prepared = cluster_config.prepare and cluster_config.prepare()  # its effect lasts while this is kept
        options = cluster_config.disagg.options_for_role(role, cluster_config.options)
        folder = options.cache_dir and options.cache_dir / f"{role}-{slot}"
        options = options.model_copy(update=dict(threads=claim.threads, cache_dir=folder))
        model = ModelFolder.find(cluster_config.model, cluster_config.revision)
        own = model, options, MemoryContext(True, claim.memory_bytes, transfers_kv=True), secret
        ip, load_vision_tower = ray.util.get_node_ip_address(), not cluster_config.disagg.encode.maximum
        self._host = EncoderHost(*own, ip) if role == "encode" else ModelHost(*own, ip, load_vision_tower)
        gc.freeze()  # or each full collection would stall the streams while it walks torch's objects
        return self._host.server.address, self._host.info

    def load(self) -> SchedulerStats:
        """Raises if it can no longer work."""
        self._host.check()
        return self._host.load()

    def call(self, work: Callable[..., Answer], *arguments: Any) -> Answer:
        return work(self._host, *arguments)

    def close(self) -> None:
        self._host.close()
