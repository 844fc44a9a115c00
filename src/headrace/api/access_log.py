"""The outermost middleware: it gives each HTTP request an id, and logs and counts how it ended.

No text of a prompt or a reply is logged. What a caller can choose, such as the path, is escaped and cut short, so that
it cannot pass for another line.
"""

import asyncio
import logging
import re
import secrets
import time
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.errors import CLIENT_CLOSED_REQUEST, error_response, loggable_reason
from headrace.api.generation_stats import GenerationStats
from headrace.api.paths import is_open
from headrace.core.request import PromptProgress

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 10.0  # A prefill that has advanced is logged this often.
MAX_FIELD_CHARACTERS = 200  # For the client's address, the method and the path.
MAX_REASON_CHARACTERS = 500
ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's SDKs read the first, and Anthropic's the second.
_VALID_ID = re.compile(r"[!-~]{1,128}")


def add_timestamps() -> None:
    """From now on, each line of the log begins with its time and level. Start-up's lines are left plain."""
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    for handler in logging.getLogger().handlers:
        handler.setFormatter(formatter)


class RequestRecord:
    """What is known of one HTTP request. The other layers find it in `scope["request_record"]`, and add to it."""

    def __init__(self, scope: Scope) -> None:
        given_id = Headers(scope=scope).get("x-request-id", "")
        self.id = given_id if _VALID_ID.fullmatch(given_id) else secrets.token_hex(8)
        self.path = _escape(scope["path"])
        self.arrived_at = time.monotonic()
        self.status: int | None = None  # This is set when the response begins.
        self.error: Exception | None = None
        self.stats: GenerationStats | None = None  # This is set once a generation request has been accepted.
        client = _escape(scope["client"][0]) if scope.get("client") else "-"
        self.log_prefix = f"{client} {self.id} {_escape(scope['method'])} {self.path}"

    @property
    def is_cancelled(self) -> bool:
        """Once the request is over, this says whether the client left before its reply was complete."""
        if self.stats is None or self.error:
            return False
        return self.stats.num_unfinished > 0 or "abort" in self.stats.finish_reasons


class AccessLog:
    """It runs on the event loop, so it has no lock."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.open_records: dict[RequestRecord, None] = {}  # Oldest first.
        self._requests_total = Counter(
            "http_requests", "HTTP requests answered", labelnames=["method", "handler", "status"], registry=registry
        )

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def logging_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._serve(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return logging_app

    async def _serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord(scope)
        scope["request_record"] = record

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                id_headers = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message.get("headers", ()), *id_headers]
            await send(message)

        self.open_records[record] = None
        progress_task = asyncio.create_task(_log_progress(record))
        try:
            await app(scope, receive, send_with_id)
        except Exception as error:
            record.error = error
            if record.status is None:
                await error_response(scope, error)(scope, receive, send_with_id)
            raise  # uvicorn logs the traceback, after this request's line.
        finally:
            progress_task.cancel()
            del self.open_records[record]
            self._finish(scope, record)

    def _finish(self, scope: Scope, record: RequestRecord) -> None:
        status = CLIENT_CLOSED_REQUEST if record.is_cancelled else record.status or 500
        is_polled = is_open(scope["path"]) or scope["path"] == "/status"
        if is_polled and not record.error:
            return
        # A label must have few values, so a method or a path that no route has is left out.
        route = scope.get("route")
        method, handler = (scope["method"], route.path) if route and status != 405 else ("-", "-")
        self._requests_total.labels(method, handler, f"{status // 100}xx").inc()
        details = _describe_outcome(record)
        seconds = time.monotonic() - record.arrived_at
        log.info("%s %d in %.2f s%s", record.log_prefix, status, seconds, f": {details}" if details else "")


async def _log_progress(record: RequestRecord) -> None:
    num_logged_tokens = None
    while not (record.stats and record.stats.is_prefilled):
        await asyncio.sleep(PROGRESS_SECONDS)
        progress = record.stats.progress if record.stats else None
        if progress and progress.processed not in (num_logged_tokens, progress.total):
            num_logged_tokens = progress.processed
            log.info("%s: %s", record.log_prefix, _describe_progress(progress))


def _describe_progress(progress: PromptProgress) -> str:
    percent = 100 * progress.processed // progress.total
    text = f"prefill at {percent}%, {progress.processed} of {progress.total} tokens"
    if progress.tokens_per_second:
        text += f", {progress.tokens_per_second:.1f} tokens/s, about {progress.seconds_left:.0f} s left"
    return text


def _describe_outcome(record: RequestRecord) -> str:
    stats = record.stats
    parts = []
    if record.error:
        reason = loggable_reason(record.error)[:MAX_REASON_CHARACTERS]
        parts.append(reason.encode("unicode_escape").decode())
    elif record.is_cancelled:
        parts.append("cancelled by the client")
    elif stats:
        parts.append(f"finish reason {', '.join(stats.finish_reasons)}")
    if stats:
        parts += _describe_tokens(stats, record.arrived_at)
    return "; ".join(parts)


def _describe_tokens(stats: GenerationStats, arrived_at: float) -> list[str]:
    progress = stats.progress
    if progress is None:
        return [f"{stats.num_prompt_tokens} tokens in, still queued"]
    prompt = f"{progress.total} tokens in, {progress.cache} of them cached"
    if not stats.is_prefilled:
        prompt += f", prefill ended at {progress.processed}"
    if progress.tokens_per_second:
        prompt += f", {progress.tokens_per_second:.1f} tokens/s"
    if stats.first_token_at is None:
        return [prompt]
    output = f"{stats.num_output_tokens} out"
    if stats.decode_tokens_per_second:
        output += f", {stats.decode_tokens_per_second:.1f} tokens/s"
    return [prompt, f"first token after {stats.first_token_at - arrived_at:.2f} s", output]


def _escape(text: str) -> str:
    """Percent-encodes spaces, control characters and all that is not ASCII."""
    return quote(text[:MAX_FIELD_CHARACTERS], safe="/:", errors="replace")
