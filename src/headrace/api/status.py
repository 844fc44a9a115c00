"""GET /status: what the server is doing, for the page's live view. It has numbers, and no text of any prompt."""

import time
from dataclasses import asdict
from importlib import metadata

from headrace.api.access_log import AccessLog, RequestRecord
from headrace.api.admission import AdmissionControl
from headrace.api.generation_stats import GenerationStats
from headrace.core.fields import Json
from headrace.service.service import Service

MAX_LISTED_REQUESTS = 64
_STATES = ("prefill", "decode", "waiting")  # Requests are listed in this order.


class StatusReporter:
    """It reads only what is kept anyway, and never waits for the engine, whose step may take minutes."""

    def __init__(self, service: Service, admission: AdmissionControl, access_log: AccessLog) -> None:
        self._service = service
        self._admission = admission
        self._access_log = access_log
        self._version = metadata.version("headrace")
        self._started_at = time.monotonic()

    def report(self) -> Json:
        service = self._service
        requests = [_describe_request(record, record.stats) for record in self._access_log.open_records if record.stats]
        requests.sort(key=lambda request: _STATES.index(request["state"]))
        return {
            "model": service.name,
            "version": self._version,
            "status": self._admission.status,
            "uptime_seconds": time.monotonic() - self._started_at,
            "max_model_len": service.max_model_len,
            "takes_images": service.input_processor.multimodal is not None,
            "queue": {state: sum(request["state"] == state for request in requests) for state in _STATES},
            "requests": requests[:MAX_LISTED_REQUESTS],
            "speed": {
                "prefill": _total_speed(requests, "prefill"),
                "decode": _total_speed(requests, "decode"),
            },
            "memory": asdict(service.memory_use()),
            "totals": service.metrics.totals(),
            "workers": service.workers(),
        }


def _describe_request(record: RequestRecord, stats: GenerationStats) -> Json:
    progress = stats.progress
    if progress is None:
        state = "waiting"
        speed = None
    elif not stats.is_prefilled:
        state = "prefill"
        speed = progress.tokens_per_second
    else:
        state = "decode"
        speed = stats.decode_tokens_per_second
    return {
        "id": record.id,
        "path": record.path,
        "state": state,
        "seconds": time.monotonic() - record.arrived_at,
        "prompt_tokens": stats.num_prompt_tokens,
        "prompt_progress": asdict(progress) if progress else None,
        "seconds_left": progress.seconds_left if progress and state == "prefill" else None,
        "output_tokens": stats.num_output_tokens,
        "tokens_per_second": speed,
    }


def _total_speed(requests: list[Json], state: str) -> float:
    return float(sum(request["tokens_per_second"] or 0 for request in requests if request["state"] == state))
