"""Starts and stops the recording of a service, whose engine is in this process or in prefill and decode workers."""

from collections.abc import Callable
from typing import cast

from headrace.cluster.frontend import FrontEnd
from headrace.cluster.worker_host import ModelHost
from headrace.core.errors import EngineError
from headrace.feedback.trace.capture import HttpRequestTimes, now
from headrace.feedback.trace.recorder import ServiceRecorder
from headrace.service.engine_service import EngineService
from headrace.service.service import Service

# In a worker's process, the recorder of its service from when a trace starts until the front end collects the capture.
_worker_recorders: dict[ModelHost, ServiceRecorder] = {}


class ProfilerSession:
    """One trace of a service, which begins when this is made. Making it and stopping it both wait for a step to end."""

    def __init__(self, service: Service, seconds: float) -> None:
        self._service = service
        self._deadline = now() + seconds * 1e9
        self._recorder: ServiceRecorder | None = None  # This is set only if the engine runs in this process.
        if isinstance(service, EngineService):
            self._recorder = service.thread.between_steps(lambda: ServiceRecorder(service, seconds)).result()
        else:
            cast(FrontEnd, service).cluster_client.call_workers(_start_in_worker, seconds)

    @property
    def is_recording(self) -> bool:
        if self._recorder:
            return self._recorder.is_recording
        return now() < self._deadline

    def record_request(self, route: str) -> Callable[[], None]:
        """Records that an HTTP request has arrived. Returns a function that records each part of its response."""
        request = HttpRequestTimes(route, now(), sent=[])
        if self._recorder:  # A front end has no capture of its own, so its requests are not kept.
            self._recorder.requests.append(request)
        return lambda: request.sent.append(now())

    def stop(self) -> dict[str, str]:
        """Returns each worker's capture as JSON, by the worker's name. A service in this process has the empty name."""
        if self._recorder:
            return {"": _stop_recorder(cast(EngineService, self._service), self._recorder)}
        return cast(FrontEnd, self._service).cluster_client.call_workers(_stop_in_worker)


def _stop_recorder(service: EngineService, recorder: ServiceRecorder) -> str:
    service.thread.between_steps(recorder.detach).result()
    return recorder.capture().model_dump_json()


def _start_in_worker(host: ModelHost, seconds: float) -> None:
    def attach() -> ServiceRecorder:
        if host in _worker_recorders:  # Another front end's trace is replaced by this one.
            _worker_recorders[host].detach()
        return ServiceRecorder(host.service, seconds)

    _worker_recorders[host] = host.service.thread.between_steps(attach).result()


def _stop_in_worker(host: ModelHost) -> str:
    if host not in _worker_recorders:
        raise EngineError("it was not being traced")
    return _stop_recorder(host.service, _worker_recorders.pop(host))
