"""Records a running service: the spans of its engine, API and disk cache, and the ops of every rank and stage."""

import contextlib
import threading
from collections.abc import Iterator

from headrace.core.options import REQUEST_OPTIONS, Options
from headrace.core.system import available_memory, resident_memory
from headrace.feedback.trace.capture import ENGINE, MAX_OP_CALLS, Capture, HttpRequestTimes, Interval, ServedModel, now
from headrace.feedback.trace.gil_monitor import GilMonitor
from headrace.feedback.trace.model_recorder import ModelRecorder
from headrace.feedback.trace.pipeline_recorder import PipelineRecorder
from headrace.service.engine_service import EngineService
from headrace.service.local import LocalService
from headrace.service.memory_budget import DEFAULT_MEMORY_UTILIZATION
from headrace.service.pipeline_service import PipelineService
from headrace.weights.manifest import is_packed

# A report's next command must not have these. `bench` takes no REQUEST_OPTIONS, and the server holds its cache folder.
UNTRACED_OPTIONS = {*REQUEST_OPTIONS, "cache_dir"}


class ServiceRecorder:
    """Records from when it is made until `detach`, or for at most `seconds`. Do both on the engine's thread."""

    def __init__(self, service: EngineService, seconds: float) -> None:
        self._service = service
        self._engine_thread = threading.current_thread()
        self.requests: list[HttpRequestTimes] = []  # The HTTP middleware appends to this.
        self._model = _record_model(service)
        self._driver = self._model.driver

        self.is_recording = True
        self._start = now()
        self._end = self._start
        self._deadline = self._start + round(seconds * 1e9)
        self._is_stopping = False
        self._is_engine_in_span = False
        # The time since which the engine has had nothing to do, or None if it has work.
        self._idle_since: int | None = None if service.engine.has_requests else self._start
        self._last_step_was_empty = False
        self._has_waited_for_stages = False  # In the current outermost span.
        self._gil_monitor = GilMonitor(self._engine_thread, after_sample=self._stop_at_limits)
        service.hooks.listener = self

    def detach(self) -> None:
        if not self.is_recording:
            return
        self._end = now()
        self._end_idle_interval(self._end)
        self.is_recording = False
        self._service.hooks.listener = None
        self._gil_monitor.stop()
        self._model.detach()

    def capture(self) -> Capture:
        """Returns all that was recorded. After `detach`, any thread may call this."""
        capture = self._model.capture(self._start, self._end)
        # A response may still be streaming, so its list of times is copied.
        capture.requests = [request._replace(sent=list(request.sent)) for request in self.requests]
        capture.gil_samples = [sample for sample in self._gil_monitor.samples if sample.resumed <= self._end]
        capture.served = _describe_model(self._service)
        return capture

    def span(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Records one of the spans that the service declares. Any thread may call this."""
        if threading.current_thread() is not self._engine_thread:
            return self._driver.span(name)
        if name == "wait for stages":
            self._has_waited_for_stages = True
        if name in ("disk read", "disk write") and self._has_decoding_requests():
            name += " beside streams"
        return self._driver.span(name) if self._is_engine_in_span else self._outermost_span(name)

    @contextlib.contextmanager
    def _outermost_span(self, name: str) -> Iterator[None]:
        """Records a span of the engine's thread that is inside no other, and the idle time between such spans."""
        self._end_idle_interval(now())
        self._is_engine_in_span = True
        self._has_waited_for_stages = False
        passes_before = self._model.num_passes
        try:
            with self._driver.span(name):
                yield
        finally:
            self._is_engine_in_span = False
            if name == "step":
                # A step that runs no pass means that every request is waiting, for example for another worker.
                self._last_step_was_empty = self._model.num_passes == passes_before and not self._has_used_stages()
            if self._last_step_was_empty or not self._service.engine.has_requests:
                self._idle_since = now()

    def _end_idle_interval(self, time: int) -> None:
        if self._idle_since is not None:
            self._driver.intervals.append(Interval("no requests", ENGINE, self._idle_since, time))
            self._idle_since = None

    def _has_used_stages(self) -> bool:
        running = self._service.engine.scheduler.running
        return self._has_waited_for_stages or any(sequence.is_in_flight for sequence in running)

    def _has_decoding_requests(self) -> bool:
        return any(sequence.is_decoding for sequence in self._service.engine.scheduler.running)

    def _stop_at_limits(self) -> None:
        """Asks the engine's thread to detach once the trace is too long or too large. It runs on the GIL monitor's."""
        if self._is_stopping or not self._service.is_alive:
            return
        if self._model.count_op_calls() > MAX_OP_CALLS or now() > self._deadline:
            self._is_stopping = True
            self._service.thread.between_steps(self.detach)


def _describe_model(service: EngineService) -> ServedModel:
    folder = service.loader.folder
    return ServedModel(
        location=folder.location,
        options=Options(**service.options.model_dump(exclude=UNTRACED_OPTIONS)),
        is_gguf=folder.gguf is not None,
        is_packed=is_packed(folder.path),
        supports_int8_kv_cache=service.loader.architecture.config.supports_int8_kv_cache,
        weight_bytes=service.model.placement.weights.total_bytes,
        max_memory_bytes=resident_memory() + int(DEFAULT_MEMORY_UTILIZATION * available_memory()),
    )


def _record_model(service: EngineService) -> ModelRecorder | PipelineRecorder:
    if isinstance(service, PipelineService):
        return PipelineRecorder(service.stage_group.stages, service.loader.architecture.config.num_hidden_layers)
    assert isinstance(service, LocalService)
    return ModelRecorder(service.runner, service.rank_executor)
