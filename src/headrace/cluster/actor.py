"""A worker as Ray sees it. It imports the model's code only once it is told to start."""

import gc
import logging
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from headrace.cluster.messages import Address
from headrace.cluster.roster import Charter, Claim, Facts
from headrace.core.load import Load
from headrace.core.pools import Role

if TYPE_CHECKING:
    from headrace.cluster.hosting import Host

Answer = TypeVar("Answer")


def settle_in(environment: Mapping[str, str], name: str) -> None:
    """For a process that Ray has started. Ray passes what it logs on to the front end."""
    os.environ.update(environment)
    logging.basicConfig(format=f"{name}: %(message)s", level=logging.WARNING)
    logging.getLogger("headrace").setLevel(logging.INFO)


class Worker:
    _host: "Host"

    def __init__(self, environment: Mapping[str, str], name: str) -> None:
        settle_in(environment, name)

    def whereabouts(self) -> tuple[int, str]:
        return os.getpid(), ray.get_runtime_context().get_node_id()

    def start(self, charter: Charter, role: Role, slot: int, claim: Claim, secret: bytes) -> tuple[Address, Facts]:
        """`slot` is its number in the pool, which its successor has too."""
        from headrace.cluster.hosting import ModelHost, TowerHost
        from headrace.service.budget import Tenancy
        from headrace.weights.folder import ModelFolder

        self._prepared = charter.prepare and charter.prepare()  # its effect lasts while this is kept
        options = charter.pools.options_of(role, charter.options)
        folder = options.cache_dir and options.cache_dir / f"{role}-{slot}"
        options = options.model_copy(update=dict(threads=claim.threads, cache_dir=folder))
        model = ModelFolder.find(charter.model, charter.revision)
        own = model, options, Tenancy(True, claim.share_bytes, hands_over=True), secret
        ip, keeps_tower = ray.util.get_node_ip_address(), not charter.pools.encode.most
        self._host = TowerHost(*own, ip) if role == "encode" else ModelHost(*own, ip, keeps_tower)
        gc.freeze()  # or each full collection would stall the streams while it walks torch's objects
        return self._host.port.address, self._host.facts

    def load(self) -> Load:
        """Raises if it can no longer work."""
        self._host.check()
        return self._host.load()

    def call(self, work: Callable[..., Answer], *arguments: Any) -> Answer:
        return work(self._host, *arguments)

    def close(self) -> None:
        self._host.close()
