"""`headrace trace`. The analysis is tested on hand-written captures, and the recording on a real engine.

No test depends on how long anything takes.
"""

import gzip
import io
import json
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from rich.console import Console

from benchmarks.hosting import serve_in_thread
from headrace import LLM, SamplingParams
from headrace.core.costs import Extent, Formula, Machine
from headrace.core.options import Options
from headrace.core.state import Format
from headrace.feedback.drills import plant
from headrace.feedback.page import render
from headrace.feedback.report import Place
from headrace.feedback.servers import ServerClient
from headrace.feedback.summary import show
from headrace.feedback.target import Target
from headrace.feedback.trace import attribution
from headrace.feedback.trace import model_recorder as recorder_module
from headrace.feedback.trace.capture import ENGINE, CallSite, Capture, GilSample, GilSuspect, Interval, ModelPass, OpRun
from headrace.feedback.trace.findings import analyze
from headrace.feedback.trace.gil_stalls import gil_holders
from headrace.feedback.trace.perfetto import write_timeline
from headrace.feedback.trace.recorder import ServiceRecorder
from headrace.feedback.trace.run import fetch_token
from headrace.ops.native.library import WORK, instruction_sets
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops
from headrace.service.loading import Loader
from headrace.service.local import LocalService
from standins import TOY
from tests.support import random_tokens, scored

MS = 1_000_000
MACHINE = Machine(1e9, 1e11, {"int8": 1e12, "float32": 1e11})
SITES = [
    CallSite(Place(op="linear", layer="layers.0.qkv"), Formula(Format.INT8, weight_bytes=5_000_000), 1),
    CallSite(Place(op="gated_norm", layer="layers.0.o_norm"), Formula(row_operations=1_000_000), 1),
]
STEP_STARTS = range(0, 200 * MS, 20 * MS)


def ten_steps(norm_ms, more_intervals=(), gil_samples=()):
    """Returns a capture of ten steps of 20 ms, followed by 100 ms without requests.

    In each step, a matrix product takes 6 ms and needs 5 at the roofline, and a norm takes `norm_ms` and needs 0.01.
    """
    intervals = [Interval("no requests", ENGINE, 200 * MS, 300 * MS), *more_intervals]
    passes = []
    ops = []
    norm_time = int(norm_ms * MS)
    for index, at in enumerate(STEP_STARTS):
        intervals += [Interval("step", ENGINE, at, at + 20 * MS), Interval("run", ENGINE, at + 3 * MS, at + 19 * MS)]
        passes.append(ModelPass(at + 3 * MS, at + 19 * MS, False, [Extent(index, 1)], 0))
        ops.append(OpRun(0, index, 1, at + 3 * MS, at + 9 * MS, 0, [6 * MS, 4 * MS]))
        ops.append(OpRun(1, index, 1, at + 9 * MS, at + 9 * MS + norm_time, 0, [norm_time, norm_time]))
    return Capture(
        start=0,
        end=310 * MS,
        backend="",
        machine=MACHINE,
        sites=SITES,
        intervals=intervals,
        passes=passes,
        ops=ops,
        gil_samples=list(gil_samples),
    )


def test_every_nanosecond_has_one_cause():
    causes = attribution.attribute_time(ten_steps(2)).causes
    assert {cause: time / MS for cause, time in causes.items()} == {
        attribution.MEMORY: 50,
        attribution.THREADS_IDLE: 10,
        attribution.COMPUTE: 20,
        attribution.DISPATCH: 80,
        attribution.SCHEDULING: 40,
        attribution.NO_REQUESTS: 100,
        attribution.UNACCOUNTED: 10,
    }


def test_findings_are_ordered_by_the_time_to_save_and_not_by_the_time_taken():
    report = analyze(ten_steps(0.1), Target("m"))
    assert not report.alarms and [each.kind for each in report.findings] == ["dispatch", "scheduling", "op"]
    first = analyze(ten_steps(5), Target("m")).findings[0]
    assert (first.severity, first.place.op, first.next) == (
        "alarm",
        "gated_norm",
        "headrace bench m --op gated_norm:o_norm",
    )


def one_step_of_products(milliseconds, **capture_fields):
    """Returns a capture of a prefill step whose two INT8 products, norm and float32 product take these times.

    At the roofline each of the four needs 10 ms of arithmetic. There is no time in Python.
    """
    int8 = Formula(Format.INT8, row_operations=10**10)
    float32 = Formula(row_operations=10**9)
    calls = [
        ("linear", "qkv", int8),
        ("experts", "down", int8),
        ("gated_norm", "norm", float32),
        ("linear", "fn", float32),
    ]
    sites = [CallSite(Place(op=op, layer=f"layers.0.{layer}"), formula, 1) for op, layer, formula in calls]
    ops = []
    end = 0
    for site, duration in enumerate(milliseconds):
        ops.append(OpRun(site, 0, 1, end, end + duration * MS, 0, [duration * MS]))
        end += duration * MS
    fields = dict(backend="", is_native=True, machine=MACHINE) | capture_fields
    passes = [ModelPass(0, end, False, [Extent(0, 1)], 1)]
    intervals = [Interval("step", ENGINE, 0, end)]
    return Capture(start=0, end=end, sites=sites, intervals=intervals, passes=passes, ops=ops, **fields)


