"""A model that cannot be served stops the start, with the cause."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from headrace import LLM, LoadError
from headrace.weights.shards import list_tensors
from standins import TOY
from standins.release import FP8, configuration
from tests.support import edit_json

LAYER = "model.language_model.layers.1"
NAME = f"{LAYER}.self_attn.o_proj.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(NAME), rf"1 missing tensor \({NAME}\)"),
        (lambda t: t.pop("model.visual.post_layernorm.weight"), "1 missing tensor .model.visual.post_layernorm"),
        (lambda t: t.update(stray=torch.ones(2)), r"1 surplus tensor \(stray\)"),
        (lambda t: t.update({NAME + "_scale": torch.ones(128, 1)}), "1 surplus tensor"),
        (lambda t: t.update({NAME: torch.ones(128, 64)}), rf"{NAME} has shape \[128, 64\], not \[128, 128\]"),
        (lambda t: t.update({NAME: t[NAME].to(torch.float8_e4m3fn)}), "is F8_E4M3 but has no scale"),
        (lambda t: t.update({NAME: t[NAME].to(torch.int8), NAME + "_scale": torch.ones(128, 4)}), "row or block"),
        (lambda t: t.update({NAME: t[NAME].int()}), "has the type I32"),
        (lambda t: t[NAME][3].fill_(torch.nan), f"{NAME} holds values that are not finite"),
        (lambda t: t.update({f"{LAYER}.attn_hc.base": torch.ones(24)}), "under two spellings"),
        (
            lambda t: t.update({"x" + name: t.pop(name) for name in list(t)}),
            r"\d+ missing tensors.*\d+ surplus tensors",
        ),
    ],
)
def test_wrong_tensors(toy_copy, change, cause):
    tensors = {name: tensor.clone() for name, tensor in load_file(TOY / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, toy_copy / "model.safetensors")
    with pytest.raises(LoadError, match=cause):
        LLM(toy_copy)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c.update(model_type="mamba"), "model_type 'mamba'; Headrace runs glm5_next, qwen4_exp"),
        (lambda c: c["text_config"].pop("index_kpool"), "index_kpool: Field required"),
        (lambda c: c["text_config"].update(qk_rope_head_dim=64), "qk_rope_head_dim"),
        (lambda c: c["text_config"].update(num_hidden_layers=5), "an entry for each of the 5 layers"),
        (lambda c: c["text_config"].update(q_lora_rank=120), "multiple of 16"),
        (lambda c: c["text_config"].update(vocab_size=500), "has 511 tokens, and the model only 500"),
        (lambda c: c.update(quantization_config="fp8"), "must be an object"),
        (lambda c: c.update(quantization_config={"quant_method": "awq"}), "'awq' is not supported"),
        (
            lambda c: c.update(quantization_config={"quant_method": "compressed-tensors", "format": "pack-quantized"}),
            "pack-q",
        ),
    ],
)
def test_wrong_configurations(toy_copy, change, cause):
    edit_json(toy_copy / "config.json", change)
    with pytest.raises(LoadError, match=cause):
        LLM(toy_copy)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", (TOY / "model.safetensors").read_bytes()[:-1], "is cut short"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", b"", "not a valid safetensors file"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../elsewhere"}}', "files in the same folder"),
        ("config.json", None, "cannot read .*config.json"),
        ("config.json", b'{"a": 1,\n}', "config.json is not valid JSON.*line 2"),
        ("tokenizer_config.json", b'{"eos_token": 488}', "eos_token .* must be the token's text"),
        ("tokenizer.json", b"{}", "not a valid tokenizer"),
        ("generation_config.json", b'{"top_p": 7}', "generation_config.json: top_p must be between 0 and 1"),
        ("chat_template.jinja", b"\n{% if %}", "chat template .* line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files(toy_copy, file, content, cause):
    if content is None:
        (toy_copy / file).unlink()
    else:
        (toy_copy / file).write_bytes(content)
    with pytest.raises(LoadError, match=cause):
        LLM(toy_copy)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(memory="1MB"), "does not fit: it needs at least .* of weights.*--memory gives 1.0 MB"),
        (dict(memory="100MB", max_model_len=1_000_000), "for a request of 1,000,000 tokens"),
        (dict(memory="900TB"), "only .* is free"),
        (dict(memory="lots"), "not a size"),
        (dict(max_model_len=2_000_000), "more than the model's 1,048,576"),
        (dict(cache_dir=TOY / "config.json"), "cannot use .* as --cache-dir"),
        (dict(cache_dir="unused", prefix_cache=False), "needs the prefix cache"),
        (dict(device="nowhere"), "cannot use the device"),
        (dict(quantisation="none"), "quantisation"),
    ],
)
def test_wrong_options(options, cause):
    with pytest.raises(LoadError, match=cause):
        LLM(TOY, **options)


def test_a_folder_that_is_not_there(tmp_path):
    with pytest.raises(LoadError, match="there is no folder"):
        LLM(str(tmp_path / "absent"))


def test_the_release_is_refused_for_its_size_before_its_weights_are_looked_for(toy_copy, monkeypatch):
    monkeypatch.setattr("headrace.service.memory_budget.available_memory", lambda: 8 * 10**9)
    (toy_copy / "config.json").write_text(json.dumps(configuration() | {"quantization_config": FP8}))
    with pytest.raises(LoadError, match=r"does not fit.*GB of weights"):
        LLM(toy_copy)


def test_memory_that_holds_less_than_the_models_context_shortens_it():
    with LLM(TOY, memory="100MB", threads=2) as llm:
        assert 1000 < llm.max_model_len < 100e6 / 576  # The toy's KV cache takes 576 bytes a token.


JSON = st.recursive(
    st.none() | st.integers(-2, 9) | st.floats() | st.sampled_from(["F32", "I8", "x"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), inner)
    ),
)


@given(
    header=JSON | st.fixed_dictionaries({"t": st.fixed_dictionaries(dict(dtype=JSON, shape=JSON, data_offsets=JSON))})
)
def test_any_header_is_read_within_the_file_or_refused(tmp_path_factory, header):
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    try:
        tensors = list_tensors([path])
    except LoadError:
        return
    assert all(0 < tensor.offset <= tensor.offset + tensor.size <= path.stat().st_size for tensor in tensors.values())
