"""However a checkpoint is spelt or quantised, it loads as the plain one with the same values would."""

import codecs
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from headrace import LLM, LoadError
from headrace.models.registry import Architecture
from headrace.weights.quantization_config import read_fp8_block
from headrace.weights.safetensors_checkpoint import _to_float32
from standins import TOY
from standins.release import FP8, configuration
from tests.support import FLOAT32, edit_json, fingerprint, scored

BLOCK = (32, 48)  # 48 divides none of the toy's widths, so the last block of each row is short.


def variant(folder, tensors, quantization=None):
    shutil.copytree(TOY, folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=quantization))
    return folder


@pytest.fixture(scope="module")
def spellings():
    in_memory = AutoModelForImageTextToText.from_pretrained(TOY, dtype=torch.float32).state_dict()
    for part in ("attn_hc.fn", "forget_gate.A_log", "self_attn.conv1d", "experts.gate_up_proj"):
        assert any(part in name for name in in_memory)
    return {"released": load_file(TOY / "model.safetensors"), "in memory": in_memory}


def block_fp8(weight):
    scales = torch.rand(
        *weight.shape[:-2], *(-(-size // step) for size, step in zip(weight.shape[-2:], BLOCK, strict=True))
    )
    scales = (1 + scales) * weight.abs().max() / 448
    spread = scales.repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)
    spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
    stored = (weight / spread).to(torch.float8_e4m3fn)
    return stored, "_scale_inv", scales, stored.float() * spread


def compressed_block_fp8(weight):
    """compressed-tensors names the scales `weight_scale`, and may keep them in BF16."""
    stored, _, scales, _ = block_fp8(weight)
    scales = scales.bfloat16()
    spread = scales.float().repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)
    return stored, "_scale", scales, stored.float() * spread[..., : weight.shape[-2], : weight.shape[-1]]


def compressed_tensors(*blocks, format="float-quantized"):
    """The settings of llm-compressor's FP8_BLOCK scheme, with a group for each block size."""
    activations = dict(num_bits=8, type="float", strategy="group", group_size=128, dynamic=True, block_structure=None)
    groups = {}
    for index, block in enumerate(blocks):
        weights = dict(num_bits=8, type="float", strategy="block", symmetric=True, block_structure=block)
        group = dict(targets=["Linear"], format="float-quantized", weights=weights, input_activations=activations)
        groups[f"group_{index}"] = group
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups, transform_config={})


def channel_int8(weight):
    scales = (weight.abs().amax(-1, keepdim=True) / 127.5).bfloat16()
    stored = (weight / scales).round().clamp(-128, 127).to(torch.int8)
    return stored, "_scale", scales, stored.float() * scales


def test_the_released_configuration_accounts_for_every_tensor_and_byte(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(configuration() | {"quantization_config": FP8}))
    release = Architecture.read(tmp_path)
    assert release.schema.stored_size(release.fp8_block) == (76_108, 328_326_771_576)


def test_transformers_spelling(tmp_path, spellings):
    assert fingerprint(variant(tmp_path / "model", spellings["in memory"])) == fingerprint(TOY)


@pytest.mark.parametrize("spelling", ["released", "in memory"])
@pytest.mark.parametrize(
    ("quantize", "settings"),
    [
        (block_fp8, FP8 | {"weight_block_size": BLOCK}),
        (channel_int8, {"quant_method": "compressed-tensors", "format": "int-quantized"}),
        (compressed_block_fp8, compressed_tensors(BLOCK)),
    ],
    ids=["block-fp8", "channel-int8", "compressed-block-fp8"],
)
def test_eight_bit_checkpoints(tmp_path, spellings, spelling, quantize, settings, monkeypatch):
    monkeypatch.setattr("headrace.weights.checkpoint.READ_VALUES", 48 * 128)  # Reads then end inside FP8 blocks.
    stored = dict(spellings[spelling])
    plain = dict(spellings[spelling])
    for name, weight in spellings[spelling].items():
        if "language_model" in name and name.endswith(("_proj", "_proj.weight")):
            stored[name], ending, scales, plain[name] = quantize(weight.float())
            stored[name + ending] = scales
    stored["model.language_model.layers.0.mlp.up_proj.input_scale"] = torch.ones(1)
    quantized = variant(tmp_path / "stored", stored, settings)
    dequantized = variant(tmp_path / "plain", plain)
    for options in ({}, FLOAT32):
        assert fingerprint(quantized, **options) == fingerprint(dequantized, **options) != fingerprint(TOY, **options)


def test_the_block_size_of_compressed_tensors():
    def block(settings):
        return read_fp8_block({"quantization_config": settings})

    assert block(compressed_tensors("128x64", [128, 64], None, format="mixed-precision")) == (128, 64)
    assert block(compressed_tensors() | dict(config_groups={"FP8_BLOCK": ["Linear"]})) == (128, 128)
    for settings, cause in (
        (compressed_tensors([128, 128], [64, 64]), "different values of block_structure"),
        (compressed_tensors([128, 0]), "block_structure must be two positive numbers"),
        (compressed_tensors() | dict(config_groups=7), "config_groups"),
    ):
        with pytest.raises(LoadError, match=cause):
            block(settings)


def test_every_fp8_value_decodes_as_torch_decodes_it():
    values = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    finite = values.view(torch.uint8)[values.float().isfinite()].view(torch.float8_e4m3fn)
    assert torch.equal(_to_float32(finite), finite.float())
    assert _to_float32(values).isnan().sum() == 2


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom-crlf", "utf-16"],
)
def test_small_files_as_editors_save_them(toy_copy, toy_llm, save):
    for path in [*toy_copy.glob("*.json"), toy_copy / "chat_template.jinja"]:
        path.write_bytes(save(path.read_text()))
    messages = [{"role": "user", "content": "Hello"}]
    params = scored()
    with LLM(toy_copy) as llm:
        assert llm.chat(messages, params) == toy_llm.chat(messages, params)
