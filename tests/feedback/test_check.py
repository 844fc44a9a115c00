"""`headrace check`: right models pass every stage, and each planted fault is found at its place."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace import LoadError
from headrace.core.options import Options
from headrace.feedback.calls import OP_PARAMETERS, OpCall
from headrace.feedback.check import reproducer
from headrace.feedback.check.case import OpCase
from headrace.feedback.check.run import STAGES, CheckOptions, check
from headrace.feedback.check.texts import standard_texts
from headrace.feedback.check.verdict import REFERENCE, judge
from headrace.feedback.drills import DRILLS, plant
from headrace.feedback.target import Target
from headrace.ops.reference.distributed import DistributedOps
from headrace.ops.types import Router
from headrace.service.loading import Loader
from headrace.text.tokenizer import Tokenizer
from standins import TOY

# The first release wrote these reproducers. `expected.json` has the absolute sum of each output that it computed.
RELEASED_CASES = Path(__file__).parent / "data/cases_v1.zip"


def run(model, out, options=None, length=256, **flags):
    """Checks a model, and saves any reproducers in `out`."""
    target = Target(str(model), Options(**(options or {})))
    return check(target, CheckOptions(length=length, folder=out, **flags))


def test_a_right_model_passes_every_stage(small, tmp_path):
    report = run(small, tmp_path, length=None)
    assert not report.alarms and not report.skipped and not list(tmp_path.iterdir())
    stages = [row["stage"] for row in report.tables["stages"]]
    assert stages == [name for name in STAGES if name not in ("ranks", "pipeline")]
    unchecked = OP_PARAMETERS.keys() - vars(DistributedOps).keys() - {row["op"] for row in report.tables["op_errors"]}
    # The `splits` stage covers `copy_blocks`, and only other model families use the other ops.
    others = "rotary_angles place_tokens axial_angles sigmoid_gate scale"
    qwen4_layers = "grouped_rms_norm mix_streams add_to_streams gate_by_similarity pool_mean_keys"
    qwen4_ngrams = "token_history prefetch_embeddings look_up_embeddings"
    assert unchecked == set(f"copy_blocks {others} {qwen4_layers} {qwen4_ngrams}".split())
    assert [row["error"] for row in report.tables["splits"]] == [0] * 8
    assert sum(row["share"] for row in report.tables["layer_errors"]) == pytest.approx(1)


@pytest.mark.parametrize(
    "options",
    [
        dict(kv_cache_dtype="int8", speculate="off", prefix_cache=False),
        dict(kv_cache_dtype="fp8", quantization="none"),
        dict(kv_cache_dtype="float32", quantization="none", dtype="float32"),
    ],
    ids=lambda options: options["kv_cache_dtype"],
)
def test_other_formats_raise_no_alarm_on_trained_weights(options, tmp_path):
    report = run(TOY, tmp_path, options, stages=("ops", "weights", "splits"))
    assert not report.alarms
    assert len(report.tables["splits"]) == (5 if "speculate" in options else 8)


def test_the_torch_back_end_is_held_to_a_tolerance(tmp_path):
    report = run(TOY, tmp_path, dict(backend="torch"), stages=("ops", "splits", "scratch"))
    assert not report.alarms and list(report.skipped) == ["ops"]
    assert all(0 < row["tolerance"] < 0.2 for row in report.tables["splits"])


def test_quality_on_a_real_model_is_what_transformers_gives(smollm, tmp_path):
    prose = standard_texts()["prose"][0]
    text = tmp_path / "text"
    text.write_text(prose, encoding="utf-8")
    report = run(smollm, tmp_path, stages=("oracle", "quality"), text=text, text_length=300)
    tokens = torch.tensor([Tokenizer(smollm).encode(prose[:5000])[:301]])
    quality = report.tables["quality"][-1]
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)(tokens, labels=tokens).loss.exp()
    assert quality["perplexity"] / (1 + quality["perplexity_rise_share"]) == pytest.approx(float(exact), rel=1e-3)
    assert not report.alarms and 0 < quality["kl"] < 0.012 and quality["same_top_token_share"] > 0.9


@pytest.mark.parametrize("name", [name for name, drill in DRILLS.items() if drill.command == "check"])
def test_the_first_finding_names_the_planted_place(small, tmp_path, name):
    options = DRILLS[name].options
    with plant(name):
        first = run(small, tmp_path, options, stages=["ranks"] if options else ()).findings[0]
    assert first.severity == "alarm" and DRILLS[name].place in str(first.place)


@pytest.mark.parametrize("name", ["missing-clamp", "low-precision-merge", "dropped-tail"])
def test_a_reproducer_runs_without_the_model_and_passes_once_the_fault_is_gone(small, tmp_path, name):
    with plant(name):
        (path,) = run(small, tmp_path, op=DRILLS[name].place).files.values()
        assert check(Target(path), CheckOptions()).alarms[0].place.op == DRILLS[name].place
    assert not check(Target(path), CheckOptions()).alarms
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 500_000


def stored_tags(value):
    """Returns the type tags in a reproducer's stored form, each with the names of its fields."""
    if isinstance(value, dict):
        tags = {(value["kind"], *value.get("fields", ()))} if "kind" in value else set()
        return tags.union(*map(stored_tags, value.values()))
    if isinstance(value, list | tuple):
        return set().union(*map(stored_tags, value))
    return set()


