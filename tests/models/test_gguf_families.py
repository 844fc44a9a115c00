"""Tests that each family reads from a GGUF file as it does from the checkpoint that the file was converted from."""

import functools
import json
import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.gguf_conversion import differences_between_files, differences_from_original
from headrace import LLM, LoadError, SamplingParams
from headrace.comm.mesh import Mesh
from headrace.core.options import Options
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.models.gguf import config_files, open_checkpoint
from headrace.models.registry import Architecture
from headrace.ops.gguf_matrix import GgufType
from headrace.service.loading import Loader
from headrace.weights.gguf.checkpoint import GgufCheckpoint
from headrace.weights.gguf.container import GgufFile
from headrace.weights.stores import CountingStore
from standins import TOY, TOY_GGUF, dialogues, gguf_tensors, small_models
from standins.generate import generate
from standins.gguf import GgufContents, convert
from standins.media import image_file
from tests.models.support import shown
from tests.offload.support import streamed
from tests.support import counter, fingerprint, random_tokens, scored

GREEDY = SamplingParams(temperature=0, max_tokens=200)
TOY_MMPROJ = TOY_GGUF.with_name("mmproj-toy-F16.gguf")
NGRAM_TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding.shard_0.weight"
WITH_TOWERS = ("glm", "qwen4", "qwen3.5", "qwen3.5-moe", "smolvlm")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(lambda name: small_models.write_small_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    """Returns a function that gives a small model's F32 file and its mmproj, opened."""

    @functools.cache
    def write(name):
        out = tmp_path_factory.mktemp("converted")
        model = GgufFile.open(GgufContents.of_model(original(name)).write(out / "model.gguf"))
        if name not in WITH_TOWERS:
            return model, None
        return model, GgufFile.open(GgufContents.of_mmproj(original(name)).write(out / "mmproj.gguf"))

    return write


def changed(file, metadata):
    """Returns an opened file with other metadata. A key that starts with a dot is the architecture's."""
    architecture = file.metadata["general.architecture"]
    merged = file.metadata | {architecture + key if key[0] == "." else key: value for key, value in metadata.items()}
    return replace(file, metadata={key: value for key, value in merged.items() if value is not None})


def without_tensors(file, *parts):
    return replace(file, tensors={name: each for name, each in file.tensors.items() if not name.startswith(parts)})


def opened(model, mmproj=None):
    architecture = Architecture.parse(config_files(model, mmproj)["config.json"], model.paths[0])
    return architecture, open_checkpoint(architecture, model, mmproj)


@pytest.mark.parametrize("name", small_models.NAMES)
def test_every_field_and_tensor_reads_as_in_the_original(original, converted, name):
    assert differences_from_original(original(name), *converted(name)) == []


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3.5-moe", "qwen3-next", "glm"])
def test_fused_projections_read_as_in_the_original(original, converted, tmp_path, name):
    contents = GgufContents.of_model(original(name))
    contents.fuse_projections()
    model = GgufFile.open(contents.write(tmp_path / "fused.gguf"))
    assert not any("attn_q.weight" in each or "ffn_up_exps" in each for each in model.tensors)
    assert differences_from_original(original(name), model, converted(name)[1]) == []


def older_qwen4(folder):
    """Returns the contents of a file whose projections are all separate, as in the first published files."""
    contents = GgufContents.of_model(folder)
    parts = {
        "_down_inject": ("_down", "_inject", -4),
        "attn_qkv_gate": ("attn_qkv", "attn_gate", -6 * 32),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", -6),
    }
    for merged, (first, second, boundary) in parts.items():
        for name in [name for name in contents.tensors if merged in name]:
            halves = contents.tensors.pop(name).tensor_split([boundary])
            contents.tensors |= dict(
                zip([name.replace(merged, first), name.replace(merged, second)], halves, strict=True)
            )
    return contents


def test_an_older_qwen4_file_has_separate_projections(original, converted, tmp_path):
    model = GgufFile.open(older_qwen4(original("qwen4")).write(tmp_path / "model.gguf"))
    assert differences_from_original(original("qwen4"), model, converted("qwen4")[1]) == []


def test_a_forks_qwen4_file_has_only_the_norm_of_the_mtp_layers_mixer(original, converted):
    model, mmproj = converted("qwen4")
    norm = {"blk.3.nextn.shared_head_norm.weight": model.tensors["blk.3.nextn.hc_head_norm.weight"]}
    forked = without_tensors(replace(model, tensors=model.tensors | norm), "blk.3.nextn.hc_head_")
    borrowed = [f"mtp.hyper_connection_mixer.input_mix_weight_{x}.weight" for x in ("down", "up")]
    assert differences_from_original(original("qwen4"), forked, mmproj) == borrowed


def test_an_older_qwen3_next_file_keeps_its_interleaved_projection(original, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "_split_qkvz", lambda *arguments: None)
    model = GgufFile.open(GgufContents.of_model(original("qwen3-next")).write(tmp_path / "model.gguf"))
    assert "blk.0.ssm_in.weight" in model.tensors
    assert differences_from_original(original("qwen3-next"), model, None) == []


def test_a_qwen4_file_of_mixed_types_passes_check_and_gives_the_same_tokens(original, tmp_path):
    """The types are mixed as in the published files."""
    types = {
        "_inject": GgufType.F32,
        "indexer": GgufType.BF16,
        "per_layer": GgufType.IQ4_NL,
        "down_exps": GgufType.Q5_1,
    }
    path = older_qwen4(original("qwen4")).write(
        tmp_path / "model.gguf", lambda name: next((types[part] for part in types if part in name), GgufType.Q8_0)
    )
    report = check(Target(str(path)), CheckOptions(("weights", "oracle"), length=256, folder=tmp_path))
    assert not report.alarms and not report.skipped

    params = scored(max_tokens=20, temperature=1, seed=0, prompt_logprobs=None)
    with LLM(path, prefix_cache=False, speculate="off") as llm:
        expected = llm.generate(random_tokens(150), params)
    with streamed(path, 0.3, speculate="mtp") as llm:
        llm._service.engine.speculator._min_draft_tokens = 3
        assert [llm.generate(random_tokens(150), params) for _ in ("cold", "warm")] == [expected] * 2


def test_reading_a_row_of_the_released_ngram_table_takes_little_memory(converted, tmp_path):
    model, _ = converted("qwen4")
    table = model.tensors[gguf_tensors.NGRAM_TABLE]
    table = replace(table, path=tmp_path / "sparse", offset=0, shape=(320_001_536, table.columns))
    with table.path.open("wb") as file:
        file.seek(table.size - table.row_bytes)
        file.write(np.ones(table.columns, np.float32).tobytes())
    _, checkpoint = opened(replace(model, tensors=model.tensors | {table.name: table}))
    tracemalloc.start()
    last_row = checkpoint.read(NGRAM_TABLE, range(table.rows - 1, table.rows))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert last_row.tolist() == [[1] * table.columns] and peak_bytes < 1 << 20


def test_a_qwen4_file_without_its_table_or_with_a_scale_for_it_is_refused(converted):
    model, _ = converted("qwen4")
    with pytest.raises(LoadError, match="converted without --no-ple"):
        opened(without_tensors(model, "per_layer_token_embd"))
    scale = {"per_layer_token_embd.scale": model.tensors["output_hc_norm.weight"]}
    with pytest.raises(LoadError, match=r"1 unsupported tensor \(per_layer_token_embd.scale\)"):
        opened(replace(model, tensors=model.tensors | scale))


def test_the_stand_in_writer_agrees_with_llama_cpp_on_the_toy(tmp_path):
    for contents, path in [(GgufContents.of_model(TOY), TOY_GGUF), (GgufContents.of_mmproj(TOY), TOY_MMPROJ)]:
        theirs = GgufFile.open(path)
        ours = contents.write(tmp_path / path.name, lambda name, theirs=theirs: theirs.tensors[name].type)
        assert differences_between_files(GgufFile.open(ours), theirs) == []


@pytest.mark.parametrize("name", ["glm", "qwen4", "qwen3.5", "qwen3.5-moe", "qwen3-next", "llama3", "granite"])
def test_every_slice_that_a_layer_asks_for_is_found_in_the_file(converted, monkeypatch, name):
    located = {}
    locate = GgufCheckpoint.locate

    def record(checkpoint, weight_slice):
        located[weight_slice] = locate(checkpoint, weight_slice)
        return located[weight_slice]

    monkeypatch.setattr(GgufCheckpoint, "locate", record)
    loader = Loader(converted(name)[0].paths[0], Options(backend="torch"))
    for mesh in (Mesh(), Mesh(Options(tensor_parallel_size=2), 1)):
        loader.build(CountingStore(loader.weight_store()), mesh)

    assert len(located) > 20
    for weight_slice, stored in located.items():
        columns = loader.architecture.schema.tensors[weight_slice.name].columns
        expected = torch.cat(list(weight_slice.read(loader.checkpoint, columns)))
        assert torch.equal(stored.tensor.read(stored.rows)[:, stored.columns.tolist()], expected), weight_slice


def test_reordered_value_heads_keep_their_stored_blocks(tmp_path):
    """A Q4_K block of out_proj spans two value heads, which are not neighbours in the original."""
    size = dict(
        qwen=small_models.GENERATED["qwen3.5"]["qwen"] | dict(linear_key_head_dim=128, linear_value_head_dim=128)
    )
    folder = generate(size, tmp_path / "original", tokenizer_file=TOY / "tokenizer.json")
    path = convert(folder, tmp_path / "model.gguf", lambda name: GgufType.Q4_K if "ssm_out" in name else GgufType.F32)
    assert GgufFile.open(path).tensors["blk.0.ssm_out.weight"].type is GgufType.Q4_K
    stored, dequantized = (fingerprint(path, dtype="float32", quantization=each) for each in ("w8a8", "none"))
    pairs = zip(stored.prompt_logprobs, dequantized.prompt_logprobs, strict=True)
    assert np.mean([abs(first.logprob - second.logprob) for first, second in pairs]) < 0.05


def test_any_rows_of_the_split_latent_projection_can_be_read(converted):
    _, checkpoint = opened(converted("glm")[0])
    name = "model.language_model.layers.1.self_attn.kv_b_proj.weight"
    assert torch.equal(checkpoint.read(name, range(140, 300)), checkpoint.read(name, range(512))[140:300])


def test_the_converted_toy_reasons_calls_tools_sees_colors_and_accepts_drafts():
    random.seed(0)
    with LLM(TOY_GGUF, speculate="mtp") as llm:
        for task in [dialogues.repeat, dialogues.count, dialogues.recall, dialogues.greet] * 3:
            *chat, expected = task()
            reply = llm.chat(chat, GREEDY)
            assert (reply.reasoning, reply.text) == (expected["reasoning_content"], expected["content"])
        registry = llm._service.metrics.registry
        first = counter(registry, "vllm:spec_decode_num_accepted_tokens_per_pos_total", position="0")
        assert first > 0.95 * counter(registry, "vllm:spec_decode_num_drafts_total") > 20

        tools = [dict(type="function", function=dict(name=name)) for name in dialogues.TOOLS[:3]]
        reply = llm.chat([dict(role="user", content="Add 12 and 345.")], GREEDY, tools=tools)
        assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("add", dict(a=12, b=345))]
        for color in ("red", "yellow", "blue"):
            assert llm.chat(shown(image_file(color), "What colour is this?"), GREEDY).text == f"It is {color}."


