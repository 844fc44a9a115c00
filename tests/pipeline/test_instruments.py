"""`trace` and `check` on a pipeline. The analysis is tested on hand-written captures, so no test depends on a time."""

import gzip
import json

import pytest
import torch

from benchmarks.hosting import serve_in_thread
from headrace import LLM
from headrace.core.costs import Extent, Formula, Machine
from headrace.core.options import Options
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.page import render
from headrace.feedback.report import Place
from headrace.feedback.servers import ServerClient
from headrace.feedback.target import Target
from headrace.feedback.trace import pipeline_recorder, run
from headrace.feedback.trace.attribution import attribute_time, phase_of
from headrace.feedback.trace.capture import ENGINE, CallSite, Capture, Interval, ModelPass, OpRun, StageCapture, now
from headrace.feedback.trace.perfetto import write_timeline
from headrace.feedback.trace.recorder import ServiceRecorder
from headrace.feedback.trace.workers import analyze_workers
from headrace.service.pipeline_service import open_engine_service
from headrace.worker.runner import ModelRunner
from standins import TOY
from tests.pipeline.support import stage_objects
from tests.support import random_tokens, scored

pytestmark = pytest.mark.usefixtures("stages_in_threads")

MS = 1_000_000
HOUR = 3_600_000 * MS
MACHINE = Machine(1e9, 1e11, {"float32": 1e11})


def ten_batches(*stage_passes):
    """A batch enters every 20 ms, ten times, and then there are no requests for 100 ms.

    Each argument is when a stage's pass begins within those 20 ms, and its length. Each stage's clock is an hour ahead.
    """
    fields = dict(backend="", machine=MACHINE)
    stages = []
    for index, (begin, length) in enumerate(stage_passes):
        offset = index * HOUR
        periods = [(offset + (at + begin) * MS, offset + (at + begin + length) * MS) for at in range(0, 200, 20)]
        stages.append(
            StageCapture(
                **fields,
                index=index,
                host=f"host{index}",
                first_layer=index,
                last_layer=index,
                clock_offset=offset,
                start=offset,
                end=offset + 300 * MS,
                sites=[CallSite(Place(op="linear"), Formula(weight_bytes=length * 10**6), 1)],
                intervals=[Interval("run", ENGINE, *period) for period in periods],
                passes=[ModelPass(*period, False, [Extent(0, 1)], 0) for period in periods],
                ops=[OpRun(0, number, 1, *period, 0, [length * MS]) for number, period in enumerate(periods)],
            )
        )
    intervals = [Interval(name, ENGINE, 0, 200 * MS) for name in ("step", "wait for stages")]
    intervals.append(Interval("no requests", ENGINE, 200 * MS, 300 * MS))
    return Capture(**fields, start=0, end=300 * MS, sites=[], intervals=intervals, passes=[], ops=[], stages=stages)


@pytest.mark.parametrize(
    ("stage_passes", "findings"),
    [
        ([(0, 19), (1, 18)], []),
        ([(0, 9), (1, 19)], [("alarm", "unbalanced", 1)]),
        ([(0, 9), (10, 9)], [("note", "bubbles", None)]),
        ([(0, 2), (2, 17)], [("note", "unbalanced", 1)]),  # One stream would gain nothing from balance.
    ],
)
def test_a_slow_stage_is_an_alarm_only_where_it_holds_the_others_up(stage_passes, findings):
    report = analyze_workers({"": ten_batches(*stage_passes)}, Target("m"))
    assert [(each.severity, each.kind, each.place.stage) for each in report.findings] == findings
    shares = [(row["busy_share"], row["idle_share"]) for row in report.tables["pipeline"]]
    assert shares == [pytest.approx((length / 20, 1 - length / 20)) for _, length in stage_passes]
    longest = max(length for _, length in stage_passes)
    assert {row["cause"]: row["seconds"] for row in report.tables["attribution"]} == pytest.approx(
        {
            "memory traffic": longest / 100,
            "idle: other stages": 0.2 - longest / 100,
            "idle: no requests": 0.1,
            "unaccounted": 0,
        }
    )


