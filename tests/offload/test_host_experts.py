"""A model that does not fit its GPU runs some routed experts on the CPU. The GPU is stood in for, or simulated."""

import contextlib
import errno
import json
import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoImageProcessor, GraniteMoeConfig, GraniteMoeForCausalLM

from headrace import LLM
from headrace.comm.mesh import Mesh
from headrace.core.errors import EngineError, LoadError
from headrace.core.options import Options
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.feedback.trace.findings import analyze
from headrace.feedback.trace.recorder import ServiceRecorder
from headrace.layers.mlp import FusedMoE
from headrace.models.qwen3_5.processor import VISION_END, VISION_START
from headrace.offload.reader import DirectFile
from headrace.ops.backends import can_use_host, open_backend
from headrace.ops.gguf_matrix import GgufType
from headrace.ops.host_experts import HostExperts
from headrace.ops.reference import Ops
from headrace.service import starting
from headrace.service.host_placement import place_beside_host
from headrace.service.loading import Loader
from headrace.service.memory_budget import HostBudget, MemoryBudget
from headrace.service.model_shards import open_expert_host, open_store
from headrace.service.placement import HostPlacement, ModelSizes
from headrace.weights.stores import ExpertSizes, WeightSizes
from standins import TOY
from standins.generate import SIZES, generate
from standins.gguf import GgufContents
from tests.models.support import TOLERANCE, error_with_pixels, errors, noise, prompt_of, shown
from tests.models.test_granite import CONFIG, save
from tests.models.test_qwen import token_type_ids
from tests.offload.support import least_memory, used_bytes
from tests.offload.test_failures import at_each_layer, run_together
from tests.pipeline.support import ThreadWorker
from tests.support import FLOAT32, counter, random_tokens, ranks, scored

