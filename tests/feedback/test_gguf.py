"""`check`, `trace`, `bench` and `plan` on GGUF files."""

import json
import re

import gguf
import pytest

from headrace import LLM
from headrace.core.options import Options
from headrace.feedback.bench.ops import bench_ops
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.bench.workload import Workload
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.drills import plant
from headrace.feedback.outline import ModelOutline
from headrace.feedback.patching import replaced
from headrace.feedback.plan.design import WorkerDesigner
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.run import PlanRequest, plan
from headrace.feedback.target import Target
from headrace.feedback.trace.attribution import attribute_time
from headrace.feedback.trace.findings import analyze
from headrace.feedback.trace.op_findings import op_findings
from headrace.ops.gguf_matrix import GgufType
from headrace.ops.native.ops import NativeOps
from headrace.service.loading import Loader
from headrace.service.model_files import find_model
from headrace.weights.gguf.layout import SliceCopy
from standins import TOY, TOY_GGUF
from standins.generate import SIZES, generate
from tests.feedback.test_check import run
from tests.feedback.test_plan_streaming import CPU
from tests.feedback.test_trace import record
from tests.support import random_tokens, scored

ONE_REQUEST = Workload(concurrency=1, requests=1, input_len=40, output_len=2)


def mixed_types(name):
    """As in real files, the routed experts have the fewest bits, and not the same in every layer."""
    if "_exps" not in name:
        return GgufType.Q8_0
    return GgufType.Q5_1 if name.startswith("blk.2.") else GgufType.Q4_0


@pytest.fixture(scope="module")
def mixed(as_gguf):
    return as_gguf(TOY, mixed_types)


def test_a_right_file_passes_and_the_report_says_what_that_cannot_show(tmp_path):
    report = run(TOY_GGUF, tmp_path, stages=("ops", "weights", "oracle", "layers"))
    assert not report.alarms and not report.skipped
    assert {"embed", "linear", "swiglu", "experts"} < {row["op"] for row in report.tables["op_errors"]}
    limits = {finding.kind: finding.limits for finding in report.findings}
    assert "a mistake in reading either does not show" in limits["model"]
    assert "does not show what the GGUF file has lost" in limits["quantisation"]


def test_experts_that_are_read_from_the_file_are_checked(mixed, tmp_path):
    report = run(mixed, tmp_path, dict(memory=1_000_000), stages=("ops", "weights", "layers"))
    assert report.setup["experts"] == "read from disk"
    assert not report.alarms and not report.skipped


def test_the_oracle_finds_a_fault_in_the_model(tmp_path):
    with plant("swapped-epsilons"):
        (alarm,) = run(TOY_GGUF, tmp_path, stages=["oracle"]).alarms
    assert alarm.kind == "model"


@pytest.mark.parametrize(("op", "memory"), [("embed", None), ("linear", None), ("experts", None), ("experts", 10**6)])
def test_a_wrong_op_leaves_a_reproducer_that_runs_without_the_file(op, memory, mixed, tmp_path):
    original = getattr(NativeOps, op)

    def wrong(ops, *arguments):
        result = original(ops, *arguments)
        return result if ops.is_recording else 1.02 * result

    case = Target(str(tmp_path / f"{op}.case"))
    with replaced(NativeOps, op, wrong):
        (alarm,) = run(mixed, tmp_path, dict(memory=memory), op=op).alarms
        assert alarm.place.op == op and case.name in alarm.next
        assert check(case, CheckOptions()).alarms
    assert not check(case, CheckOptions()).alarms


@pytest.mark.parametrize(
    ("stored_name", "name"), [("token_embd.weight", "embed_tokens"), ("blk.0.ffn_down.weight", "0.mlp.down_proj")]
)
def test_one_weight_that_is_loaded_wrongly_is_found(stored_name, name, mixed, tmp_path):
    write = SliceCopy.write

    def write_wrongly(copy, out):
        write(copy, out)
        if copy.stored.tensor.name == stored_name:
            out[3, 5] ^= 0x40

    with replaced(SliceCopy, "write", write_wrongly):
        (alarm,) = run(mixed, tmp_path, stages=["weights"]).alarms
    assert name in alarm.place.layer


