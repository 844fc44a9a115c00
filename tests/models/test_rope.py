"""Tests RoPE scaling: YaRN against transformers, the context length that it gives, and the types that are refused."""

import json
import shutil

import pytest
import torch
import transformers

from headrace import LLM, LoadError
from headrace.core.options import Options
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.models.registry import Architecture
from headrace.service.loading import Loader
from headrace.weights.stores import CountingStore
from standins import TOY, qwen
from tests.models.support import TOLERANCE, errors
from tests.support import FLOAT32, edit_json, random_tokens, scored

YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=32)
SIZES = dict(
    vocab_size=512,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    max_position_embeddings=40,
)


def dense_model(folder, model_type, rope_scaling):
    """Writes a random model, with its scaling where Qwen's model cards tell users to add it."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **SIZES))
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    shutil.copyfile(TOY / "tokenizer.json", folder / "tokenizer.json")

    def add_scaling(fields):
        del fields["rope_parameters"]
        fields.update(rope_theta=500.0, rope_scaling=rope_scaling)

    edit_json(folder / "config.json", add_scaling)
    return folder


def write_config(folder, model_type, rope, **changes):
    """Writes only a config.json. `rope` goes where that family keeps its scaling."""
    if model_type == "qwen3_5":
        fields = qwen.configuration(dict(rope_parameters=dict(rope_theta=1e7) | rope) | changes)
    else:
        fields = SIZES | dict(model_type=model_type, rope_scaling=rope) | changes
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@pytest.fixture(scope="module")
def qwen_yarn(qwen_moe, tmp_path_factory):
    """Qwen3.5 rotates only a quarter of each head, so the attention factor must leave the rest alone."""
    folder = shutil.copytree(qwen_moe, tmp_path_factory.mktemp("yarn") / "model")
    edit_json(folder / "config.json", lambda fields: fields["text_config"]["rope_parameters"].update(YARN))
    return folder


@pytest.mark.parametrize(
    ("model_type", "rope_scaling"),
    [
        ("llama", YARN | dict(beta_fast=4, beta_slow=0.5, truncate=False, mscale=2.0, mscale_all_dim=0.5)),
        ("qwen2", dict(type="yarn", factor=4.0)),
        ("qwen3", YARN),
        ("qwen3", YARN | dict(attention_factor=0.7)),
    ],
    ids=["llama-all-settings", "qwen2-old-spelling", "qwen3", "qwen3-own-attention-factor"],
)
def test_yarn_matches_transformers_past_the_original_context(tmp_path, model_type, rope_scaling):
    folder = dense_model(tmp_path, model_type, rope_scaling)
    assert errors(folder, random_tokens(140), 10, **FLOAT32).max() < TOLERANCE


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_yarn_matches_transformers_with_partial_rotary_and_mrope(qwen_yarn, backend):
    assert errors(qwen_yarn, random_tokens(140), 10, backend=backend, **FLOAT32).max() < TOLERANCE


def test_yarn_gives_the_same_tokens_with_drafts_batching_and_the_prefix_cache(qwen_yarn):
    prompt = random_tokens(140)
    params = scored(max_tokens=20, prompt_logprobs=None)
    with LLM(qwen_yarn, threads=1, prefix_cache=False, speculate="off") as llm:
        expected = llm.generate(prompt, params)
    with LLM(qwen_yarn, threads=2, speculate="mtp") as llm:
        assert llm.max_model_len == 256
        outputs = llm.generate_batch([prompt, random_tokens(9), prompt], [params] * 3)
    assert outputs[0] == outputs[2] == expected
    assert outputs[2].cached_tokens > 100


def test_check_raises_no_alarm_about_yarn(qwen_yarn, tmp_path):
    report = check(Target(str(qwen_yarn)), CheckOptions(("oracle",), length=256, folder=tmp_path))
    assert not report.alarms and not report.skipped


@pytest.mark.parametrize(
    ("model_type", "rope", "max_position_embeddings", "expected"),
    [
        ("qwen3", dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32768), 40960, 131072),
        ("qwen2", dict(type="yarn", factor=2.0), 32768, 65536),
        ("qwen3_5", dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=262144), 262144, 1048576),
        ("llama", dict(rope_type="yarn", original_max_position_embeddings=4096), 65536, 65536),
        ("llama", dict(rope_type="llama3", factor=8.0, original_max_position_embeddings=8192), 131072, 131072),
        ("llama", dict(rope_type="linear", factor=4.0), 16384, 16384),
    ],
)
def test_the_context_length(tmp_path, model_type, rope, max_position_embeddings, expected):
    write_config(tmp_path, model_type, rope, max_position_embeddings=max_position_embeddings)
    assert Architecture.read(tmp_path).config.max_position_embeddings == expected


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5"])
@pytest.mark.parametrize(
    ("rope", "cause"),
    [
        (dict(rope_type="dynamic", factor=2.0), "'dynamic' RoPE scaling changes with a sequence's length"),
        (dict(type="longrope"), "'longrope' RoPE scaling changes with a sequence's length"),
        (YARN | dict(factor=0.5), "a factor of at least 1"),
        (YARN | dict(rope_theta=1), "a rope_theta above 1"),
        (YARN | dict(factor=float("inf")), "factor"),
    ],
)
def test_scaling_that_cannot_be_run_is_refused(tmp_path, model_type, rope, cause):
    with pytest.raises(LoadError, match=cause):
        Architecture.read(write_config(tmp_path, model_type, rope))


@pytest.mark.parametrize(
    ("rope", "head_dim", "theta"),
    [
        (None, 64, 100_000.0),
        (dict(rope_type="linear", factor=3.0), 128, 100_000.0),
        (dict(rope_type="llama3", factor=8.0, original_max_position_embeddings=8192), 128, 500_000.0),
        (dict(rope_type="llama3", factor=32.0, original_max_position_embeddings=8192), 64, 500_000.0),
    ],
    ids=["smollm2", "linear", "llama-3.1", "llama-3.2"],
)
def test_the_first_releases_frequencies_have_not_changed(tmp_path, rope, head_dim, theta):
    """Users' disk caches hold keys that were rotated by these. Their bits vary by CPU, so the formula is repeated."""
    expected = 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope and rope["rope_type"] == "linear":
        expected = expected / rope["factor"]
    elif rope:
        turns = 8192 * expected / (2 * torch.pi)
        expected = torch.lerp(expected / rope["factor"], expected, ((turns - 1) / 3).clamp(0, 1))
    config = Architecture.read(write_config(tmp_path, "llama", rope, head_dim=head_dim, rope_theta=theta)).config
    inv_freq, attention_factor = config.rope_frequencies()
    assert torch.equal(inv_freq, expected)
    assert attention_factor == 1
    assert config.cache_identity() == []


def test_a_disk_cache_misses_if_transformers_changes_yarns_frequencies(qwen_yarn, monkeypatch):
    def identity():
        loader = Loader(qwen_yarn, Options())
        _, layout = loader.build(CountingStore(None))
        return loader.identity(layout)

    before = identity()
    assert identity() == before
    functions = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS
    yarn = functions["yarn"]

    def rounded_differently(*arguments):
        inv_freq, attention_factor = yarn(*arguments)
        return inv_freq.nextafter(torch.zeros(())), attention_factor

    monkeypatch.setitem(functions, "yarn", rounded_differently)
    assert identity() != before
