"""Compares log-probabilities with those of transformers, in prefill and in decode."""

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

from headrace.feedback.check.texts import standard_texts
from standins import TOY
from standins.generate import SIZES, generate
from tests.models.support import TOLERANCE, errors
from tests.support import FLOAT32, random_tokens

BACKENDS = pytest.mark.parametrize("backend", ["native", "torch"])


@pytest.mark.parametrize(("model", "vocabulary", "backend"), [("tiny", 49000, "native"), ("glm", 480, "torch")])
def test_glm_far_past_its_top_k_budget(request, model, vocabulary, backend):
    # The top-k budget is 32 tokens, and the prompt takes two steps.
    prompt = random_tokens(600, vocabulary=vocabulary)
    assert errors(request.getfixturevalue(model), prompt, 60, backend=backend, **FLOAT32).max() < TOLERANCE


@BACKENDS
@pytest.mark.parametrize("name", ["qwen", "qwen_moe"])
def test_qwen3_5(request, name, backend):
    assert errors(request.getfixturevalue(name), random_tokens(150), 20, backend=backend, **FLOAT32).max() < TOLERANCE


@pytest.mark.parametrize(("model", "backend"), [("smollm", "native"), ("llama", "torch")])
def test_smollm2(request, model, backend):
    prompt = standard_texts()["prose"][0][:1200]
    assert errors(request.getfixturevalue(model), prompt, 24, backend=backend, **FLOAT32).max() < TOLERANCE


@BACKENDS
@pytest.mark.parametrize("quantization", ["none", "w8a8"])
def test_reduced_precision_stays_near(tiny, backend, quantization):
    # A different choice by the router or the indexer moves single positions a long way, so this bounds the median.
    assert 1e-4 < errors(tiny, random_tokens(100), 10, backend=backend, quantization=quantization).median() < 0.2


@BACKENDS
def test_configurations_that_the_release_does_not_use(tmp_path, backend):
    """Covers a shared indexer, two shared experts, unnormalised routing, and indexer keys pooled over 8 tokens."""
    changes = dict(
        layer_types=["linear_attention", "deepseek_sparse_attention", "deepseek_sparse_attention", "linear_attention"],
        indexer_types=["full", "full", "shared", "full"],
        n_shared_experts=2,
        norm_topk_prob=False,
        index_kpool=8,
    )
    size = SIZES["tiny"] | dict(layers=4, text=SIZES["tiny"]["text"] | changes)
    folder = generate(size, tmp_path, tokenizer_file=TOY / "tokenizer.json")
    assert errors(folder, random_tokens(120), 20, backend=backend, **FLOAT32).max() < TOLERANCE


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="linear", factor=4.0),
        dict(
            rope_type="llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_llama_with_scaled_positions_an_odd_vocabulary_and_its_own_head(tmp_path, rope):
    sizes = dict(vocab_size=515, hidden_size=96, intermediate_size=160, num_hidden_layers=2, head_dim=32)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, rope_parameters=rope | dict(rope_theta=500.0))
    LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.2)).half().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((TOY / "tokenizer.json").read_bytes())
    assert errors(tmp_path, random_tokens(150), 10, **FLOAT32).max() < TOLERANCE