def test_products_that_share_a_microkernel_make_one_finding_and_outrank_a_slower_op():
    products, norm, float32 = analyze(one_step_of_products([20, 30, 35, 12]), Target("m")).findings
    # At 80% of the peak, each call would take 12.5 ms.
    assert products.title == "The INT8 products in prefill: about 25 ms to win, 26% of the busy time"
    assert "40% of the roofline" in products.evidence and "2 times as fast" in products.evidence
    assert (products.place.source, products.next) == ("native/kernels/product.h", "headrace bench m --op experts:down")
    assert (Path(__file__).parents[2] / products.place.source).is_file()
    assert "about 22.5 ms to win" in norm.title
    assert float32.title == "linear of fn in prefill: little to win, and at most 2 ms"

    on_torch = analyze(one_step_of_products([20, 30, 35, 12], is_native=False), Target("m"))
    assert [finding.place.layer for finding in on_torch.findings] == ["norm", "down", "qkv", "fn"]


def test_one_very_slow_product_is_an_alarm_of_its_own():
    alarm, other = analyze(one_step_of_products([600, 30, 10, 10]), Target("m")).findings
    assert (alarm.severity, alarm.place.layer, other.severity, other.place.layer) == ("alarm", "qkv", "note", "down")


@pytest.mark.parametrize(
    ("fields", "gains"),
    [
        ({}, [27.5, 27.5, 17.5, 17.5]),
        ({"machine": replace(MACHINE, exact_int8_share=0.5)}, [15, 27.5, 17.5, 5]),
        ({"core_share": 0.5}, [15, 15, 5, 5]),
    ],
)
def test_the_expected_gain_leaves_out_widening_and_the_time_without_a_core(fields, gains):
    rows = analyze(one_step_of_products([40, 30, 40, 30], **fields), Target("m")).tables["op_totals"]
    by_op = {(row["op"], row["format"]): row for row in rows}
    rows = [
        by_op["linear", "int8"],
        by_op["gated_norm", "float32"],
        by_op["linear", "float32"],
        by_op["experts", "int8"],
    ]
    assert [1000 * row["gain_seconds"] for row in rows] == pytest.approx(gains)
    assert [1000 * row["winnable_seconds"] for row in rows] == pytest.approx([30, 30, 20, 20])


def test_the_terminal_and_the_page_show_the_peaks_and_every_op():
    capture = one_step_of_products([1] * 40)
    formula = Formula(row_operations=10**7)
    capture.sites = [CallSite(Place(op=f"op{number:02}"), formula, 1) for number in range(40)]
    report = analyze(capture, Target("m"))
    assert sum(row["share"] for row in report.tables["op_totals"]) == pytest.approx(1)
    console = Console(width=120, record=True, file=io.StringIO())
    show(report, console)
    for text in (console.export_text(), render([report])):
        assert "1,000 G" in text.partition("peaks")[2].partition("Time by op")[0]
        assert all(f"op{number:02}" in text.partition("Time by op")[2] for number in range(40))


def test_a_trace_keeps_the_higher_of_the_peaks_before_and_after_it(toy_llm, monkeypatch):
    monkeypatch.setattr(recorder_module, "measure_peaks", lambda ops: {"int8": 2e12, "float32": 1e10})
    monkeypatch.setattr(recorder_module, "measure_machine", lambda ops, weights: MACHINE)
    scheduled_times = iter([(10, 5), (40, 15)])
    monkeypatch.setattr(recorder_module, "_scheduled_times", lambda: next(scheduled_times))
    capture, _ = record(toy_llm, list)
    assert capture.machine.operations_per_second == {"int8": 2e12, "float32": 1e11}
    assert capture.is_native and capture.core_share == 0.75


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_the_probes_count_the_operations_of_every_thread_and_repeat(instruction_set):
    def count(number_format, threads, repeats):
        ops = NativeOps(threads, instruction_set)
        runs = []
        with ops.runtime.listening(runs.append):
            ops.probe_arithmetic(number_format, repeats)
        return int(runs[0][0, WORK])

    float32, bfloat16, int8 = (count(each, 1, 1) for each in (Format.FLOAT32, Format.BFLOAT16, Format.INT8))
    assert 0 < float32 <= bfloat16 < int8
    assert count(Format.INT8, 2, 3) == 6 * int8


