"""Runs `headrace trace` on a running server, or on one that it starts and puts under load for the purpose."""

import logging
import socket
import time
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from headrace.api.tracing import MAX_TRACE_SECONDS, TOKEN_BYTES, TOKEN_PORT_SECONDS
from headrace.core.errors import LoadError
from headrace.feedback.bench.load import send_workload
from headrace.feedback.bench.workload import Workload
from headrace.feedback.report import Report
from headrace.feedback.servers import ServerClient, connect_to
from headrace.feedback.target import Target
from headrace.feedback.trace.capture import Capture
from headrace.feedback.trace.perfetto import write_timeline
from headrace.feedback.trace.workers import analyze_workers

log = logging.getLogger(__name__)


def trace(target: Target, workload: Workload, seconds: float, timeline: Path) -> Report:
    """Traces the target under the workload, and writes the timeline file.

    If the target is a URL and no workload flag was given, it is traced for `seconds` under its own traffic instead.
    """
    conversations = workload.conversations()
    sends_workload = not target.is_url or bool(workload.model_fields_set)
    with connect_to(target) as server:
        if sends_workload:
            warm_up = workload.warm_up()
            send_workload(server, warm_up, warm_up.conversations())
        log.info("Tracing")
        start(server, MAX_TRACE_SECONDS if sends_workload else seconds)
        try:
            if sends_workload:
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
    """Starts a trace on the server, which ends by itself after `seconds`."""
    server.post("/trace/start", {"seconds": seconds, "token": fetch_token(server)})


def stop(server: ServerClient) -> dict[str, Capture]:
    """Stops the trace, and returns each worker's capture by the worker's name."""
    response = server.post("/trace/stop", {"token": fetch_token(server)})
    try:
        captures = TypeAdapter(dict[str, Capture]).validate_json(response)
    except ValidationError as error:
        raise LoadError(f"{server.url} runs another version of Headrace than this command") from error
    if not captures:
        raise LoadError(f"no worker of {server.url} lived through the trace")
    return captures


def fetch_token(server: ServerClient) -> str:
    """Gets the token that the /trace routes need, from a loopback port that the server opens on request."""
    port = server.request("POST", "/trace/token-port", {}).json()["port"]
    try:
        with socket.create_connection(("127.0.0.1", port), TOKEN_PORT_SECONDS) as connection:
            return connection.recv(TOKEN_BYTES, socket.MSG_WAITALL).hex()
    except OSError as error:
        raise LoadError(f"{server.url} can be traced only from its own machine") from error
