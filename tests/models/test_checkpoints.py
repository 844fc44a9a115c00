"""Checkpoints that transformers writes or reads in a way of its own: tied heads, and Qwen3.5 without a vision tower."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headrace import LLM, LoadError
from standins import TOY
from tests.models.support import TOLERANCE, errors
from tests.support import FLOAT32, edit_json, fingerprint, random_tokens
from tests.weights.support import store

TEXT_SIZES = dict(vocab_size=512, hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2)
TEXT_SIZES |= dict(num_key_value_heads=2, head_dim=32, initializer_range=0.2, pad_token_id=0)


def tied_model(kind, request, folder):
    """Writes a config.json with tied embeddings, and returns the model's tensors without lm_head."""
    folder.mkdir()
    if kind in ("glm", "qwen"):
        source = request.getfixturevalue(kind)
        shutil.copyfile(source / "config.json", folder / "config.json")
        tensors = {name: t for shard in source.glob("*.safetensors") for name, t in load_file(shard).items()}
    else:
        if kind == "idefics3":
            vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
            config = transformers.Idefics3Config(text_config=TEXT_SIZES, vision_config=vision | dict(image_size=64))
            transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
        else:
            config = transformers.AutoConfig.for_model(kind, **TEXT_SIZES)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit_json(folder / "config.json", lambda fields: fields.update(tie_word_embeddings=True))
    shutil.copyfile(TOY / "tokenizer.json", folder / "tokenizer.json")
    tensors.pop("lm_head.weight", None)
    return tensors


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        *((kind, "both") for kind in ("llama", "qwen2", "qwen3", "idefics3", "qwen", "glm")),
        ("llama", "head"),
        ("glm", "embedding"),
    ],
)
def test_a_tied_config_uses_the_tensors_that_are_stored(request, tmp_path, monkeypatch, kind, stored):
    monkeypatch.setattr(
        "headrace.models.registry.Architecture.multimodal_processor", lambda *arguments: None
    )  # No processor files.
    folder = tmp_path / "model"
    tensors = tied_model(kind, request, folder)
    embedding = next(name for name in tensors if name.endswith("embed_tokens.weight"))
    if stored != "embedding":
        tensors["lm_head.weight"] = 0.2 * torch.randn_like(tensors[embedding])
    if stored == "head":
        del tensors[embedding]
    save_file(tensors, folder / "model.safetensors")
    assert errors(folder, random_tokens(20), 3, **FLOAT32).max() < TOLERANCE
    assert fingerprint(store(folder, tmp_path / "packed")) == fingerprint(folder)


def test_an_untied_config_needs_its_head(request, tmp_path):
    folder = tmp_path / "model"
    save_file(tied_model("llama", request, folder), folder / "model.safetensors")
    edit_json(folder / "config.json", lambda fields: fields.update(tie_word_embeddings=False))
    with pytest.raises(LoadError, match=r"1 missing tensor \(lm_head.weight\)"):
        LLM(folder)


@pytest.mark.parametrize("original_names", [True, False], ids=["multimodal-names", "own-names"])
@pytest.mark.parametrize(("name", "model_type"), [("qwen", "qwen3_5_text"), ("qwen_moe", "qwen3_5_moe_text")])
def test_qwen3_5_saved_as_a_text_model(request, tmp_path, name, model_type, original_names):
    source = request.getfixturevalue(name)
    folder = tmp_path / "model"
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.save_pretrained(folder, save_original_format=original_names)
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    assert json.loads((folder / "config.json").read_text())["model_type"] == model_type
    assert ("model.language_model.norm.weight" in load_file(folder / "model.safetensors")) == original_names
    assert errors(folder, random_tokens(70), 6, **FLOAT32).max() < TOLERANCE
    assert fingerprint(store(folder, tmp_path / "packed")) == fingerprint(source, speculate="off")
