"""Tests Qwen3-Next and Qwen3 MoE on small models with random weights, which transformers itself builds and saves."""

import copy
import functools
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import LLM, LoadError
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.models.registry import Architecture
from headrace.ops.gguf_matrix import GgufType
from standins.qwen import RELEASED_MOE, RELEASED_NEXT
from standins.small_models import write_small_model
from tests.models.support import TOLERANCE, errors, first_drafts, oracle
from tests.offload.support import streamed
from tests.support import FLOAT32, counter, edit_json, fingerprint, random_tokens, ranks, scored

NAMES = ["qwen3-next", "qwen3-moe"]
each_family = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: write_small_model(name, tmp_path_factory.mktemp(name)))


@each_family
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_prefill_and_decode_match_transformers(saved, name, backend):
    """Qwen3-Next's has YaRN, and the prompt goes past its original context."""
    assert errors(saved(name), random_tokens(150), 10, backend=backend, **FLOAT32).max() < TOLERANCE


@each_family
def test_dense_layers_and_fused_experts(tmp_path, name):
    layer_types = dict(layer_types=["linear_attention", "full_attention"] * 2) if name == "qwen3-next" else {}
    fields = dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1], **layer_types)
    folder = write_small_model(name, tmp_path / "separate", **fields)
    assert errors(folder, random_tokens(40), 4, **FLOAT32).max() < TOLERANCE

    oracle(folder).save_pretrained(tmp_path / "fused", save_original_format=False)
    shutil.copy(folder / "tokenizer.json", tmp_path / "fused")
    fused = [each for each in load_file(tmp_path / "fused" / "model.safetensors") if "gate_up_proj" in each]
    assert fused == ["model.layers.3.mlp.experts.gate_up_proj"]
    assert fingerprint(tmp_path / "fused", **FLOAT32) == fingerprint(folder, **FLOAT32)


@each_family
@pytest.mark.parametrize("scaling", [None, dict(type="yarn", factor=4.0, original_max_position_embeddings=32)])
def test_the_configuration_as_the_releases_spell_it(saved, tmp_path, name, scaling):
    fields = json.loads((saved(name) / "config.json").read_text())
    for field in ("rope_parameters", "layer_types", "num_local_experts"):
        fields.pop(field, None)
    fields |= dict(rope_theta=70, rope_scaling=scaling, num_experts=6)
    if name == "qwen3-next":
        fields |= dict(full_attention_interval=2, partial_rotary_factor=0.75)
    folder = shutil.copytree(saved(name), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(fields))
    assert errors(folder, random_tokens(60), 4, **FLOAT32).max() < TOLERANCE


@each_family
def test_block_fp8_reads_as_its_dequantized_weights(saved, tmp_path, name):
    """The blocks of in_proj_qkvz span several heads."""
    quantized = load_file(saved(name) / "model.safetensors")
    dequantized = dict(quantized)
    for key in [key for key in quantized if key.endswith(("_proj.weight", "qkvz.weight"))]:
        blocks = quantized[key].float().unflatten(0, (-1, 64)).unflatten(2, (-1, 32))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        values = (blocks / scales).to(torch.float8_e4m3fn)
        quantized |= {key: values.view(quantized[key].shape), f"{key}_scale_inv": scales[:, 0, :, 0].contiguous()}
        dequantized[key] = (values.float() * scales).view(quantized[key].shape)
    for kind, tensors in {"fp8": quantized, "float": dequantized}.items():
        save_file(tensors, shutil.copytree(saved(name), tmp_path / kind) / "model.safetensors")
    settings = dict(quant_method="fp8", weight_block_size=[64, 32])
    edit_json(tmp_path / "fp8" / "config.json", lambda fields: fields.update(quantization_config=settings))
    assert fingerprint(tmp_path / "fp8", **FLOAT32) == fingerprint(tmp_path / "float", **FLOAT32)


