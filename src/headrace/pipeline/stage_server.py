"""One pipeline stage's side of the protocol in `messages.py`. It runs the driver's messages on a model runner."""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
from numpy.typing import NDArray

from headrace.comm.channel import Address, Channel, ChannelServer, Payload
from headrace.core.errors import RankError
from headrace.core.plan import SpanResult, StepPlan, StepResult
from headrace.pipeline import messages
from headrace.worker.block_table_diffs import PlanDecoder
from headrace.worker.runner import ModelRunner

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 0.2


class StageServer:
    """Listens for the driver and the previous stage. All work is done on one thread, to which `submit` hands tasks."""

    def __init__(
        self, runner: ModelRunner, submit: Callable[[Callable[[], None]], None], secret: bytes, host: str
    ) -> None:
        self._runner = runner
        self._stage = runner.model.stage
        self._submit = submit
        self._secret = secret
        self._driver: Channel | None = None
        self._next_stage: Channel | None = None
        self._queue: deque[tuple[messages.OrderedMessage, Payload]] = deque()
        self._activations: dict[int, tuple[messages.Activations, Payload]] = {}  # The keys are call ids.
        self._new_embeddings: dict[bytes, NDArray[np.float32]] = {}
        self._plan_decoders = {is_drafting: PlanDecoder() for is_drafting in (False, True)}
        self._cancelled_spans: dict[int, list[int]] = {}  # By call id. The links' threads write to this.
        self._running_call = 0
        self._failed_spans: Collection[int] = ()  # Those of the running step that an earlier stage has dropped.
        self._progress_sent_at = 0.0
        if runner.dropped_spans:
            runner.dropped_spans.poll_cancelled = self._poll_cancelled
        self._server = ChannelServer(host, self._open_link)
        self.address = self._server.address

    def on_message(self, link: Channel, message: messages.StageMessage, payload: Payload) -> None:
        match message:
            case messages.CancelSpans():
                self._cancelled_spans[message.call_id] = message.indices
            case messages.Hello():
                link.send(messages.Done(message.call_id))
            case _:
                self._submit(partial(self._handle, link, message, payload))

    def on_disconnect(self, link: Channel) -> None:
        """Closing the driver's link is how it learns that the next stage cannot be reached."""
        if link is self._driver or link is self._next_stage:
            self._close_links()

    def _open_link(self, peer: Address | socket.socket) -> Channel:
        patience = messages.MAX_MISSED_HEARTBEATS
        return Channel(
            peer, self._secret, messages.STAGE_DECODER, self, "stage", max_missed_heartbeats=patience
        ).start()

    def _close_links(self) -> None:
        for link in (self._driver, self._next_stage):
            if link:
                link.close()

    def _handle(
        self,
        link: Channel,
        message: messages.Connect | messages.Done | messages.Activations | messages.OrderedMessage,
        payload: Payload,
    ) -> None:
        if isinstance(message, messages.Connect):
            self._connect(link, message)
        elif self._driver is None:
            return
        elif isinstance(message, messages.Done):
            self._driver.send(message)
        elif isinstance(message, messages.Activations):
            if message.call_id > self._running_call:  # An older one was sent before the driver connected anew.
                self._activations[message.call_id] = message, payload
        elif link is self._driver:
            self._queue.append((message, payload))
        while self._queue and self._can_run(self._queue[0][0]):
            self._run(*self._queue.popleft())

    def _connect(self, driver: Channel, message: messages.Connect) -> None:
        self._close_links()
        self._queue.clear()
        self._activations.clear()
        self._new_embeddings.clear()
        self._cancelled_spans.clear()
        self._plan_decoders = {is_drafting: PlanDecoder() for is_drafting in (False, True)}
        self._running_call = message.call_id
        self._next_stage = None
        self._driver = driver
        if message.next_stage is None:
            driver.send(messages.Done(message.call_id))
            return
        self._next_stage = self._open_link(message.next_stage)
        self._next_stage.send(messages.Hello(message.call_id))
        if self._next_stage.is_closed:  # It may have failed before `on_disconnect` could know it.
            driver.close()

    def _can_run(self, message: messages.OrderedMessage) -> bool:
        if self._driver is None or self._driver.is_closed:
            return False
        if isinstance(message, messages.RunStep) and not self._stage.is_first and not message.plan.plan.drafting:
            return message.call_id in self._activations
        return True

    def _run(self, message: messages.OrderedMessage, payload: Payload) -> None:
        assert self._driver
        blocks = self._runner.blocks
        match message:
            case messages.RunStep():
                self._run_step(message)
            case messages.ImageEmbeddings():
                self._new_embeddings[message.key] = np.frombuffer(payload, np.float32).reshape(-1, message.width)
            case messages.CopyBlocks():
                blocks.copy(message.source, message.target)
            case messages.SettleSlot():
                blocks.settle(message.slot, message.position, message.pending)
            case messages.ReadBlocks():
                self._driver.send(messages.Done(message.call_id), b"".join(blocks.read(message.kind, message.blocks)))
            case messages.WriteBlocks():
                blocks.write(message.kind, message.blocks, memoryview(payload))
                self._driver.send(messages.Done(message.call_id))

    def _run_step(self, message: messages.RunStep) -> None:
        assert self._driver
        call_id = message.call_id
        self._running_call = call_id
        plan = self._plan_decoders[message.plan.plan.drafting].decode(message.plan)
        if message.image_keys is not None:
            self._runner.set_embeddings({key: self._new_embeddings.pop(key, None) for key in message.image_keys})
        activations, residual = self._activations.pop(call_id, (None, b""))
        errors = activations.span_errors if activations else {}

        results = [SpanResult() for _ in plan.spans]
        if len(errors) < len(plan.spans):
            self._failed_spans = errors
            results = self._compute(plan, residual)
        errors = {index: result.error for index, result in enumerate(results) if result.error} | errors
        for cancelled_call in [each for each in list(self._cancelled_spans) if each <= call_id]:
            del self._cancelled_spans[cancelled_call]

        if self._runner.expert_cache:
            self._send_progress()
        if self._next_stage:
            output = self._runner.read_stage_output().data.cast("B") if len(errors) < len(plan.spans) else b""
            self._next_stage.send(messages.Activations(call_id, errors), output)
        else:
            for index, error in errors.items():
                results[index].error = error
            self._driver.send(messages.StepDone(call_id, results))

    def _compute(self, plan: StepPlan, residual: Payload) -> StepResult:
        """An exception fails only this plan's spans, unless the stage's ranks have failed, which ends the process."""
        try:
            if len(residual):
                width = self._runner.model.residual_width
                self._runner.write_stage_input(np.frombuffer(residual, np.float32).reshape(-1, width))
            return self._runner.run(plan)
        except RankError:
            raise
        except Exception as error:
            # The error's own text stays in the log, since it may quote a path or another caller's tokens.
            log.exception("A step failed")
            return [SpanResult(error=f"the step failed with {type(error).__name__}; see the log") for _ in plan.spans]

    def _poll_cancelled(self, plan: StepPlan) -> Collection[int]:
        if self._driver is None or self._driver.is_closed:
            return range(len(plan.spans))
        if time.monotonic() - self._progress_sent_at > PROGRESS_SECONDS:
            self._send_progress()
        return [*self._failed_spans, *self._cancelled_spans.get(self._running_call, ())]

    def _send_progress(self) -> None:
        assert self._driver
        self._progress_sent_at = time.monotonic()
        self._driver.send(messages.Progress(self._running_call, self._runner.expert_stats()))