def test_the_timeline_draws_every_stage_on_the_drivers_clock(tmp_path):
    write_timeline({"": ten_batches((0, 9), (10, 9))}, tmp_path / "t.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "t.json.gz").read_bytes()))["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert list(names.values()) == ["headrace driver", "headrace stage 0", "headrace stage 1"]
    first_ops = {pid: min(e["ts"] for e in events if e["pid"] == pid and e["name"] == "linear") for pid in (2, 3)}
    assert first_ops == {2: 0, 3: 10_000}


def test_a_server_is_traced_in_every_stage():
    service = open_engine_service(TOY, Options(pipeline_parallel_size=2, speculate="mtp", threads=1))
    with serve_in_thread(service) as url:
        server = ServerClient(url)
        run.start(server, 60)
        server.post("/v1/completions", dict(prompt=random_tokens(70), max_tokens=8, ignore_eos=True))
        captures = run.stop(server)
    driver = captures[""]
    first, last = driver.stages
    assert [each.route for each in driver.requests] == ["/v1/completions"]
    assert attribute_time(driver).causes["idle: other stages"] > 0
    phases = [[phase_of(each) for each in stage.passes] for stage in driver.stages]
    assert set(phases[1]) == {"prefill", "decode", "draft"} and phases[0].count("prefill") == 1
    assert phases[0] == [phase for phase in phases[1] if phase != "draft"]
    assert first.last_layer + 1 == last.first_layer and first.clock_offset == last.clock_offset == 0

    report = analyze_workers(captures, Target("toy"))
    ops = [{row["op"] for row in report.tables["stage_op_totals"] if row["stage"] == index} for index in (0, 1)]
    assert "embed" in ops[0] and "sample" in ops[1] - ops[0] and "linear" in ops[0] & ops[1]
    assert report.setup["accounted_share"] == 1 and min(row["seconds"] for row in report.tables["attribution"]) >= 0
    assert "pipeline driver" in render([report])


def test_a_trace_changes_no_bit_and_outlives_a_stage_on_another_clock(monkeypatch):
    monkeypatch.setattr(pipeline_recorder, "_read_clock", lambda worker: now() + HOUR)
    with LLM(TOY, pipeline_parallel_size=2, prefix_cache=False, threads=1) as llm:
        service = llm._service
        expected = llm.generate(random_tokens(20), scored())
        recorder = service.thread.between_steps(lambda: ServiceRecorder(service, 60)).result()
        assert llm.generate(random_tokens(20), scored()) == expected
        service.stage_group.stages[1].process.worker.kill()
        service.thread.between_steps(recorder.detach).result()
        capture = recorder.capture()
        assert llm.generate(random_tokens(20), scored()) == expected
        assert not any(runner.hooks.listeners for runner in stage_objects(llm, ModelRunner))
    assert capture.stages[0].clock_offset == pytest.approx(HOUR, rel=0.01)
    report = analyze_workers({"": capture}, Target("toy"))
    assert list(report.skipped) == ["stage 1"] and [row["stage"] for row in report.tables["pipeline"]] == [0]


def check_pipeline(**options):
    target = Target(str(TOY), Options(pipeline_parallel_size=2, threads=1, **options))
    return check(target, CheckOptions(["pipeline"], length=256))


def test_check_demands_the_same_bits_only_where_the_back_end_promises_them(monkeypatch, request):
    report = check_pipeline()
    assert not report.alarms and [(row["error"], row["tolerance"]) for row in report.tables["splits"]] == [(0, 0)] * 4

    read_output = ModelRunner.read_stage_output

    def rounded(runner):
        return torch.from_numpy(read_output(runner)).half().float().numpy()

    monkeypatch.setattr(ModelRunner, "read_stage_output", rounded)
    (alarm,) = check_pipeline().alarms
    assert alarm.kind == "pipeline" and alarm.next.endswith("--pipeline-parallel-size 2 --length 256 --only pipeline")
    if request.config.getoption("--thorough"):
        assert not check_pipeline(backend="torch").alarms
        monkeypatch.setattr(ModelRunner, "read_stage_output", lambda runner: -read_output(runner))
        assert check_pipeline(backend="torch").alarms
