"""Starts and stops the recording of a service, in this process or in each of its workers."""

from typing import cast

from headrace.cluster.frontend import FrontEnd
from headrace.cluster.worker_host import ModelHost
from headrace.core.errors import EngineError
from headrace.feedback.trace.capture import Exchange, now
from headrace.feedback.trace.recorder import ServiceRecorder
from headrace.service.local import LocalService
from headrace.service.service import Service


class ProfilerSession:
    """Making and stopping one both wait for a step to end."""

    def __init__(self, service: Service, seconds: float) -> None:
        self._service, self._ends = service, now() + seconds * 1e9
        self.exchanges: list[Exchange] = []
        if isinstance(service, LocalService):
            self._recorder = service.thread.between_steps(lambda: ServiceRecorder(service, seconds)).result()
            self.exchanges = self._recorder.exchanges
        else:
            cast(FrontEnd, service).cluster_client.call_workers(_start_in_a_worker, seconds)

    @property
    def is_recording(self) -> bool:
        return self._recorder.is_recording if isinstance(self._service, LocalService) else now() < self._ends

    def stop(self) -> dict[str, str]:
        """Each worker's capture as JSON, by its name. A service of one process has the empty name."""
        if isinstance(self._service, LocalService):
            return {"": _stop(self._service, self._recorder)}
        return cast(FrontEnd, self._service).cluster_client.call_workers(_stop_in_a_worker)


def _stop(service: LocalService, recorder: ServiceRecorder) -> str:
    service.thread.between_steps(recorder.detach).result()
    return recorder.capture().model_dump_json()


def _start_in_a_worker(host: ModelHost, seconds: float) -> None:
    def attach() -> ServiceRecorder:
        if earlier := vars(host).get("recorder"):  # another front end's
            earlier.detach()
        recorder = ServiceRecorder(host.service, seconds)
        recorder.watch_station(host.endpoint)
        return recorder

    vars(host)["recorder"] = host.service.thread.between_steps(attach).result()


def _stop_in_a_worker(host: ModelHost) -> str:
    if not (recorder := vars(host).pop("recorder", None)):
        raise EngineError("it was not being traced")
    return _stop(host.service, recorder)