def test_disk_work_that_stalls_decoding_is_an_alarm():
    reads = [Interval("disk read beside streams", ENGINE, at + 10 * MS, at + 18 * MS) for at in STEP_STARTS]
    assert [finding.kind for finding in analyze(ten_steps(0.1, reads), Target("m")).alarms] == ["disk"]


def test_the_engine_is_not_blamed_for_a_gil_that_it_had_released():
    suspects = [GilSuspect(ENGINE, "library.py:1", 9 * MS), GilSuspect("tokeniser", "chat.py:7", 5 * MS)]
    samples = [GilSample(at + 3 * MS, at + 8 * MS, {}, suspects) for at in STEP_STARTS]
    (alarm,) = analyze(ten_steps(0.1, gil_samples=samples), Target("m")).alarms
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
    """Traces `work`. Returns the capture, after a round trip through JSON, and the work's result."""
    service = llm._service
    recorder = service.thread.between_steps(lambda: ServiceRecorder(service, 60)).result()
    result = work()
    service.thread.between_steps(recorder.detach).result()
    return Capture.model_validate_json(recorder.capture().model_dump_json()), result


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_recording_sees_every_op_changes_no_token_and_leaves_nothing_behind(backend, tmp_path):
    with LLM(TOY, backend=backend, speculate="mtp", prefix_cache=False, threads=2) as llm:
        service = llm._service
        expected = llm.generate(random_tokens(70), scored())
        watched = (service.engine, service.runner, service.runner.ops, service.input_processor)
        attributes_before = [set(vars(each)) for each in watched]
        capture, actual = record(llm, lambda: llm.generate(random_tokens(70), scored()))
        assert actual.token_ids == expected.token_ids
        if backend == "native":
            assert actual == expected
        assert attributes_before == [set(vars(each)) for each in watched]
        assert service.hooks.listener is None
        assert not service.runner.hooks.listeners and not service.runner.hooks.enforce_eager
    assert "headrace-gil-monitor" not in {thread.name for thread in threading.enumerate()}
    assert {attribution.phase_of(each) for each in capture.passes} == {"prefill", "decode", "draft"}
    first = [run for run in capture.ops if run.pass_index == 0]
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
    assert [work for formula, work in formulas if formula.experts] == [3, 3, 3]  # Two are routed, and one is shared.
    listed = sum(formula.weight_bytes + formula.experts * formula.expert_bytes for formula, _ in formulas)
    (sizes,), _ = Loader(small, Options()).rank_sizes(lean=True)  # This leaves out the MTP layer and the vision tower.
    weight_bytes = sizes.total_bytes
    assert 0.97 * weight_bytes < listed + model.embed_tokens.nbytes <= weight_bytes


def test_interceptors_nest_and_each_is_removed_with_its_block():
    ops = Ops(torch.device("cpu"))
    seen = []

    def interceptor(label):
        def intercept(op, run, *arguments):
            seen.append((label, op))
            return run(*arguments)

        return intercept

    x = torch.arange(6.0).view(3, 2)
    with ops.intercept(interceptor("outer")):
        with ops.intercept(interceptor("inner"), ["take_rows"]):
            assert ops.take_rows(x, [2]).tolist() == [[4, 5]]
        with pytest.raises(IndexError), ops.intercept(interceptor("failing")):
            ops.take_rows(x, [3])
        ops.take_rows(x, [0])
    ops.take_rows(x, [0])
    assert seen == [(label, "take_rows") for label in ("inner", "outer", "failing", "outer", "outer")]


def test_a_call_that_holds_the_gil_is_named():
    with plant("held-gil"), LLM(TOY, speculate="off") as llm:
        capture, _ = record(llm, lambda: llm.generate([1], SamplingParams(max_tokens=20, ignore_eos=True)))
    place = gil_holders(capture)[0].place
    assert (place.op, place.thread) == ("sample", ENGINE) and place.source.startswith("headrace/feedback/drills.py")


def test_a_repeated_kernel_is_counted():
    with plant("repeated-normalisation"), LLM(TOY, speculate="off") as llm:
        capture, _ = record(llm, lambda: llm.generate([1], SamplingParams(max_tokens=2)))
    assert {site.place.op for site in capture.sites if site.num_kernels > 1} == {"gated_norm"}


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
    assert [each.route for each in capture.requests] == ["/v1/completions"] and "private" not in response.text
    assert {"tokenise", "submit", "add", "schedule"} <= {each.name for each in capture.intervals}


def test_a_trace_that_is_never_stopped_ends_by_itself(toy_llm):
    service = toy_llm._service
    recorder = service.thread.between_steps(lambda: ServiceRecorder(service, 0.01)).result()
    recorder._gil_monitor._thread.join(60)
    assert not service.thread.between_steps(lambda: recorder.is_recording or service.hooks.listener).result()
