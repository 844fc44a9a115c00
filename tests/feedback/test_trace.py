"""The analysis runs on captures that are written out here, and the recording on a real engine. Nothing is timed."""

import gzip
import json
import threading
from collections import Counter

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from benchmarks.hosting import serve_in_thread
from headrace import LLM, SamplingParams
from headrace.core.costs import Extent, Formula, Machine
from headrace.core.options import Options
from headrace.core.state import Format
from headrace.feedback.drills import plant
from headrace.feedback.report import Place
from headrace.feedback.servers import ServerClient
from headrace.feedback.target import Target
from headrace.feedback.trace import attribution
from headrace.feedback.trace.access import fetch_token
from headrace.feedback.trace.capture import ENGINE, Capture, Interval, OpRun, Pass, Site, Suspect, Tick
from headrace.feedback.trace.findings import analyze
from headrace.feedback.trace.perfetto import write_timeline
from headrace.feedback.trace.recorder import ServiceRecorder
from headrace.feedback.trace.stalls import holders
from headrace.service.loading import Loader
from headrace.service.local import LocalService
from standins import TOY
from tests.support import random_tokens, scored

MS = 1_000_000
MACHINE = Machine(1e9, 1e11, {"int8": 1e12, "float32": 1e11})
SITES = [
    Site(Place(op="linear", layer="layers.0.qkv"), Formula(Format.INT8, weight_bytes=5_000_000), 1),
    Site(Place(op="gated_norm", layer="layers.0.o_norm"), Formula(row_operations=1_000_000), 1),
]


def steps(norm_ms, extra=(), ticks=()):
    """Ten steps of 20 ms and then 100 ms without requests. The product takes 6 ms and needs 5; the norm needs 0.01."""
    intervals, passes, ops = [Interval("no requests", ENGINE, 200 * MS, 300 * MS), *extra], [], []
    for index, at in enumerate(range(0, 200 * MS, 20 * MS)):
        intervals += [Interval("step", ENGINE, at, at + 20 * MS), Interval("run", ENGINE, at + 3 * MS, at + 19 * MS)]
        passes.append(Pass(at + 3 * MS, at + 19 * MS, False, [Extent(index, 1)], 0))
        ops.append(OpRun(0, index, 1, at + 3 * MS, at + 9 * MS, 0, [6 * MS, 4 * MS]))
        ops.append(OpRun(1, index, 1, at + 9 * MS, at + 9 * MS + (length := int(norm_ms * MS)), 0, [length, length]))
    timing = dict(intervals=intervals, passes=passes, ops=ops, ticks=list(ticks))
    return Capture(start=0, end=310 * MS, backend="", machine=MACHINE, sites=SITES, **timing)


def test_every_nanosecond_has_one_cause():
    causes = attribution.attribute_time(steps(2)).causes
    assert {cause: time / MS for cause, time in causes.items()} == {
        attribution.MEMORY: 50,
        attribution.THREADS_IDLE: 10,
        attribution.COMPUTE: 20,
        attribution.DISPATCH: 80,
        attribution.SCHEDULING: 40,
        attribution.NO_REQUESTS: 100,
        attribution.UNACCOUNTED: 10,
    }


def test_the_top_line_is_the_most_to_win_and_not_the_longest():
    report = analyze(steps(0.1), Target("m"))
    assert not report.alarms and [each.kind for each in report.findings] == ["dispatch", "scheduling", "op"]
    first = analyze(steps(5), Target("m")).findings[0]
    assert (first.severity, first.place.op, first.next) == (
        "alarm",
        "gated_norm",
        "headrace bench m --op gated_norm:o_norm",
    )


def test_disk_work_that_stops_streams_is_an_alarm():
    reads = [
        Interval("disk read beside streams", ENGINE, at + 10 * MS, at + 18 * MS) for at in range(0, 200 * MS, 20 * MS)
    ]
    assert [finding.kind for finding in analyze(steps(0.1, reads), Target("m")).alarms] == ["disk"]


def test_the_engine_is_not_blamed_for_a_gil_that_it_had_let_go():
    suspects = [Suspect(ENGINE, "library.py:1", 9 * MS), Suspect("tokeniser", "chat.py:7", 5 * MS)]
    ticks = [Tick(at + 3 * MS, at + 8 * MS, {}, suspects) for at in range(0, 200 * MS, 20 * MS)]
    (alarm,) = analyze(steps(0.1, ticks=ticks), Target("m")).alarms
    assert (alarm.place.thread, alarm.place.source) == ("tokeniser", "chat.py:7")


@given(st.integers(0, 300), st.integers(1, 40), st.sampled_from([1, 4]), st.integers(0, 50), st.integers(0, 50))
def test_a_span_costs_the_operations_of_its_rows_one_by_one(start, rows, per_entry, least, most):
    formula = Formula(
        entry_operations=3, entry_bytes=5, tokens_per_entry=per_entry, least_entries=least, most_entries=most
    )
    whole = formula.cost(rows, [Extent(start, rows)])
    alone = [formula.cost(1, [Extent(position, 1)]) for position in range(start, start + rows)]
    assert whole.operations == sum(each.operations for each in alone)
    assert max(each.memory_bytes for each in alone) <= whole.memory_bytes <= sum(each.memory_bytes for each in alone)