@pytest.mark.parametrize(("name", "block"), [("glm", "blk.4."), ("qwen3.5", "blk.3.")])
def test_a_file_may_count_an_mtp_layer_and_leave_it_out(converted, name, block):
    def modules(model):
        return {spec.optional_module for spec in opened(model)[0].schema.tensors.values()}

    model, _ = converted(name)
    assert modules(model) == {None, "MTP layer"}
    assert modules(without_tensors(model, block)) == {None}
    with pytest.raises(LoadError, match=rf"1 missing tensor \({block}attn_norm.weight\)"):
        opened(without_tensors(model, f"{block}attn_norm"))
    with pytest.raises(LoadError, match="holds only an MTP layer"):
        opened(without_tensors(model, "blk.0.", "blk.1.", "blk.2."))


def test_unsloths_spellings_of_glm_give_the_same_files():
    model = GgufFile.open(TOY_GGUF)
    mmproj = GgufFile.open(TOY_MMPROJ)
    absent = ("glm5-next.attention.indexer.types", "glm5-next.attention.indexer.kpool_select_tail")
    keys = {key.replace("glm5-next", "glm5next"): value for key, value in model.metadata.items() if key not in absent}
    their_model = replace(model, metadata=keys | {"general.architecture": "glm5next"})
    their_keys = {".projector_type": "glm5next", ".vision.swiglu_clamp": None, ".vision.swiglu_limit": 10.0}
    assert config_files(their_model, changed(mmproj, their_keys)) == config_files(model, mmproj)


