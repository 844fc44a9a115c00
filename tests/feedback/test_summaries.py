"""What the reports open with, and the units of their figures. The inputs are made up, so nothing here is timed."""

import io
import re

import pytest
from rich.console import Console

from headrace.core.options import Options
from headrace.feedback import units
from headrace.feedback.check.summary import summarize
from headrace.feedback.page import render
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.report import Finding, Report
from headrace.feedback.summary import show
from headrace.feedback.target import Target
from headrace.feedback.trace import flag_advice
from headrace.feedback.trace.attribution import EXPERT_READS, MEMORY, NO_REQUESTS
from headrace.feedback.trace.capture import ServedModel, StageCapture
from headrace.feedback.trace.findings import analyze
from headrace.feedback.trace.summary import add_summary
from tests.feedback.test_trace import MS, ten_steps


def terminal_lines(report):
    console = Console(width=300, file=io.StringIO())
    show(report, console)
    return console.file.getvalue().splitlines()


@pytest.mark.parametrize(
    ("column", "value", "shown"),
    [
        ("link_microseconds", 10, "link latency: 10 µs"),
        ("ttft_p99_seconds", 0.25, "ttft p99: 250 ms"),
        ("seconds", 2, "time: 2 s"),
        ("slo_tpot", 0.1, "slo tpot: 100 ms"),
        ("request_rate", 2.5, "requests/s: 2.5"),
        ("disk_bytes_per_second", 10**7, "disk bandwidth: 10.0 MB/s"),
        ("int8_operations_per_second", 2e12, "int8 compute: 2,000 Gop/s"),
        ("int8_tops", 600, "int8 compute: 600 TOPS"),
        ("memory_efficiency", 0.8, "memory efficiency: 80%"),
        ("share", 0.5, "share: 50.0%"),
        ("gain_on_timeshare", 1.5, "gain on timeshare: 1.5"),
        ("tokens_per_second", 12.34, "tokens/s: 12.3"),
    ],
)
def test_a_figure_is_shown_in_its_own_unit(column, value, shown):
    assert f"{units.heading(column)}: {units.cell(column, value)}" == shown


def test_no_heading_of_a_profile_keeps_a_unit_that_its_cell_would_contradict():
    for name in DeviceProfile.model_fields:
        assert not re.search("seconds|bytes|flops|tops", units.heading(name.replace("bandwidth", "bytes_per_second")))


def test_a_report_from_before_summaries_still_opens():
    old = '{"version": 1, "command": "plan", "target": "m", "setup": {"link_microseconds": 10}}'
    assert "link latency: 10 µs" in render([Report.model_validate_json(old)])


def checked(kl, perplexity=10, is_gguf=False, findings=(), **options):
    stages = [dict(stage=name, result="", seconds=1) for name in ("ops", "splits", "quality")]
    quality = [dict(text="all", kl=kl, same_top_token_share=0.97, perplexity=perplexity)]
    tables = dict(stages=stages, quality=quality)
    report = Report(command="check", target="m", findings=findings, tables=tables, skipped={"oracle": "no room"})
    report.summary = summarize(report, Options(**options), is_gguf)
    return report


def test_a_healthy_check_says_so_first_and_one_with_an_alarm_does_not():
    healthy = checked(0.003)
    first, passed, skipped, quality = terminal_lines(healthy)[:4]
    assert (first, passed) == ("check m: healthy", "Every comparison passed: ops, splits.")
    assert skipped.endswith("oracle.") and quality.startswith("Quality is good")
    assert "Quality is good" in render([healthy])
    alarm = Finding(severity="alarm", kind="op", title="wrong", evidence="", limits="", next="")
    assert terminal_lines(checked(0.003, findings=[alarm]))[:3] == ["check m: 1 alarm", "", "1. wrong"]
    assert Report(command="check", target="m", skipped={"oracle": "no room"}).outcome == "nothing was checked"


@pytest.mark.parametrize(
    ("kl", "setup", "expected"),
    [
        (0.08, dict(quantization="w4a8"), "as usual for 4 bits"),
        (0.5, dict(quantization="w4a8"), "poor.*--quantization w8a8"),
        (0.08, dict(), "worse than usual.*--quantization none"),
        (0.08, dict(kv_cache_dtype="fp8"), "worse than usual.*--kv-cache-dtype auto"),
        (0.003, dict(is_gguf=True), "good.*GGUF file's own loss"),
        (0.003, dict(perplexity=5000), "cannot be judged"),
    ],
)
def test_the_kl_is_graded_for_its_format(kl, setup, expected):
    assert re.search(expected, checked(kl, **setup).summary[-1])