def record(llm, work):
    service = llm._service
    recorder = service.thread.between_steps(lambda: ServiceRecorder(service, 60)).result()
    result = work()
    service.thread.between_steps(recorder.detach).result()
    return Capture.model_validate_json(recorder.capture().model_dump_json()), result


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_recording_sees_every_op_changes_no_token_and_leaves_nothing_behind(backend, tmp_path):
    with LLM(TOY, backend=backend, speculate="mtp", prefix_cache=False, threads=2) as llm:
        watched = (llm._service.engine, llm._service.runner, llm._service.runner.ops, llm._service.input_processor)
        wanted, before = llm.generate(random_tokens(70), scored()), [set(vars(each)) for each in watched]
        capture, got = record(llm, lambda: llm.generate(random_tokens(70), scored()))
        assert got == wanted if backend == "native" else got.token_ids == wanted.token_ids
        assert before == [set(vars(each)) for each in watched]
    assert "headrace-watcher" not in {thread.name for thread in threading.enumerate()}
    assert {attribution.phase_of(each) for each in capture.passes} == {"prefill", "decode", "draft"}
    first = [run for run in capture.ops if run.within == 0]
    counts = Counter(capture.sites[run.site].place.op for run in first)
    assert (counts["delta_rule"], counts["attention"], counts["sample"]) == (2, 2, 1)
    assert all(capture.passes[0].start <= run.start <= run.end <= capture.passes[0].end for run in first)
    assert all(0 <= busy <= run.end - run.start for run in capture.ops for busy in run.busy)
    assert min(attribution.attribute_time(capture).causes.values()) >= 0

    write_timeline({"": capture}, tmp_path / "t.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "t.json.gz").read_bytes()))["traceEvents"]
    assert sum(event.get("tid") == 1 and "rows" in event.get("args", {}) for event in events) == len(capture.ops)


def test_costs_add_up_to_the_weights_and_count_the_experts_that_were_read(small):
    with LLM(small, speculate="off") as llm:
        capture, _ = record(llm, lambda: llm.generate([1], SamplingParams(max_tokens=1)))
        model = llm._service.runner.model
    formulas = [(capture.sites[run.site].formula, run.work) for run in capture.ops]
    assert [work for formula, work in formulas if formula.experts] == [3, 3, 3]  # two routed, and the shared one
    listed = sum(formula.weight_bytes + formula.experts * formula.expert_bytes for formula, _ in formulas)
    weight_bytes = Loader(small, Options()).rank_sizes(lean=True)[0][0]  # without the draft layer and the tower
    assert 0.97 * weight_bytes < listed + model.embedding.nbytes <= weight_bytes


def test_a_call_that_holds_the_gil_is_named():
    with plant("held-gil"), LLM(TOY, speculate="off") as llm:
        capture, _ = record(llm, lambda: llm.generate([1], SamplingParams(max_tokens=20, ignore_eos=True)))
    place = holders(capture)[0].place
    assert (place.op, place.thread) == ("sample", ENGINE) and place.source.startswith("headrace/feedback/drills.py")


def test_a_repeated_kernel_is_counted():
    with plant("repeated-normalisation"), LLM(TOY, speculate="off") as llm:
        capture, _ = record(llm, lambda: llm.generate([1], SamplingParams(max_tokens=2)))
    assert {site.place.op for site in capture.sites if site.kernels > 1} == {"gated_norm"}


def test_the_routes_take_one_trace_at_a_time_and_not_from_a_local_proxy():
    with serve_in_thread(LocalService(TOY, Options())) as url, httpx.Client(base_url=url, trust_env=False) as http:
        # A proxy calls from loopback and may add no header, but it cannot reach the token's port.
        for body in ({"seconds": 1}, {"seconds": 1, "token": "0" * 32}, {"token": "é"}):
            assert {http.post(route, json=body).status_code for route in ("/trace/start", "/trace/stop")} == {403}
        token = {"token": fetch_token(ServerClient(url))}
        assert http.post("/trace/start", json={"seconds": 61} | token).status_code == 400
        assert http.post("/trace/stop", json=token).status_code == 409
        assert [http.post("/trace/start", json={"seconds": 60} | token).status_code for _ in "12"] == [200, 409]
        http.post("/v1/completions", json={"prompt": "private words", "max_tokens": 3, "stream": True})
        response = http.post("/trace/stop", json=token)
    capture = TypeAdapter(dict[str, Capture]).validate_json(response.content)[""]
    assert [each.route for each in capture.exchanges] == ["/v1/completions"] and "private" not in response.text
    assert {"tokenise", "submit", "add", "schedule"} <= {each.name for each in capture.intervals}


def test_a_trace_that_is_never_stopped_ends_by_itself(toy_llm):
    service = toy_llm._service
    recorder = service.thread.between_steps(lambda: ServiceRecorder(service, 0.01)).result()
    recorder._watcher._thread.join(60)
    assert not service.thread.between_steps(lambda: recorder.is_recording or "step" in vars(service.engine)).result()