def test_reproducers_from_the_release_give_its_results_and_are_saved_with_its_tags(tmp_path):
    with zipfile.ZipFile(RELEASED_CASES) as archive:
        archive.extractall(tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    released_tags = set()
    for op, sums in expected.items():
        path = tmp_path / f"{op}.case"
        case = reproducer.load(path)
        outputs = case.run(REFERENCE)
        assert {part: float(rows.abs().sum()) for part, rows in outputs.items()} == pytest.approx(sums, rel=1e-2)
        assert not check(Target(str(path)), CheckOptions()).alarms

        tags = stored_tags(torch.load(path, weights_only=True))
        reproducer.save(case, tmp_path / "saved again")
        assert stored_tags(torch.load(tmp_path / "saved again", weights_only=True)) == tags
        released_tags |= tags
    later_tags = {"GgufShape", "Segment", "GgufType"}  # test_gguf.py saves and runs cases with these.
    assert {tag for tag, *_ in released_tags} == {"bytes", *reproducer.TYPES_BY_TAG} - later_tags


def test_a_split_names_the_first_op_that_diverges(small, tmp_path):
    with plant("low-precision-merge"):
        first = run(small, tmp_path, stages=["splits"]).findings[0]
    assert (first.place.op, first.place.layer) == ("delta_rule", "model.language_model.layers.0.self_attn.state")
    assert "in chunks" in first.title and "at position 91" in first.evidence


@pytest.mark.parametrize(("gap", "near_ties", "wrong"), [(1e-7, 1, 0), (1e-2, 0, 1)])
def test_a_flipped_near_tie_is_told_from_a_wrong_choice(gap, near_ties, wrong):
    def case(first, second):
        router = Router(torch.zeros(4), 2, 0, True, 1.0)
        return OpCase.of(OpCall("route", {"logits": torch.tensor([[2.0, first, second, -1.0]]), "router": router}))

    verdict = judge(case(0.5 + 4 * gap, 0.5), case(0.5, 0.5 + 4 * gap).run(REFERENCE))
    assert (verdict.near_ties, verdict.wrong_rows) == (near_ties, wrong)


def test_a_damaged_packed_copy_is_found_and_a_bare_one_says_what_it_skips(toy_copy, tmp_path):
    copy = Loader(toy_copy, Options()).store_packed(None)
    report = run(shutil.copytree(copy, tmp_path / "bare"), tmp_path, stages=("weights", "oracle", "quality"))
    assert list(report.skipped) == ["weights", "oracle", "quality"]
    with (copy / "packed.bin").open("r+b") as file:
        file.seek(400_000)
        file.write(bytes(8192))
    with pytest.raises(LoadError, match=r"packed\.bin is damaged"):
        run(toy_copy, tmp_path, stages=["weights"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [(dict(stages=["opps"]), "no stage 'opps'"), (dict(op="matmul"), "no op 'matmul'"), (dict(length=9), "at least")],
)
def test_flags_that_cannot_be_met_are_named(flags, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        run(TOY, tmp_path, **flags)


def test_a_file_that_is_not_a_reproducer_is_refused(tmp_path):
    path = tmp_path / "x.case"
    with pytest.raises(LoadError, match="No such file"):
        reproducer.load(path)
    for stored, message in (({"version": 2}, "has version 2"), ([1], "not a case"), (Options(), "not a case")):
        torch.save(stored, path)
        with pytest.raises(LoadError, match=message):
            reproducer.load(path)
