"""Runs `headrace trace` on a running server, or on one that it starts and puts under load for the purpose."""

import logging
import socket
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter, ValidationError

from headrace.api.tracing import MAX_TRACE_SECONDS, TOKEN_BYTES, TOKEN_PORT_SECONDS
from headrace.core.errors import LoadError
from headrace.feedback.bench.load import send_workload, summarize_timings
from headrace.feedback.bench.workload import Workload
from headrace.feedback.report import Report
from headrace.feedback.servers import ServerClient, connect_to
from headrace.feedback.target import Target
from headrace.feedback.trace.capture import Capture
from headrace.feedback.trace.perfetto import write_timeline
from headrace.feedback.trace.summary import add_summary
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
        counters_before = read_counters(server)
        started_at = time.perf_counter()
        start(server, MAX_TRACE_SECONDS if sends_workload else seconds)
        load_seconds = None
        try:
            if sends_workload:
                load_seconds = summarize_timings(send_workload(server, workload, conversations), workload)["seconds"]
            else:
                time.sleep(seconds)
        finally:
            captures = stop(server)
        counters = {name: value - counters_before.get(name, 0) for name, value in read_counters(server).items()}
        counted_seconds = load_seconds or time.perf_counter() - started_at

    target = target.with_workload(workload)
    if not sends_workload:
        target = target.repeating("trace", seconds=f"{seconds:g}")
    report = analyze_workers(captures, _with_served_model(target, captures))
    add_summary(report, captures, counters, counted_seconds)
    try:
        write_timeline(captures, timeline)
        report.files["a timeline for ui.perfetto.dev"] = str(timeline)
    except OSError as error:
        report.skipped["the timeline"] = f"cannot write {timeline}: {error.strerror}"
    return report


def _with_served_model(target: Target, captures: dict[str, Capture]) -> Target:
    served = next((capture.served for capture in captures.values() if capture.served), None)
    if not (served and target.is_url):
        return target
    return replace(target, served_model=Target(served.location, served.options, command_flags=target.command_flags))


def read_counters(server: ServerClient) -> dict[str, float]:
    """Returns each sample of /metrics by its name, added up over its labels."""
    counters = defaultdict[str, float](float)
    for family in text_string_to_metric_families(server.request("GET", "/metrics").text):
        for sample in family.samples:
            counters[sample.name] += sample.value
    return counters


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