@torch.no_grad()
def test_qwen3_nexts_first_draft_matches_a_layer_made_of_transformers_modules(saved, monkeypatch):
    folder = saved("qwen3-next")
    prompt = random_tokens(70)
    with LLM(folder, speculate="mtp", **FLOAT32) as llm:
        output, drafts = first_drafts(llm, prompt, monkeypatch)
    model = oracle(folder)
    stored = load_file(folder / "model.safetensors")
    w = {name[4:].removeprefix("layers.0."): x.float() for name, x in stored.items() if name.startswith("mtp.")}
    gate, up, down = (
        torch.stack([w[f"mlp.experts.{e}.{x}_proj.weight"] for e in range(6)]) for x in ("gate", "up", "down")
    )
    w |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    layer = copy.deepcopy(model.model.layers[-1])
    assert not layer.load_state_dict(w, strict=False).missing_keys

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + w[f"{name}.weight"], model.config.rms_norm_eps)

    embeddings = model.model.embed_tokens(torch.tensor([prompt[1:] + output.token_ids[:1]]))
    hidden = model.model(torch.tensor([prompt])).last_hidden_state
    x = (
        torch.cat([norm(embeddings, "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")], -1)
        @ w["fc.weight"].T
    )
    last = norm(layer(x, model.model.rotary_emb(x, torch.arange(len(prompt))[None])), "norm")[0, -1]
    logprobs = model.lm_head(last).log_softmax(0)
    assert max(abs(logprobs[token] - logprob) for token, logprob in drafts[0].top) < TOLERANCE


@each_family
@pytest.mark.parametrize("is_gguf", [False, True], ids=["safetensors", "gguf"])
def test_the_same_tokens_warm_with_drafts_and_with_experts_from_disk(saved, as_gguf, request, name, is_gguf):
    model = as_gguf(saved(name), GgufType.Q4_0) if is_gguf else saved(name)
    prompts = [random_tokens(40) * 4, random_tokens(1), random_tokens(63)]
    params = scored(max_tokens=30, prompt_logprobs=None, logit_bias={7: 4.0, 8: 4.0})  # Repeats give lookup drafts.
    with LLM(model, prefix_cache=False, speculate="off") as llm:
        expected = [llm.generate(prompt, params) for prompt in prompts]
    with streamed(model, 0.3, speculate="mtp" if name == "qwen3-next" else "lookup") as llm:
        llm._service.engine.speculator._min_draft_tokens = 3
        assert llm.generate_batch(prompts, params) == expected
        warm = llm.generate(prompts[0], params)
        assert warm == expected[0] and warm.cached_tokens > 0
        registry = llm._service.metrics.registry
        assert counter(registry, "vllm:spec_decode_num_draft_tokens_total") > 0
        assert counter(registry, "headrace:expert_read_bytes_total") > 0
    if request.config.getoption("--thorough"):
        with LLM(model, pipeline_parallel_size=2) as llm:
            assert llm.generate_batch(prompts, params) == expected
        with LLM(model, **ranks(2)) as llm:
            assert llm.generate_batch(prompts, params) == [llm.generate(prompt, params) for prompt in prompts]


@each_family
def test_two_ranks_match_transformers(saved, request, name):
    if not request.config.getoption("--thorough"):
        pytest.skip("starts another process: use --thorough")
    assert errors(saved(name), random_tokens(70), 4, **FLOAT32, **ranks(2)).max() < TOLERANCE


@each_family
def test_check_compares_a_gguf_file_with_transformers(saved, as_gguf, tmp_path, name):
    path = as_gguf(saved(name), GgufType.Q4_0)
    report = check(Target(str(path)), CheckOptions(("weights", "oracle"), length=256, folder=tmp_path))
    assert not report.alarms and not report.skipped


def test_the_released_configurations_account_for_the_releases_tensors():
    """The figures are the counts that the Hugging Face hub gives for each release."""

    def counts(fields):
        tensors = Architecture.parse(fields, Path("config.json")).schema.tensors
        return len(tensors), sum(math.prod(spec.shape) for spec in tensors.values())

    assert counts(RELEASED_NEXT)[1] == 81_324_862_720
    assert counts(RELEASED_NEXT | dict(mtp_num_hidden_layers=0)) == (74_391, 79_674_391_296)  # Qwen3-Coder-Next
    assert counts(RELEASED_MOE)[1] == 30_532_122_624


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("qwen3-moe", dict(norm_topk_prob=False), "norm_topk_prob must be true"),
        ("qwen3-moe", dict(use_sliding_window=True), "use_sliding_window"),
        ("qwen3-moe", dict(mlp_only_layers=[0]), "missing tensors"),
        ("qwen3-next", dict(norm_topk_prob=False), "norm_topk_prob must be true"),
        ("qwen3-next", dict(num_experts_per_tok=7), "must not exceed num_experts"),
        ("qwen3-next", dict(rope_parameters=dict(rope_type="dynamic")), "changes with a sequence's length"),
        ("qwen3-next", dict(rope_scaling=dict(rope_type="yarn", factor=2.0)), "rope_scaling"),
    ],
)
def test_what_they_cannot_run_is_refused(saved, tmp_path, name, change, words):
    shutil.copytree(saved(name), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", lambda fields: fields.update(change))
    with pytest.raises(LoadError, match=words):
        LLM(tmp_path)