STAND_IN = dict(backend="torch", host_memory="1GB", threads=1, max_model_len=256)
PROMPT = random_tokens(24)
GB = 10**9
ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def splitting(num_device_layers, num_slots=None, min_upload_tokens=None):
    """Forces a division, which --memory could not choose among experts as small as the stand-ins'."""
    place = starting.place_beside_host

    def place_on_host(*arguments):
        placement = place(*arguments)
        host = HostPlacement(num_device_layers, placement.weights.on_host(num_device_layers), 0, min_upload_tokens)
        return replace(placement, host=host, num_expert_slots=num_slots)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(starting, "place_beside_host", place_on_host)
        yield


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Its 96 routed experts take 18.9 MB in float32, which is nearly all of its weights."""
    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=4, num_local_experts=24, intermediate_size=256, initializer_range=0.2)
    return save(GraniteMoeForCausalLM(GraniteMoeConfig(**CONFIG | sizes)), tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="module")
def least_granite_memory(granite):
    with LLM(granite, **STAND_IN, **FLOAT32) as llm:
        return least_memory(llm)


@pytest.fixture
def uploads(monkeypatch):
    """The number of rows of each call that has sent experts to the device."""
    rows = []
    run = HostExperts._run_on_device
    monkeypatch.setattr(
        HostExperts, "_run_on_device", lambda self, x, *rest: rows.append(len(x)) or run(self, x, *rest)
    )
    return rows


def test_glm_matches_transformers_with_a_prefill_on_the_device_and_drafts_on_the_host(glm, uploads):
    with splitting(1, min_upload_tokens=16):
        assert errors(glm, random_tokens(40), 5, speculate="mtp", **STAND_IN, **FLOAT32).max() < TOLERANCE
    assert set(uploads) == {40}


def test_qwen_matches_transformers_on_an_image_with_experts_from_disk(qwen4):
    image = noise(30, 45)
    pixels = AutoImageProcessor.from_pretrained(qwen4)([image], return_tensors="pt")
    padding = "<|image_pad|>" * (int(pixels.image_grid_thw.prod()) // 4)
    prompt = prompt_of(qwen4, f"{VISION_START}{padding}{VISION_END}What?")
    with splitting(1, num_slots=4), LLM(qwen4, **STAND_IN, **FLOAT32) as llm:
        output = llm.chat(shown(image, "What?"), scored(max_tokens=3))
        assert counter(llm._service.metrics.registry, "headrace:expert_read_bytes_total") > 0
    type_ids = token_type_ids(qwen4, prompt, 3)
    assert error_with_pixels(qwen4, output, prompt, mm_token_type_ids=type_ids, **pixels) < TOLERANCE


def test_tritons_interpreter_matches_transformers_and_captures_no_graph(request, uploads, monkeypatch):
    pytest.importorskip("triton")
    from headrace.ops.triton.ops import TritonOps

    captured = []

    def open_triton(device):
        ops = TritonOps(device)
        ops.capture = lambda work: captured.append(work) or work
        return ops

    monkeypatch.setattr("headrace.ops.backends._open_triton", open_triton)
    model = request.getfixturevalue("small" if request.config.getoption("--thorough") else "two_layers")
    options = STAND_IN | FLOAT32 | dict(backend="triton", speculate="off")
    with splitting(1, min_upload_tokens=8):
        assert errors(model, random_tokens(8), 3, **options).max() < TOLERANCE
    assert set(uploads) == {8}
    assert not captured


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    torch.manual_seed(0)
    config = GraniteMoeConfig(**CONFIG | dict(num_local_experts=3, num_experts_per_tok=2, initializer_range=0.2))
    return save(GraniteMoeForCausalLM(config), tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def two_shared(tmp_path_factory):
    """Its one MoE layer has two shared experts, and 16 routed ones, which a long step sends two at a time."""
    text = dict(n_shared_experts=2, n_routed_experts=16, num_experts_per_tok=9, num_nextn_predict_layers=0)
    size = SIZES["tiny"] | dict(layers=2, period=2, text=SIZES["tiny"]["text"] | text)
    return generate(size, tmp_path_factory.mktemp("shared"), tokenizer_file=TOY / "tokenizer.json")


@pytest.mark.parametrize("weights", ["w4a8", "gguf"])
def test_a_quantised_layer_gives_the_same_wherever_its_experts_run(two_shared, tmp_path, weights):
    def gguf_type(name):
        return {"ffn_gate_exps": GgufType.Q4_0, "ffn_down_exps": GgufType.Q5_1}.get(name.split(".")[-2], GgufType.Q8_0)

    if weights == "gguf":
        path = GgufContents.of_model(two_shared).write(tmp_path / "model.gguf", gguf_type)
        loader = Loader(path, Options(**STAND_IN), load_vision_tower=False)
    else:
        loader = Loader(two_shared, Options(quantization=weights, **STAND_IN), load_vision_tower=False)
    (sizes,), _ = loader.rank_sizes()

    def run_layer(store=None, expert_host=None):
        model, _ = loader.build(store, expert_host=expert_host)
        (layer,) = (sublayer for _, sublayer in model.sublayers if isinstance(sublayer, FusedMoE))
        assert (layer.host_experts is None) == (expert_host is None)
        return layer(x, None)

    # A row chooses both experts of some piece, so the repeated rows give that more pairs than the step has rows.
    x = torch.cat([torch.randn(5, 128), torch.randn(1, 128).expand(30, -1)])
    expected = run_layer()
    for num_slots, min_upload_tokens in ((None, None), (None, 1), (2, None)):
        host = open_expert_host(loader, HostPlacement(0, sizes.on_host(0), 0, min_upload_tokens))
        store, _ = open_store(loader, Mesh(), sizes, num_slots)
        # The two back ends may round an activation to different integers.
        assert (run_layer(store, host) - expected).abs().max() < 0.01 * expected.abs().max()


def test_the_two_figures_alone_decide_the_division(granite, least_granite_memory, caplog, tmp_path):
    memory = least_granite_memory
    identities = []

    def start(**figures):
        caplog.clear()
        with caplog.at_level(logging.INFO), LLM(granite, **STAND_IN | FLOAT32 | figures) as llm:
            service = llm._service
            identities.append(service.loader.disk_identities(service.loaded.whole_layout))
            assert 0.999 < used_bytes(llm) / figures["memory"] <= 1
            return service.loaded.placement

    assert start(memory=memory).host is None
    assert "CPU" not in caplog.text
    assert start(memory=memory - 1).host.num_device_layers == 3
    assert start(memory=memory - 10_000_000).num_expert_slots is None
    assert "routed experts of 1 of the 4 MoE layers (4.7 MB), and the CPU runs the others (14.2 MB)" in caplog.text
    assert start(memory=memory - 10_000_000, host_memory="14MB").cached_fraction < 0.6
    assert "The 72 routed experts (14.2 MB) are read from" in caplog.text
    assert "With --host-memory " in caplog.text
    assert len({current for current, _ in identities}) == 4
    assert [legacy is None for _, legacy in identities] == [False, True, True, True]

    with pytest.raises(LoadError, match=r"need at least .* of the CPU's memory, and --host-memory gives 8.0 MB"):
        start(memory=memory - 10_000_000, host_memory="8MB")
    with pytest.raises(LoadError, match="does not fit: it needs at least"):
        start(memory=memory - 19_000_000)


def test_any_two_figures_are_kept_at_the_released_size(small):
    """The sizes are about GLM-5.3-Flash's in W4A8, and the scratch is the triton back end's."""
    loader = Loader(small, Options())
    _, (layout,) = loader.rank_sizes()
    layer = ExpertSizes(288, 288 * 13_400_000, 13_402_112, shared_bytes=13_400_000, intermediate_size=2048)
    weights = WeightSizes(11 * GB + 43 * layer.routed_bytes, (layer,) * 43, largest_blob_bytes=1_300_000_000)
    released = dict(hidden_size=4096, n_routed_experts=288, num_experts_per_tok=8)
    sizes = ModelSizes(loader.architecture.config.model_copy(update=released), [weights], layout)

    def place(memory, host_memory):
        options = Options(memory=memory)
        budget = MemoryBudget(options, 1 << 20, memory, 0, transfers_kv=False)
        host_budget = HostBudget(host_memory, runtime_bytes=GB, threads=8)

        def scratch(candidates):
            return {limits: limits.max_num_batched_tokens << 20 for limits in candidates}

        return place_beside_host(options, budget, host_budget, sizes, 256, scratch, True)

    for host_memory in (4 * GB, 32 * GB, 96 * GB, 256 * GB):
        for memory in range(13 * GB, 190 * GB, 3 * GB):
            placement = place(memory, host_memory)
            pool_bytes = placement.num_blocks * layout.block_bytes
            assert placement.weight_bytes + placement.scratch_bytes + pool_bytes <= memory
            assert placement.host_bytes + GB <= host_memory
            assert placement.max_model_len >= 16_384
            assert (placement.host is None) == (memory >= 178 * GB)
            if placement.host and host_memory > 4 * GB:  # With less, a layer could not pass through the host.
                unavoidable_bytes = weights.total_bytes + GB - memory
                assert placement.host.weights.routed_expert_bytes <= 1.2 * unavoidable_bytes + layer.routed_bytes
                is_short_of_memory = (
                    placement.host.weights.total_bytes + placement.host.scratch_bytes + GB > host_memory
                )
                assert (placement.num_expert_slots is not None) == is_short_of_memory

    # Where the host has no memory to offer, a short context is better than a refusal.
    barely = weights.total_bytes + (512 << 20) + 5_000_000
    assert place(barely, 32 * GB).host
    assert place(barely, GB).host is None


def test_a_simulated_gpu_and_its_host_keep_to_their_figures(granite, request):
    """Only there can a tensor be on the wrong side. With --thorough, GLM and Qwen run too, with an image."""
    folders = [granite]
    if request.config.getoption("--thorough"):
        folders += [request.getfixturevalue("small"), request.getfixturevalue("qwen4")]
    command = [sys.executable, "-m", "tests.offload.simulated_serving", *map(str, folders)]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    resident, streamed, *others = runs = [json.loads(line) for line in output.splitlines()]
    assert (resident["is_streamed"], streamed["is_streamed"]) == (False, True)
    assert resident["min_upload_tokens"]
    assert len(others) == len(folders) - 1
    for run in runs:
        assert run["error"] < TOLERANCE
    for run in (resident, streamed):
        assert 0.7 * run["memory"] < run["device_bytes"] <= run["memory"]
        assert 0.5 * run["host_memory"] < run["host_bytes"] <= run["host_memory"]


def test_each_stage_of_a_pipeline_divides_its_own_experts(granite, least_granite_memory, monkeypatch, caplog):
    monkeypatch.setattr("headrace.pipeline.launcher.WorkerProcess", ThreadWorker)
    monkeypatch.setattr("headrace.service.memory_budget.resident_memory", lambda: 0)
    options = STAND_IN | FLOAT32 | dict(pipeline_parallel_size=2, memory=least_granite_memory - 11_000_000)
    with caplog.at_level(logging.INFO):
        assert errors(granite, PROMPT, 3, **options).max() < TOLERANCE
    assert caplog.text.count("routed experts of 1 of the 2 MoE layers") == 2

    with LLM(granite, **options) as llm:
        expected = llm.generate(PROMPT, scored())
        group = llm._service.stage_group
        assert llm._service.loader.disk_identities(llm._service.model.whole_layout)[1] is None
        group.stages[1].process.worker.kill()
        assert llm.generate(PROMPT, scored()).token_ids == expected.token_ids
        assert group.stages[1].process.worker.is_alive


@pytest.mark.parametrize("layout", [ranks(2), ranks(1, 2)], ids=["tensor", "context"])
def test_each_rank_has_a_host_of_its_own(request, layout):
    if not request.config.getoption("--thorough"):
        pytest.skip("it starts a second process twice: give --thorough")
    model = request.getfixturevalue("small")
    for num_slots, min_upload_tokens in ((None, 16), (4, None)):
        with splitting(1, num_slots, min_upload_tokens):
            assert errors(model, random_tokens(40), 3, **STAND_IN, **FLOAT32, **layout).max() < TOLERANCE


def test_a_failed_read_and_a_cancellation_drop_only_their_spans(granite, monkeypatch):
    def fail(file, offset, buffer):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    prompt = random_tokens(100)
    params = scored(max_tokens=1, prompt_logprobs=None)
    with splitting(2, num_slots=4), LLM(granite, prefix_cache=False, **STAND_IN, **FLOAT32) as llm:
        (expected,) = llm.generate(prompt, params).logprobs
        with monkeypatch.context() as patch:
            patch.setattr(DirectFile, "read", fail)
            with pytest.raises(EngineError, match=r"of model.layers.2.* from disk: Input/output error"):
                llm.generate(prompt, params)
        requests, (cancelled, kept), wait = run_together(llm, [prompt[::-1], prompt])
        at_each_layer(monkeypatch, lambda index: index == 1 and llm._service._cancel(requests[:1]))
        llm._service._submit(requests)
        wait()
    assert [(output.token, output.finish_reason) for output in cancelled] == [(None, "abort")]
    assert kept[0].token == expected.token
    assert kept[0].logprobs.logprob == pytest.approx(expected.logprob, abs=1e-4)


def test_trace_sees_the_hosts_experts(two_layers):
    with splitting(0, num_slots=1), LLM(two_layers, **STAND_IN) as llm:
        service = llm._service
        recorder = service.thread.between_steps(lambda: ServiceRecorder(service, 60)).result()
        llm.generate([1], scored(max_tokens=2))
        service.thread.between_steps(recorder.detach).result()
    report = analyze(recorder.capture(), Target(str(two_layers)))
    assert "experts" in [row["op"] for row in report.tables["op_totals"]]
    assert "idle: experts from disk" in [row["cause"] for row in report.tables["attribution"]]


def test_check_gives_the_host_the_experts_of_a_model_that_does_not_fit(granite, tmp_path, request):
    stages = () if request.config.getoption("--thorough") else ("weights", "oracle")
    target = Target(str(granite), Options(memory="2MB", **STAND_IN, **FLOAT32))
    report = check(target, CheckOptions(stages=stages, length=256, folder=tmp_path))
    assert report.setup["experts"] == "on the CPU"
    assert not report.findings
    assert "weights" in [row["stage"] for row in report.tables["stages"]]
    assert "whole model on the device" in report.skipped["oracle"]


def test_host_memory_is_refused_where_it_has_no_meaning():
    with pytest.raises(LoadError, match="--host-memory is for a model on a GPU"):
        LLM(TOY, host_memory="1GB")
    with pytest.raises(LoadError, match=r"--host-memory is 900,000.0 GB, but only .* is free"):
        LLM(TOY, backend="torch", host_memory=900 * 10**12)


def test_a_back_end_that_records_passes_in_its_own_way_is_never_split():
    class RecordingOps(Ops):
        def stage(self, forward, probe):
            raise NotImplementedError

    options = Options(**STAND_IN)
    assert can_use_host(open_backend(options), options)
    assert not can_use_host(RecordingOps(torch.device("cpu")), options)
