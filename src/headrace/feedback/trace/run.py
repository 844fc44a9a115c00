"""Traces a server: one that is running, or one that is started and put under load for the purpose."""

import logging
import time
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from headrace.core.errors import LoadError
from headrace.feedback.bench.load import send_workload
from headrace.feedback.bench.workload import Workload
from headrace.feedback.report import Report
from headrace.feedback.servers import ServerClient, connect_to
from headrace.feedback.target import Target
from headrace.feedback.trace.access import fetch_token
from headrace.feedback.trace.capture import MAX_TRACE_SECONDS, Capture
from headrace.feedback.trace.perfetto import write_timeline
from headrace.feedback.trace.workers import analyze_workers

log = logging.getLogger(__name__)


def trace(target: Target, workload: Workload, seconds: float, timeline: Path) -> Report:
    """A running server is watched for `seconds` under its own traffic, unless a workload was asked for."""
    conversations = workload.conversations()
    with connect_to(target) as server:
        if is_ours_to_load := not target.is_url or bool(workload.model_fields_set):
            send_workload(server, workload.warm_up(), workload.warm_up().conversations())
        log.info("Tracing")
        start(server, MAX_TRACE_SECONDS if is_ours_to_load else seconds)
        try:
            if is_ours_to_load:
                send_workload(server, workload, conversations)
            else:
                time.sleep(seconds)
        finally:
            captures = stop(server)
    report = analyze_workers(captures, target)
    try:
        write_timeline(captures, timeline)
        report.files["a timeline for ui.perfetto.dev"] = str(timeline)
    except OSError as error:
        report.skipped["the timeline"] = f"cannot write {timeline}: {error.strerror}"
    return report


def start(server: ServerClient, seconds: float) -> None:
    server.post("/trace/start", {"seconds": seconds, "token": fetch_token(server)})


def stop(server: ServerClient) -> dict[str, Capture]:
    body = {"token": fetch_token(server)}
    try:
        captures = TypeAdapter(dict[str, Capture]).validate_json(server.post("/trace/stop", body))
    except ValidationError as error:
        raise LoadError(f"{server.url} runs another version of Headrace than this command") from error
    if not captures:
        raise LoadError(f"no worker of {server.url} lived through the trace")
    return captures