def test_an_old_smolvlm_file_has_its_mlp_names_swapped(original, converted):
    model, mmproj = converted("smolvlm")
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors = {".".join(swap.get(part, part) for part in name.split(".")): x for name, x in mmproj.tensors.items()}
    assert differences_from_original(original("smolvlm"), model, replace(mmproj, tensors=tensors)) == []


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("qwen2", {".rope.scaling.type": None, ".rope.scaling.factor": None, ".rope.scale_linear": 2.0}),
        ("smolvlm", {".attention.key_length": None, ".attention.value_length": None, ".rope.freq_base": None}),
        ("qwen3.5", {".attention.recurrent_layers": None}),
    ],
)
def test_older_metadata_means_the_same(converted, name, metadata):
    model, _ = converted(name)
    assert config_files(changed(model, metadata), None) == config_files(model, None)


def test_the_processors_settings_come_from_the_mmproj(original, converted):
    for name in ("glm", "smolvlm"):
        loader = Loader(converted(name)[0].paths[0], Options(backend="torch"))
        expected = Architecture.read(original(name)).multimodal_processor(original(name))._image_config
        actual = loader.architecture.multimodal_processor(loader.folder.path)._image_config
        assert actual.image_mean == pytest.approx(expected.image_mean)
        assert actual.image_std == pytest.approx(expected.image_std)
        normalization = {"image_mean", "image_std"}
        assert actual.model_dump(exclude=normalization) == expected.model_dump(exclude=normalization)


