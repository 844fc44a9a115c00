import functools
import hashlib
import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import LLM
from headrace.core.options import Options
from headrace.core.state import Format
from headrace.ops.batch import single_span_batch
from headrace.ops.native.ops import NativeOps
from headrace.service.loading import STATE_VERSION, Loader
from headrace.weights.stores import CountingStore
from standins import TOY
from standins.generate import SIZES
from standins.release import configuration
from tests.support import fingerprint, random_tokens, scored


def test_mixed_measures_once_and_then_keeps_to_its_stored_choice(toy_copy, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    first = fingerprint(toy_copy, kv_cache_dtype="mixed")
    (path,) = (record.args[0] for record in caplog.records if "Measuring" in record.msg)
    stored = json.loads(path.read_text())
    assert stored["version"] == 1 and len(stored["formats"]) == 4
    monkeypatch.setattr("headrace.service.kv_calibration.MAX_RELATIVE_ERROR", 0)
    assert fingerprint(toy_copy, kv_cache_dtype="mixed") == first != fingerprint(toy_copy)
    path.write_text("{")  # So it measures again, and now no 8-bit format is accurate enough.
    assert fingerprint(toy_copy, kv_cache_dtype="mixed") == fingerprint(toy_copy)
    assert "Cannot use" in caplog.text


def test_mixed_keeps_bf16_only_for_the_states_that_need_it(toy_copy):
    tensors = {name: tensor.clone() for name, tensor in load_file(TOY / "model.safetensors").items()}
    # Larger queries make attention sharper, and so more sensitive to its keys.
    tensors["model.language_model.layers.3.self_attn.q_b_proj.weight"] *= 200
    save_file(tensors, toy_copy / "model.safetensors")
    loader = Loader(toy_copy, Options(kv_cache_dtype="mixed"))
    loader.calibrate_cache_formats()
    wide = [name for name, format in loader.cache_formats.by_name.items() if format is Format.BFLOAT16]
    assert wide == ["model.language_model.layers.3.self_attn.latents"]


@pytest.mark.parametrize("cache", ["int8", "fp8"])
def test_eight_bits_halve_minis_pages(tmp_path, cache):
    (tmp_path / "config.json").write_text(json.dumps(configuration(**SIZES["mini"])))
    small, full = (
        Loader(tmp_path, Options(kv_cache_dtype=kind)).build(CountingStore(None))[1] for kind in (cache, "bfloat16")
    )
    assert small.page_bytes < 0.51 * full.page_bytes


@functools.cache
def prompt_logprobs(folder, cache):
    with LLM(folder, quantization="none", dtype="float32", kv_cache_dtype=cache) as llm:
        return torch.tensor([entry.logprob for entry in llm.generate(random_tokens(200), scored()).prompt_logprobs])


@pytest.mark.parametrize(("cache", "max_error"), [("bfloat16", 0.02), ("int8", 0.04), ("fp8", 0.15)])
def test_each_format_stays_near_float32_on_a_real_model(smollm, cache, max_error):
    assert 0 < (prompt_logprobs(smollm, cache) - prompt_logprobs(smollm, "float32")).abs().mean() < max_error


def test_a_disk_cache_serves_only_the_same_weights_and_formats(toy_copy, tmp_path):
    def cached_tokens(folder, **options):
        with LLM(folder, cache_dir=tmp_path / "cache", **options) as llm:
            return llm.generate(random_tokens(100), scored(prompt_logprobs=None)).cached_tokens

    assert [cached_tokens(TOY), cached_tokens(toy_copy)] == [0, 92]
    for options in ({"kv_cache_dtype": "int8"}, {"quantization": "none"}, {"backend": "torch"}):
        assert cached_tokens(TOY, **options) == 0
    tensors = {name: tensor.clone() for name, tensor in load_file(TOY / "model.safetensors").items()}
    tensors["model.language_model.layers.1.mlp.experts.5.up_proj.weight"][9, 9] += 1
    save_file(tensors, toy_copy / "model.safetensors")
    assert cached_tokens(toy_copy) == 0


@pytest.mark.parametrize(
    ("cache", "digest"), [("bfloat16", "00381ec06ab3"), ("int8", "337711a9993b"), ("fp8", "77ca29c528e9")]
)
def test_version_1_of_the_state_has_not_changed(cache, digest):
    """Users' disk caches hold these bits. If they must change, raise STATE_VERSION, or old files give wrong answers."""
    loader = Loader(TOY, Options(kv_cache_dtype=cache))
    loader.ops = NativeOps(2, "portable")  # Every machine has this instruction set.
    model, layout = loader.build()
    batch = single_span_batch(layout, tuple(random_tokens(64)), loader.ops.device)
    model(batch)
    span = batch.spans[0]
    stored = hashlib.sha256()
    for runs, blocks in ((layout.byte_ranges["page"], span.pages), (layout.byte_ranges["state"], span.slot)):
        for index, offset, size in runs:
            stored.update(batch.pool.memory[blocks[index], offset : offset + size].numpy())
    assert (STATE_VERSION, stored.hexdigest()[:12]) == (1, digest)
