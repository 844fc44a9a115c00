"""Tests Granite MoE on a small model with random weights, which transformers itself builds and saves."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

from headrace import LLM, LoadError
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.models.registry import Architecture
from standins import TOY
from tests.models.support import TOLERANCE, errors, oracle
from tests.support import FLOAT32, edit_json, fingerprint, random_tokens, ranks, scored
from tests.weights.support import store

# As in the release, the vocabulary is not a multiple of 16. The epsilon is large enough to show if it is not rescaled.
CONFIG = dict(
    vocab_size=515,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=6,
    num_experts_per_tok=3,
    embedding_multiplier=3.0,
    attention_multiplier=0.1,
    residual_multiplier=0.22,
    logits_scaling=1.7,
    rms_norm_eps=0.05,
    tie_word_embeddings=True,
)


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    shutil.copy(TOY / "tokenizer.json", folder)
    return folder


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    torch.manual_seed(0)
    model = GraniteMoeForCausalLM(GraniteMoeConfig(**CONFIG))
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return save(model, tmp_path_factory.mktemp("granite"))


@pytest.mark.parametrize("options", [{}, dict(backend="torch"), ranks(2)], ids=["native", "torch", "two ranks"])
def test_it_matches_transformers(granite, options):
    assert errors(granite, random_tokens(100), 10, **FLOAT32, **options).max() < TOLERANCE


def test_both_spellings_of_the_experts_load(granite, tmp_path):
    save(oracle(granite), tmp_path, save_original_format=False)
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in load_file(granite / "model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert fingerprint(tmp_path) == fingerprint(granite)


def test_a_packed_copy_gives_the_same_bits(granite, tmp_path):
    options = dict(quantization="w4a8")
    assert fingerprint(store(granite, tmp_path / "packed", **options), **options) == fingerprint(granite, **options)


def test_a_batch_gives_the_same_tokens(granite):
    prompts = [random_tokens(length, seed=length) for length in (1, 17, 90)]
    with LLM(granite, prefix_cache=False) as llm:
        assert llm.generate_batch(prompts, scored()) == [llm.generate(prompt, scored()) for prompt in prompts]


def test_check_compares_every_module_with_transformers(granite, tmp_path):
    report = check(Target(str(granite)), CheckOptions(("ops", "oracle"), length=256, folder=tmp_path))
    assert not report.alarms and not report.skipped
    assert "scale" in {row["op"] for row in report.tables["op_errors"]}
    # Each layer has two norms and two sublayers. The final norm and lm_head follow.
    assert "10 modules within" in report.model_dump_json()


def test_a_token_uses_a_fraction_of_the_experts(granite):
    assert Architecture.read(granite).config.active_expert_fraction == 0.5


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(num_experts_per_tok=7), "must not exceed num_local_experts"),
        (dict(attention_bias=True), "attention_bias"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(residual_multiplier=0), "residual_multiplier"),
    ],
)
def test_what_it_cannot_run_is_refused(granite, tmp_path, change, words):
    shutil.copytree(granite, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", lambda fields: fields.update(change))
    with pytest.raises(LoadError, match=words):
        LLM(tmp_path)
