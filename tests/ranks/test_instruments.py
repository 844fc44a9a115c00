"""`check` and `trace` on several ranks. The `tf32-merge` drill is tested with the other drills."""

import json

from headrace import LLM
from headrace.core.options import Options
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.drills import plant
from headrace.feedback.target import Target
from headrace.feedback.trace.capture import Capture
from headrace.feedback.trace.findings import analyze
from headrace.feedback.trace.perfetto import write_timeline
from headrace.feedback.trace.recorder import ServiceRecorder
from headrace.layers.build_context import BuildContext
from standins import TOY
from tests.support import FLOAT32, random_tokens, ranks, scored


def check_ranks(model, **options):
    return check(Target(str(model), Options(**options)), CheckOptions(stages=["ranks"], length=256))


def test_check_compares_every_ranks_ops_and_the_whole_group(small):
    report = check_ranks(small, **FLOAT32, **ranks(2, 2))
    judged = {(row["op"], row["rank"], row["against"]) for row in report.tables["rank_ops"]}
    assert not report.alarms and 0 < report.tables["splits"][0]["error"] < 1e-4
    assert {("attend_stripe", 3, "the reference"), ("merge_state", 2, "the whole span")} < judged


def test_check_names_the_first_state_after_an_all_reduce_that_one_rank_gets_wrong(small, monkeypatch):
    right = BuildContext.all_reduce.fget

    def wrong(context):
        all_reduce = right(context)

        def drop_the_sum(x):
            all_reduce(x)  # The other rank still expects this one to take part.
            return x

        is_faulty = context.mesh.size > 1 and context.weights.prefix.endswith("layers.1.mlp.")
        return drop_the_sum if is_faulty else all_reduce

    monkeypatch.setattr(BuildContext, "all_reduce", property(wrong))
    (alarm,) = check_ranks(small, **FLOAT32, **ranks(2)).alarms
    assert alarm.place.layer == "model.language_model.layers.2.self_attn.window"


def test_a_trace_shows_every_rank_its_collectives_and_its_layer_split_broadcasts(tmp_path):
    with plant("slow-rank"), LLM(TOY, speculate="off", **ranks(2, 1, True)) as llm:
        thread = llm._service.thread
        recorder = thread.between_steps(lambda: ServiceRecorder(llm._service, 60)).result()
        llm.generate(random_tokens(600), scored())
        thread.between_steps(recorder.detach).result()
    capture = Capture.model_validate_json(recorder.capture().model_dump_json())
    first, second = analyze(capture, Target("toy")).tables["ranks"]
    assert first["collectives"] == second["collectives"] > 100 and first["loan_seconds"] and second["loan_seconds"]
    write_timeline({"": capture}, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "sum_ranks"} == {1, 2}

    # With each kernel's time set to a millisecond, the straggler is the rank that launches more of them.
    for rank_capture in (capture, *capture.followers):
        rank_capture.ops = [
            run._replace(end=run.start + 10**6 * rank_capture.sites[run.site].num_kernels) for run in rank_capture.ops
        ]
    (straggler,) = (each for each in analyze(capture, Target("toy")).findings if each.kind == "straggler")
    assert (straggler.place.rank, straggler.place.op) == (1, "linear")
