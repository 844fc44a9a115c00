"""A service whose model runs in pools of workers. Ray says who they are; requests reach them over our own links."""

import logging
import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from headrace.cluster.channel import Channel
from headrace.cluster.dispatcher import Dispatcher
from headrace.cluster.membership import ClusterClient, ClusterConfig, Membership
from headrace.cluster.messages import Link, Message, Payload
from headrace.cluster.prefix_index import PrefixIndex
from headrace.cluster.router import WorkerHandle
from headrace.core.errors import EngineError, LoadError
from headrace.core.fields import Json
from headrace.core.request import Request
from headrace.models.registry import Architecture
from headrace.service.service import Service
from headrace.weights.folder import ModelFolder

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
REACHING_SECONDS = 30  # for the first links


class FrontEnd(Service):
    def __init__(
        self,
        cluster_config: ClusterConfig,
        cluster_client: ClusterClient,
        name: str | None = None,
        media_hosts: Sequence[str] = (),
    ) -> None:
        folder = ModelFolder.find(cluster_config.model, cluster_config.revision)
        architecture = Architecture.read(folder.path)
        super().__init__(name or cluster_config.model, folder.path, architecture.config, media_hosts)
        self._lock, self._closed = threading.RLock(), threading.Event()  # the first is over the dispatcher
        self._failure: EngineError | None = None
        self.cluster_client = cluster_client
        try:
            self._roster = self._await_workers()
        except BaseException:
            cluster_client.leave()
            raise
        assert self._roster.info
        self._facts = facts = self._roster.info
        names = iter(partial(secrets.token_hex, 8), None)
        self.dispatcher = Dispatcher(
            self.name,
            names,
            cluster_config.options.prefix_cache,
            cluster_config.disagg.encode.maximum > 0,
            facts.num_blocks,
        )
        self.metrics = self.dispatcher.metrics
        for rank, sizes in enumerate(facts.rank_sizes):
            self.metrics.describe_rank(rank, *sizes)
        sight = None if facts.max_image_tokens is None else architecture.multimodal_processor(folder.path)
        self._set_limits(facts.max_model_len, sight, facts.max_image_tokens or 0)
        self._link_up()
        self._watcher = threading.Thread(target=self._watch, name="headrace-roster", daemon=True)
        self._watcher.start()
        deadline = time.monotonic() + REACHING_SECONDS
        while any(worker["state"] == "unreachable" for worker in self.workers()):
            if time.monotonic() > deadline:
                self.close()
                raise LoadError("the workers have started, and this machine cannot reach all of their ports")
            time.sleep(0.02)

    @property
    def status(self) -> str:
        if self._closed.is_set() or self._failure:
            return "stopped"
        with self._lock:
            if not any(
                member.role == "decode" and member.accepts_requests for member in self.dispatcher.workers.values()
            ):
                return "starting"
        return "busy" if self.dispatcher.requests else "ready"

    @property
    def failure(self) -> EngineError | None:
        return self._failure

    def num_waiting(self, unfinished: int) -> int:
        """The workers' queues also hold other front ends' requests."""
        with self._lock:
            streams = sum(bool(flight.output_tokens) for flight in self.dispatcher.requests.values())
            return max(unfinished - streams, self.dispatcher.num_waiting_calls())

    def workers(self) -> list[Json]:
        with self._lock:
            loads = {member.name: member.load for member in self.dispatcher.workers.values()}
        return [
            dict(name=entry.name, role=entry.role, pid=entry.pid, node=entry.node, ranks=entry.ranks)
            | dict(state="unreachable" if entry.state == "ready" and not loads.get(entry.name) else entry.state)
            | dict(host=entry.address and entry.address.host, load=asdict(loads.get(entry.name) or entry.load))
            for entry in self._roster.workers
        ]

    def close(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self.dispatcher.stop("the engine has stopped")
            for link in list(self.dispatcher.workers):
                link.close()
        self._watcher.join(POLL_SECONDS * 4)
        self.cluster_client.leave()

    def on_message(self, link: Link, message: Message, payload: Payload) -> None:
        with self._lock:
            self.dispatcher.on_message(link, message, payload)

    def on_disconnect(self, link: Link) -> None:
        with self._lock:
            self.dispatcher.on_disconnect(link)

    def _submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            if not self.is_alive:
                raise self._failure or EngineError("the engine has stopped")
            self.dispatcher.add(requests)

    def _cancel(self, requests: Sequence[Request]) -> None:
        with self._lock:
            for request in requests:
                self.dispatcher.abort(request)

    def _await_workers(self) -> Membership:
        while not (roster := self.cluster_client.membership()) or not roster.info:
            if roster and roster.failure:
                raise LoadError(roster.failure)
            time.sleep(POLL_SECONDS / 2)
        return roster

    def _watch(self) -> None:
        """While Ray does not answer, requests go on with the workers that are known."""
        while not self._closed.wait(POLL_SECONDS):
            try:
                roster = self.cluster_client.membership() or self._roster
            except Exception as error:
                log.warning("Ray does not answer: %s", error)
                roster = self._roster
            if cause := roster.failure or self._mismatch(roster):
                self._failure = EngineError(cause)
                return
            self._roster = roster
            self._link_up()

    def _mismatch(self, roster: Membership) -> str | None:
        is_same = not roster.info or roster.info.state_identity == self._facts.state_identity
        return None if is_same else "the workers were started again, and no longer run the same weights or kernels"

    def _link_up(self) -> None:
        """A link that was lost is tried again, for as long as the supervisor has its worker."""
        roster = self._roster
        entries = {entry.address: entry for entry in roster.workers if entry.address and roster.info}
        with self._lock:
            for member in list(self.dispatcher.workers.values()):
                if entry := entries.pop(member.address, None):
                    member.is_draining = entry.state == "draining"
                else:
                    member.link.close()
            for address, entry in entries.items() if not self._closed.is_set() else ():
                link, directory = (
                    Channel(address, roster.secret, self, "link"),
                    PrefixIndex(self._facts.has_recurrent_state),
                )
                self.dispatcher.add_worker(
                    WorkerHandle(entry.name, entry.role, address, link, directory, entry.state == "draining")
                )
                link.start()