def served(is_gguf=False, is_packed=False, max_memory_bytes=100 * 10**9, **options):
    return ServedModel(
        location="m",
        options=Options(**dict(threads=4) | options),
        is_gguf=is_gguf,
        is_packed=is_packed,
        supports_int8_kv_cache=True,
        weight_bytes=50 * 10**9,
        max_memory_bytes=max_memory_bytes,
    )


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(flag_advice, "usable_threads", lambda: 4)


def test_a_trace_opens_with_tokens_a_second_and_its_flags():
    capture = ten_steps(2)
    capture.passes[0] = capture.passes[0]._replace(prompt_rows=32)  # It takes 16 ms.
    capture.served = served(threads=1)
    between_tokens = {"vllm:inter_token_latency_seconds_sum": 0.18, "vllm:inter_token_latency_seconds_count": 9}
    counters = between_tokens | {"vllm:generation_tokens_total": 10}
    report = analyze(capture, Target("m"))
    add_summary(report, {"": capture}, counters, seconds=0.25)
    _, speed, flag = terminal_lines(report)[:3]
    assert speed.startswith("Tokens a second: 2,000 in prefill, and 50 in decode") and "generated 40 a" in speed
    assert flag.startswith("Try --threads 4: it has 1")

    # Two stages overlap for 8 ms of their 16 each.
    stage = dict(capture) | dict(host="", first_layer=0, last_layer=0, index=0)
    capture.stages = [StageCapture(**stage), StageCapture(**stage, clock_offset=-8 * MS)]
    capture.passes = []
    add_summary(report, {"": capture}, counters, seconds=0.25)
    assert report.tables["speed"][0]["prefill_tokens_per_second"] == pytest.approx(32 / 0.024)


PREEMPTED = {"vllm:num_preemptions_total": 3}
QUEUED = {"vllm:request_queue_time_seconds_sum": 5, "vllm:e2e_request_latency_seconds_sum": 10}
REJECTED = {"vllm:spec_decode_num_accepted_tokens_total": 1, "vllm:spec_decode_num_draft_tokens_total": 10}


@pytest.mark.parametrize(
    ("model", "shares", "counters", "flags"),
    [
        ({}, dict(linear=0.7, swiglu=0.2, attention=0.1), QUEUED | REJECTED, []),
        (dict(backend="torch", threads=8), {}, {}, ["--backend native", "--threads 4"]),
        (dict(quantization="none"), {}, {}, ["--quantization w8a8"]),
        ({}, dict(swiglu=0.2, experts=0.2), {}, ["--quantization w4a8"]),
        (dict(is_gguf=True), dict(swiglu=0.9), {}, []),
        (dict(is_packed=True), dict(swiglu=0.9), {}, []),
        (dict(memory="30GB"), dict(disk=0.3), {}, ["--memory 80GB", "--quantization w4a8"]),
        (dict(memory="30GB", max_memory_bytes=32 * 10**9, quantization="w4a8"), dict(disk=0.3), {}, []),
        (dict(memory="2GB"), {}, PREEMPTED, ["--memory 4000MB", "--kv-cache-dtype int8"]),
        ({}, dict(attention=0.4), {}, ["--kv-cache-dtype int8"]),
        (dict(kv_cache_dtype="fp8"), dict(attention=0.4), PREEMPTED, []),
        (dict(max_num_seqs=2), {}, QUEUED, ["--max-num-seqs 256"]),
        (dict(speculate="mtp"), {}, REJECTED, ["--speculate auto"]),
    ],
)
def test_a_flag_is_suggested_only_where_it_would_help(model, shares, counters, flags):
    tables = dict(
        attribution=[dict(cause=EXPERT_READS, share=shares.get("disk", 0)), dict(cause=NO_REQUESTS, share=0.5)],
        op_totals=[dict(op=op, share=share, limit=MEMORY) for op, share in shares.items()],
    )
    observed = flag_advice.Observed(served(**model), tables, counters, max_batch_size=2, is_one_process=True)
    assert [flag for flag, _ in flag_advice.suggest_flags(observed)] == flags