def test_a_float32_tensor_counts_as_bfloat16_only_if_no_bit_would_be_lost(original, tmp_path):
    contents = GgufContents.of_model(original("granite"))
    contents.tensors["blk.1.ffn_gate_inp.weight"][-1, -1] = 1 + 2**-8
    _, checkpoint = opened(GgufFile.open(contents.write(tmp_path / "model.gguf", GgufType.Q8_0)))
    assert checkpoint.is_bfloat16("model.layers.0.block_sparse_moe.router.weight")
    assert not checkpoint.is_bfloat16("model.layers.1.block_sparse_moe.router.weight")
    assert not checkpoint.is_bfloat16("model.layers.0.self_attn.v_proj.weight")


@pytest.mark.parametrize(
    ("name", "metadata", "cause"),
    [
        ("llama3", {"general.architecture": "gemma3"}, "its architecture is 'gemma3', and Headrace runs glm5-next,"),
        ("llama3", {"general.architecture": None}, "has no general.architecture"),
        ("llama3", {"general.type": "adapter"}, "does not run adapters"),
        ("llama3", {".block_count": 2**31}, "block_count is 2147483648, but must be a whole number from 1 to 1,024"),
        ("llama3", {".block_count": 1000}, "has no layer blk.999"),
        ("llama3", {".block_count": 1}, r"9 unsupported tensors \(blk.1."),
        ("llama3", {".embedding_length": None}, "has no llama.embedding_length"),
        ("llama3", {".embedding_length": "64"}, "embedding_length is '64', but must be a whole number"),
        ("llama3", {".attention.head_count": 0}, "head_count is 0"),
        ("llama3", {".attention.head_count": 1 << 24}, r"attn_q.weight has shape \[128, 64\], not \[536870912, 64\]"),
        ("llama3", {".attention.head_count_kv": 3}, "num_attention_heads must be a multiple"),
        ("llama3", {".attention.head_count_kv": [2, 1]}, "must be the same for every layer"),
        ("llama3", {".attention.layer_norm_rms_epsilon": np.nan}, "must be a finite number"),
        ("llama3", {".expert_count": 8}, "such as Mixtral"),
        ("llama3", {".rope.scaling.type": "longrope"}, "'longrope', and Headrace does not run that kind of RoPE"),
        ("llama3", {".rope.dimension_count": 16}, "RoPE on part of a head"),
        ("llama3", {".attention.causal": False}, "bidirectional attention"),
        ("qwen3", {".pooling_type": 3}, "embedding or reranking"),
        ("qwen3", {"prism.hadamard.version": 1}, "Hadamard transform"),
        ("granite", {".expert_count": 4096}, "ffn_gate_inp.weight chooses among 6"),
        ("granite", {".expert_shared_feed_forward_length": 64}, "Granite with a shared expert"),
        ("glm", {".attention.head_count_kv": [0, 1]}, "must be a list of 4 entries"),
        ("glm", {".expert_gating_func": 1}, "such a router"),
        ("glm", {".swiglu_clamp_shexp": 7.0}, "different SwiGLU limits"),
        ("qwen3.5", {".nextn_predict_layers": 4}, "must be a whole number from 0 to 3"),
        ("qwen4", {".attention.compress_ratios": [0] * 4}, "compress ratio of 0, which turns its indexer off"),
        ("qwen4", {".ple.layers": [0, 1]}, "ple.layers is"),
        ("qwen4", {".ple.head_offsets": [0]}, "must be a list of 4 entries"),
        ("qwen4", {".ple.layer_multipliers": [1, 3, 1 << 63]}, "whole numbers below"),
        ("qwen4", {".ple.head_vocab_sizes": [9000] * 4}, "per_layer_token_embd.weight has shape"),
        ("qwen3-moe", {".expert_count": 4096}, "ffn_gate_inp.weight chooses among 6"),
    ],
)
def test_metadata_that_cannot_be_run_is_refused(converted, name, metadata, cause):
    model, _ = converted(name)
    with pytest.raises(LoadError, match=cause) as refusal:
        config_files(changed(model, metadata), None)
    assert str(model.paths[0]) in str(refusal.value)


@pytest.mark.parametrize("name", ["blk.0.attn_q.bias", "blk.1.ffn_down.scale"])
def test_a_tensor_that_would_be_ignored_is_refused(converted, name):
    model, _ = converted("llama3")
    with pytest.raises(LoadError, match=rf"1 unsupported tensor \({name}\)"):
        config_files(replace(model, tensors=model.tensors | {name: model.tensors["output_norm.weight"]}), None)


def test_another_models_mmproj_is_refused(converted):
    model, mmproj = converted("qwen3.5")
    with pytest.raises(LoadError, match="its projector is 'glm5v'"):
        config_files(model, converted("glm")[1])
    with pytest.raises(LoadError, match=r"its embeddings have 2048 values, and those of model\.gguf have 128"):
        config_files(model, changed(mmproj, {".vision.projection_dim": 2048}))


def test_a_decay_of_the_wrong_sign_is_refused(original, tmp_path):
    contents = GgufContents.of_model(original("glm"))
    contents.tensors["blk.0.ssm_a"].neg_()
    with pytest.raises(LoadError, match=r"blk\.0\.ssm_a gives values that are not finite"):
        LLM(contents.write(tmp_path / "model.gguf"))