def test_a_steps_cost_has_the_true_bytes_of_each_layers_experts(mixed):
    outline = ModelOutline(Loader(mixed, Options(speculate="off")))
    counted = 0
    for key, listed in outline.calls.items():
        if listed.call.op == "experts":
            counted += outline.counts[key] * listed.formula.cost(1, ()).memory_bytes
    # A token takes two of the eight routed experts, and the shared one. Layer 4 is the MTP layer.
    shares = {"exps": 2 / 8, "shexp": 1}
    expected = 0
    for tensor in gguf.GGUFReader(mixed).tensors:
        match = re.fullmatch(r"blk\.[0-3]\.ffn_\w+_(exps|shexp)\.weight", tensor.name)
        if match:
            expected += shares[match[1]] * int(tensor.n_bytes)
    assert counted == pytest.approx(expected)


def test_bench_times_each_type_against_the_dequantised_weights(mixed, monkeypatch):
    monkeypatch.setattr("headrace.feedback.bench.ops.MAX_CALLS_PER_SAMPLE", 1)
    scenario = Scenario(rounds=3, b=dict(quantization="none"), workload=ONE_REQUEST)
    rows = bench_ops(Target(str(mixed)), scenario, "experts:mlp.down").tables["op_times"]
    assert {row["types"] for row in rows} == {"Q4_0+Q8_0", "Q5_1+Q8_0"}
    assert all(row["a_seconds"] > 0 and row["b_seconds"] > 0 for row in rows)
    assert bench_ops(Target(str(mixed)), scenario, "embed").tables["op_times"]


def test_plan_places_the_weights_as_a_real_start_does_and_never_quantises_them_again(as_gguf, tmp_path):
    size = SIZES["tiny"] | dict(layers=4)
    size["text"] = size["text"] | dict(n_routed_experts=64)  # The toy's experts are too few to be worth streaming.
    mixed = as_gguf(generate(size, tmp_path / "model", tokenizer_file=TOY / "tokenizer.json"), mixed_types)
    designer = WorkerDesigner(find_model(mixed), DeviceProfile(**CPU), None, 0, lambda: 100_000)

    def design(memory):
        return designer.design(Options(memory=memory, threads=2), 1, transfers_kv=False, ranks_per_disk=1)

    resident = design(60_000_000).placement
    memory = resident.weight_bytes + resident.scratch_bytes  # This leaves nothing for a request's state.
    planned = design(memory)
    with LLM(mixed, memory=memory, threads=2) as llm:
        assert planned.is_streaming and planned.placement == llm._service.loaded.placement

    profile = tmp_path / "device.toml"
    profile.write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in CPU.items()))
    report = plan(Target(str(mixed), Options(memory=memory, threads=2)), ONE_REQUEST, PlanRequest(profile))
    assert report.tables["placement"][0]["on_disk_bytes"] > 0
    assert {row["weights"] for row in report.tables["candidates"]} == {"GGUF"}


def test_the_name_that_optimize_saves_is_absolute_but_keeps_a_link(tmp_path, monkeypatch):
    (tmp_path / "model.gguf").symlink_to(TOY_GGUF)
    monkeypatch.chdir(tmp_path)
    assert Target("model.gguf").absolute_name == str(tmp_path / "model.gguf")
    assert Target(".:Q8_0").absolute_name == f"{tmp_path}:Q8_0"
    assert Target("org/model:Q8_0").absolute_name == "org/model:Q8_0"


def test_a_trace_names_the_gguf_kernels_and_types(mixed, monkeypatch):
    monkeypatch.setattr("headrace.feedback.trace.op_findings.FAR_FROM_ROOFLINE", 0)  # No product is then an alarm.
    with LLM(mixed, threads=1) as llm:
        capture, _ = record(llm, lambda: llm.generate(random_tokens(70), scored()))
    report = analyze(capture, Target(str(mixed)))
    assert any("Q5_1+Q8_0" in row["shape"] for row in report.tables["ops"] if row["op"] == "experts")
    findings = [finding for _, finding in op_findings(attribute_time(capture), capture, Target(str(mixed)))]
    (products,) = [finding for finding in findings if finding.title.startswith("The GGUF products in prefill")]
    assert products.place.source == "native/kernels/gguf_product.h"
    assert "leaves out decoding" in products.limits and "Q8_0" in products.evidence
