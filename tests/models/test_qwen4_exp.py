"""Compares Qwen3.8-Flash-Next with transformers. Images, ranks, stages and streamed experts are tested elsewhere."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayerHC

from headrace import LLM, LoadError
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.models.registry import Architecture
from standins import TOY
from standins.generate import SIZES
from standins.qwen import configuration
from standins.qwen4 import released_configuration
from tests.models.support import TOLERANCE, errors, first_drafts, oracle
from tests.support import FLOAT32, counter, edit_json, random_tokens, scored


def with_end_tokens(tokens, folder):
    """No n-gram reaches back past an end-of-sequence token, so the text has some: first, alone and in a row."""
    end = Architecture.read(folder).config.ngram_eos_token_id
    return [end if position in (0, 9, 11, 40, 41, 42) else token for position, token in enumerate(tokens)]


@pytest.mark.parametrize(("backend", "length"), [("native", 700), ("torch", 150)])
def test_prefill_and_decode_far_past_the_indexers_budget(qwen4, backend, length):
    prompt = with_end_tokens(random_tokens(length), qwen4)
    assert errors(qwen4, prompt, 12, backend=backend, **FLOAT32).max() < TOLERANCE


@pytest.mark.parametrize("original_names", [True, False])
def test_a_text_model_that_transformers_built_and_saved(tmp_path, original_names):
    """It differs from the release wherever it can, and has the hash constants that transformers derives."""
    fields = configuration(SIZES["qwen4-tiny"]["qwen"])["text_config"] | dict(
        vocab_size=512,
        eos_token_id=[5, 6],
        output_gate_type=None,
        hc_count=3,
        indexer_compress_ratio=2,
        ple_layer_ids=[3, 1],
        ple_embed_dim=48,
        ngram_size=4,
        heads_per_ngram=1,
        ple_conv_kernel_size=3,
        split_ngram_parts=7,
    )
    model = transformers.Qwen4ExpForCausalLM(transformers.AutoConfig.for_model(**fields))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path, save_original_format=original_names)
    shutil.copyfile(TOY / "tokenizer.json", tmp_path / "tokenizer.json")
    assert any(".shard_6." in name for name in load_file(tmp_path / "model.safetensors")) == original_names
    assert errors(tmp_path, with_end_tokens(random_tokens(150), tmp_path), 6, **FLOAT32).max() < TOLERANCE


def test_a_multimodal_model_that_transformers_saved_again_has_no_mtp_layer(qwen4, tmp_path):
    shutil.copytree(qwen4, tmp_path, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    oracle(qwen4).save_pretrained(tmp_path)
    with LLM(qwen4, **FLOAT32) as original, LLM(tmp_path, **FLOAT32) as saved:
        assert saved.generate(random_tokens(70), scored()) == original.generate(random_tokens(70), scored())
        assert saved._service.runner.encoder and not saved._service.runner.can_draft


@torch.no_grad()
def test_drafts_match_transformers_mtp_layer(qwen4, monkeypatch):
    prompt = random_tokens(70)
    with LLM(qwen4, speculate="mtp", **FLOAT32) as llm:
        output, drafts = first_drafts(llm, prompt, monkeypatch)
    model = oracle(qwen4)
    target = model.model.language_model
    classes = type(target.layers[-1]), type(target.hyper_connection_mixer.hc_norm), type(target.hyper_connection_mixer)
    layer = MtpLayerHC(target.config, *classes, layer_idx=len(target.layers) - 1)
    stored = {name: tensor for path in qwen4.glob("*.safetensors") for name, tensor in load_file(path).items()}
    names = dict(pre_fc_norm_embedding="enorm", pre_fc_norm_hidden="hnorm", fc_embedding="e_proj", fc_hidden="h_proj")
    w = {name[4:].replace("layers.0", "mtp_block"): x.float() for name, x in stored.items() if name.startswith("mtp.")}
    w |= {f"{new}.weight": w[f"{old}.weight"] for old, new in names.items()}
    gate, up, down = (
        torch.stack([w[f"mtp_block.mlp.experts.{e}.{x}_proj.weight"] for e in range(target.config.num_experts)])
        for x in ("gate", "up", "down")
    )
    w |= {"mtp_block.mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mtp_block.mlp.experts.down_proj": down}
    assert not layer.load_state_dict(w, strict=False).missing_keys

    streams = []
    with target.layers[-1].register_forward_hook(lambda module, inputs, output: streams.append(output)):
        target(torch.tensor([prompt]))
    layer.mtp_block.register_forward_hook(lambda module, inputs, output: streams.append(output[:, -1:]))
    tokens = prompt[1:] + output.token_ids[:1]
    for draft in drafts:
        embeddings = target.embed_tokens(torch.tensor([tokens]))
        angles = target.rotary_emb(embeddings, torch.arange(len(tokens)).expand(3, 1, -1))
        counts = torch.arange(len(tokens) + 1)[None]  # transformers' indexer takes running counts as its mask.
        hidden = layer(embeddings, torch.cat(streams, 1), angles, counts, None, None)
        logprobs = model.lm_head(hidden[0, -1]).log_softmax(0)
        assert max(abs(logprobs[token] - logprob) for token, logprob in draft.top) < TOLERANCE
        tokens = [*tokens, draft.token]
    assert len(drafts) == 3


def test_rejected_drafts_and_cached_prefixes_leave_no_trace_in_the_ngram_history(qwen4, tmp_path):
    prompt = random_tokens(129)
    params = scored(max_tokens=60, temperature=1, seed=0, prompt_logprobs=None)
    with LLM(qwen4, prefix_cache=False, speculate="off") as llm:
        expected = llm.generate(prompt, params)
        continued = prompt + expected.token_ids + [3, 4]
        expected_next = llm.generate(continued, params)
    with LLM(qwen4, speculate="mtp", cache_dir=tmp_path) as llm:
        llm._service.engine.speculator._min_draft_tokens = 5
        assert llm.generate(prompt, params) == expected
        registry = llm._service.metrics.registry
        num_drafted = counter(registry, "vllm:spec_decode_num_draft_tokens_total")
        assert num_drafted - counter(registry, "vllm:spec_decode_num_accepted_tokens_total") > 100
        warm = llm.generate(continued, params)
    with LLM(qwen4, speculate="mtp", cache_dir=tmp_path) as llm:
        from_disk = llm.generate(continued, params)
    assert warm == expected_next == from_disk
    assert min(warm.cached_tokens, from_disk.cached_tokens) > len(prompt) + 50


def test_check_covers_its_ops_and_modules(qwen4, tmp_path):
    report = check(Target(str(qwen4)), CheckOptions(("ops", "weights", "oracle"), length=256, folder=tmp_path))
    assert not report.alarms and not report.skipped
    new_ops = {"grouped_rms_norm", "mix_streams", "add_to_streams", "gate_by_similarity", "pool_mean_keys"}
    assert new_ops | {"token_history"} < {row["op"] for row in report.tables["op_errors"]}


def test_the_released_configuration_accounts_for_the_releases_tensors():
    """The figures are those of the release's 131 shards, whose experts are fused."""
    architecture = Architecture.parse(released_configuration(), Path("config.json"))
    schema = architecture.schema
    sizes = {name: math.prod(spec.shape) * (8 if spec.dtype == "I64" else 2) for name, spec in schema.tensors.items()}

    def total(*words):
        return sum(size for name, size in sizes.items() if all(word in name for word in words))

    assert total("language_model", ".experts.") == 241_591_910_400
    assert total("ngram_embedding") == 102_400_491_520
    assert total("visual.") == 897_862_112
    assert total("mtp.") == 5_214_301_696
    assert total() == 359_999_963_128
    fused = [name for name in schema.aliases if ".experts." in name]
    assert len([name for name in sizes if ".experts." not in name]) + len(fused) == 1658
    # The FP8 release has each expert by itself with its scales, and one scale for the table.
    language_model = [name for name in sizes if "visual." not in name]
    assert len(language_model) + sum(".experts." in name for name in sizes) + 1 == 151_756
    assert architecture.config.ngram_shard_sizes(1) == [2_500_012] * 128
    assert architecture.config.ngram_head_sizes(1)[::15] == [20_000_003, 20_000_171]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(indexer_kv_heads=2), "indexer_kv_heads"),
        (dict(indexer_budget=30), "must divide both 64 and indexer_budget"),
        (dict(ple_layer_ids=[5]), "ple_layer_ids must be from 1 to 4"),
        (dict(heads_per_ngram=10**9), "1,024 n-gram heads"),
        (dict(ngram_vocab_size_base=10**30), "ngram_vocab_size_base"),
        (dict(eos_token_id=None), "needs an eos_token_id"),
        (dict(ngram_vocab_size_base=900), r"shard_0.weight has shape"),
    ],
)
def test_what_it_cannot_run_is_refused(qwen4, tmp_path, change, words):
    folder = shutil.copytree(qwen4, tmp_path / "model")
    edit_json(folder / "config.json", lambda fields: fields["text_config"].update(change))
    with pytest.raises(LoadError, match=words):
        LLM(folder)
