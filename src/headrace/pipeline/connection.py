"""The driver's links to all stages, from one `Connect` until any link is lost."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from headrace.comm.channel import Address, Channel, Payload
from headrace.core.errors import StateLostError
from headrace.core.hooks import Hooks
from headrace.core.load import ExpertCacheStats
from headrace.core.plan import StepPlan, StepResult
from headrace.core.state import BlockKind, StateLayout
from headrace.pipeline import messages
from headrace.ranks import state_shards
from headrace.worker.block_table_diffs import EncodedPlan, PlanEncoder
from headrace.worker.step_embeddings import EmbeddingSender

# A write waits while the stages have this many bytes of earlier ones to take in, or one larger snapshot.
MAX_UNFINISHED_WRITE_BYTES = 16 << 20


@dataclass(frozen=True)
class StageLayouts:
    """The state as one process would hold it, which is how it is stored and sent, and each stage's part of that."""

    whole: StateLayout
    stages: Sequence[StateLayout]


class ConnectionListener(Protocol):
    """Its methods are called on the links' threads."""

    hooks: Hooks

    def on_progress(self, stage: int, expert_stats: ExpertCacheStats, plan: StepPlan | None) -> list[int]:
        """A stage has advanced in this plan. Returns the indices of the spans that it should drop."""

    def on_lost(self) -> None: ...


class _TracedFuture(Future[Any]):
    """Shows a profiler how long its caller waits for the stages."""

    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self._hooks = hooks

    def result(self, timeout: float | None = None) -> Any:
        if self.done():
            return super().result()
        with self._hooks.span("wait for stages"):
            return super().result(timeout)


@dataclass
class _Call:
    future: Future[Any]
    plan: StepPlan | None = None


