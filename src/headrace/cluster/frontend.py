"""A service whose model runs in separate workers. Ray says where they are, and requests reach them over TCP links."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from headrace.cluster.dispatcher import Dispatcher
from headrace.cluster.membership import ClusterClient, ClusterConfig, Membership, WorkerEntry
from headrace.cluster.messages import DECODER, Link, Message
from headrace.cluster.prefix_index import PrefixIndex
from headrace.cluster.router import WorkerHandle
from headrace.comm.channel import Address, Channel, Payload
from headrace.core.errors import EngineError, LoadError
from headrace.core.fields import Json
from headrace.core.load import MemoryUse, SchedulerStats
from headrace.core.request import Request
from headrace.models.registry import Architecture
from headrace.service.model_files import find_model
from headrace.service.service import Service

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5  # The pause between two requests for the supervisor's list of workers.
CONNECT_TIMEOUT_SECONDS = 30  # The start fails if some loaded worker cannot be reached for this long.


class FrontEnd(Service):
    """Connects a `Dispatcher` to real links and threads, and keeps its workers the same as the supervisor's."""

    def __init__(
        self,
        cluster_config: ClusterConfig,
        cluster_client: ClusterClient,
        name: str | None = None,
        media_hosts: Sequence[str] = (),
    ) -> None:
        """Returns once every worker has loaded and has answered over its link."""
        folder = find_model(cluster_config.model, cluster_config.revision)
        architecture = Architecture.read(folder.path)
        super().__init__(
            name or cluster_config.model, folder.path, architecture.config, cluster_config.options, media_hosts
        )
        self.cluster_client = cluster_client
        self._lock = threading.RLock()  # Guards the dispatcher, which each link's thread and the API's threads call.
        self._closed = threading.Event()
        self._failure: EngineError | None = None
        try:
            self._membership = self._wait_until_workers_have_loaded()
        except BaseException:
            cluster_client.leave()
            raise
        assert self._membership.info
        self._info = self._membership.info

        self.dispatcher = Dispatcher(
            self.name,
            stage_ids=_random_stage_ids(),
            enable_prefix_caching=cluster_config.options.prefix_cache,
            has_encode_workers=cluster_config.disagg.encode.maximum > 0,
            num_blocks=self._info.num_blocks,
        )
        self.metrics = self.dispatcher.metrics
        for rank, (weight_bytes, cache_bytes_per_token) in enumerate(self._info.rank_sizes):
            self.metrics.describe_rank(rank, weight_bytes, cache_bytes_per_token)
        takes_images = self._info.max_image_tokens is not None
        processor = architecture.multimodal_processor(folder.path) if takes_images else None
        self._set_limits(self._info.max_model_len, processor, self._info.max_image_tokens or 0)

        self._update_links()
        self._poller = threading.Thread(target=self._poll_membership, name="headrace-membership", daemon=True)
        self._poller.start()
        self._wait_until_workers_are_reachable()

    @property
    def status(self) -> str:
        if self._closed.is_set() or self._failure:
            return "stopped"
        with self._lock:
            workers = self.dispatcher.workers.values()
            can_decode = any(worker.role == "decode" and worker.accepts_requests for worker in workers)
        if not can_decode:
            return "starting"
        return "busy" if self.dispatcher.requests else "ready"

    @property
    def failure(self) -> EngineError | None:
        return self._failure

    def num_waiting(self, unfinished: int) -> int:
        """Returns this front end's requests with no output yet, or all front ends' queued calls if those are more."""
        with self._lock:
            num_decoding = sum(1 for state in self.dispatcher.requests.values() if state.output_tokens)
            return max(unfinished - num_decoding, self.dispatcher.num_waiting_calls())

    def workers(self) -> list[Json]:
        with self._lock:
            reported_loads = {worker.name: worker.load for worker in self.dispatcher.workers.values()}
        return [_describe_worker(entry, reported_loads.get(entry.name)) for entry in self._membership.workers]

    def memory_use(self) -> MemoryUse:
        with self._lock:
            return self.dispatcher.memory_use()

    def close(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self.dispatcher.stop("the engine has stopped")
            for link in list(self.dispatcher.workers):
                link.close()
        self._poller.join(POLL_SECONDS * 4)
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

    def _wait_until_workers_have_loaded(self) -> Membership:
        while True:
            membership = self.cluster_client.membership()
            if membership and membership.info:
                return membership
            if membership and membership.failure:
                raise LoadError(membership.failure)
            time.sleep(POLL_SECONDS / 2)

    def _wait_until_workers_are_reachable(self) -> None:
        deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
        while any(worker["state"] == "unreachable" for worker in self.workers()):
            if time.monotonic() > deadline:
                self.close()
                raise LoadError("the workers have started, and this machine cannot reach all of their ports")
            time.sleep(0.02)

    def _poll_membership(self) -> None:
        """Follows the supervisor's list. While Ray does not answer, requests go on with the workers that are known."""
        while not self._closed.wait(POLL_SECONDS):
            try:
                membership = self.cluster_client.membership() or self._membership
            except Exception as error:
                log.warning("Ray does not answer: %s", error)
                membership = self._membership
            if cause := self._reason_to_stop(membership):
                self._failure = EngineError(cause)
                return
            self._membership = membership
            self._update_links()

    def _reason_to_stop(self, membership: Membership) -> str | None:
        """After a supervisor has died, its successor may fail to start the workers, or may load other weights."""
        if membership.failure:
            return membership.failure
        if membership.info and membership.info.state_identity != self._info.state_identity:
            return "the workers were started again, and no longer run the same weights or kernels"
        return None

    def _update_links(self) -> None:
        """Closes the links to workers that are no longer listed, and opens one to each listed worker that has none.

        So a link that was lost is tried again, for as long as the supervisor lists its worker.
        """
        membership = self._membership
        unlinked: dict[Address, WorkerEntry] = {}
        if membership.info:
            unlinked = {entry.address: entry for entry in membership.workers if entry.address}
        with self._lock:
            for worker in list(self.dispatcher.workers.values()):
                if entry := unlinked.pop(worker.address, None):
                    worker.is_draining = entry.state == "draining"
                else:
                    worker.link.close()
            if not self._closed.is_set():
                for address, entry in unlinked.items():
                    self._connect(entry, address, membership.secret)

    def _connect(self, entry: WorkerEntry, address: Address, secret: bytes) -> None:
        link = Channel(address, secret, DECODER, self, name="link")
        worker = WorkerHandle(
            name=entry.name,
            role=entry.role,
            address=address,
            link=link,
            prefix_index=PrefixIndex(needs_snapshots=self._info.has_recurrent_state),
            is_draining=entry.state == "draining",
        )
        self.dispatcher.add_worker(worker)
        link.start()


def _random_stage_ids() -> Iterator[str]:
    """The ids are random because front ends that share workers must not use the same ones."""
    while True:
        yield secrets.token_hex(8)


def _describe_worker(entry: WorkerEntry, reported_load: SchedulerStats | None) -> Json:
    """Returns one item of `GET /workers`. `reported_load` is None if the worker has not answered this front end."""
    is_unreachable = entry.state == "ready" and reported_load is None
    return {
        "name": entry.name,
        "role": entry.role,
        "pid": entry.pid,
        "node": entry.node,
        "ranks": entry.ranks,
        "state": "unreachable" if is_unreachable else entry.state,
        "host": entry.address.host if entry.address else None,
        "load": asdict(reported_load or entry.load),
    }