class PipelineConnection:
    """Once a link is lost, all are closed, every future has `StateLostError`, and block operations do nothing.

    It is also the pipeline's `BlockStorage`. Only one thread may submit work.
    """

    def __init__(
        self,
        addresses: Sequence[Address],
        secret: bytes,
        layouts: StageLayouts,
        embeddings: Mapping[bytes, Tensor],
        call_ids: Iterator[int],
        listener: ConnectionListener,
    ) -> None:
        self._addresses = addresses
        self._layouts = layouts
        self._call_ids = call_ids
        self._listener = listener
        self._embedding_sender = EmbeddingSender(embeddings)
        self._plan_encoders = {is_drafting: PlanEncoder() for is_drafting in (False, True)}
        self._calls: dict[int, _Call] = {}
        self._writes: deque[tuple[Future[Payload], int]] = deque()  # Each unfinished write, with its size.
        self._lock = threading.Lock()
        self.failure: str | None = None
        patience = messages.MAX_MISSED_HEARTBEATS
        self._links = [
            Channel(address, secret, messages.DRIVER_DECODER, self, "pipeline", max_missed_heartbeats=patience)
            for address in addresses
        ]

    def open(self) -> None:
        """Returns once every stage has reached the next, or raises `StateLostError`."""
        for link in self._links:
            link.start()
        answers = []
        for link, next_stage in zip(self._links, [*self._addresses[1:], None], strict=True):
            call_id, answer = self._new_call()
            link.send(messages.Connect(call_id, next_stage))
            answers.append(answer)
        for answer in answers:
            answer.result()

    def close(self, cause: str) -> bool:
        """Returns False if it was closed already."""
        with self._lock:
            if self.failure:
                return False
            self.failure = cause
            calls = list(self._calls.values())
            self._calls.clear()
        for link in self._links:
            link.close()
        for call in calls:
            call.future.set_exception(StateLostError(cause))
        return True

    def submit(self, plan: StepPlan) -> Future[StepResult]:
        call_id, future = self._new_call(plan)
        encoded = self._plan_encoders[plan.drafting].encode(plan)
        image_keys = self._send_embeddings(plan)
        if not plan.drafting:
            message = messages.RunStep(call_id, _without_sampling(encoded), image_keys)
            for link in self._links[:-1]:
                link.send(message)
        self._links[-1].send(messages.RunStep(call_id, encoded, image_keys))
        return future

    def submit_read(self, kind: BlockKind, blocks: Sequence[int]) -> Future[Iterable[memoryview]]:
        merged = _TracedFuture(self._listener.hooks)
        shards: list[Future[Payload]] = []
        for link in self._links:
            call_id, shard = self._new_call()
            link.send(messages.ReadBlocks(call_id, kind, list(blocks)))
            shards.append(shard)

        def merge() -> None:
            try:
                payloads = [shard.result() for shard in shards]
            except StateLostError as error:
                merged.set_exception(error)
                return
            merged.set_result(
                [state_shards.merge_shards(kind, self._layouts.whole, self._layouts.stages, payloads).data]
            )

        _when_all_done(shards, merge)
        return merged

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None:
        if source:
            self._broadcast(messages.CopyBlocks(list(source), list(target)))

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        if pending:
            self._broadcast(messages.SettleSlot(slot, position, pending))

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> Iterable[memoryview]:
        return self.submit_read(kind, blocks).result()

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None:
        writes = self._writes
        while writes and (writes[0][0].done() or sum(size for _, size in writes) > MAX_UNFINISHED_WRITE_BYTES):
            wait([writes.popleft()[0]])
        for link, layout in zip(self._links, self._layouts.stages, strict=True):
            shard = state_shards.extract_shard(kind, self._layouts.whole, layout, data)
            call_id, future = self._new_call()
            link.send(messages.WriteBlocks(call_id, kind, list(blocks)), shard)
            writes.append((future, len(shard)))

    def on_message(self, link: Channel, message: messages.DriverMessage, payload: Payload) -> None:
        if isinstance(message, messages.Progress):
            call = self._calls.get(message.call_id)
            plan = call.plan if call else None
            indices = self._listener.on_progress(self._links.index(link), message.expert_stats, plan)
            if indices:
                self._broadcast(messages.CancelSpans(message.call_id, indices))
            return
        with self._lock:
            call = self._calls.pop(message.call_id, None)
        if call:
            call.future.set_result(message.results if isinstance(message, messages.StepDone) else payload)

    def on_disconnect(self, link: Channel) -> None:
        index = self._links.index(link)
        what = "has been silent for too long" if link.has_timed_out else "has ended"
        cause = f"the link to stage {index} at {self._addresses[index].host} {what}"
        if self.close(cause):
            self._listener.on_lost()

    def _new_call(self, plan: StepPlan | None = None) -> tuple[int, Future[Any]]:
        call_id = next(self._call_ids)
        future = _TracedFuture(self._listener.hooks)
        with self._lock:
            if self.failure:
                future.set_exception(StateLostError(self.failure))
            else:
                self._calls[call_id] = _Call(future, plan)
        return call_id, future

    def _broadcast(self, message: messages.StageMessage, payload: Payload = b"") -> None:
        for link in self._links:
            link.send(message, payload)

    def _send_embeddings(self, plan: StepPlan) -> list[bytes] | None:
        """Every stage gets them, because they also hold M-RoPE's positions, and the MTP layer reads them too."""
        embeddings = self._embedding_sender.changes_for(plan)
        if embeddings is None:
            return None
        for key, rows in embeddings.items():
            if rows is not None:
                self._broadcast(messages.ImageEmbeddings(key, rows.shape[1]), rows.tobytes())
        return list(embeddings)


def _without_sampling(encoded: EncodedPlan) -> EncodedPlan:
    """Only the last stage has the LM head."""
    spans = tuple(replace(span, draws=(), scoring=None) for span in encoded.plan.spans)
    return encoded._replace(plan=StepPlan(spans))


def _when_all_done(futures: Sequence[Future[Any]], callback: Callable[[], None]) -> None:
    if futures:
        futures[0].add_done_callback(lambda _: _when_all_done(futures[1:], callback))
    else:
        callback()
