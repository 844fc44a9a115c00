"""Experts that are streamed straight from a GGUF file give the bits of resident ones, and need no other file."""

import logging
import os
import shutil

import pytest

from headrace import LLM
from headrace.core.errors import EngineError, LoadError
from headrace.core.options import Options
from headrace.offload.reader import FILE_CHANGED
from headrace.ops.gguf_matrix import GgufType
from headrace.service import starting
from headrace.service.loading import Loader
from headrace.weights.folder import assets_folder
from headrace.weights.gguf.container import GgufFile
from standins import TOY
from standins.generate import SIZES
from standins.gguf import GgufContents
from standins.gguf_large import generate_gguf
from tests.offload.support import cache_of, least_memory, streamed, used_bytes
from tests.support import counter, random_tokens, ranks, scored

PROMPTS = [random_tokens(length, seed=length) for length in (70, 1, 7)]
PARAMS = [scored(max_tokens=6, temperature=0.9, seed=seed) for seed in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its 64 routed experts have three sizes, in I-quants and K-quants. They take 11 MB, which is most of the file."""
    text = dict(hidden_size=256, moe_intermediate_size=512, n_routed_experts=16, vocab_size=1024, index_n_heads=4)
    size = SIZES["tiny"] | dict(layers=4, dense=0, text=SIZES["tiny"]["text"] | text | dict(num_nextn_predict_layers=0))
    path = tmp_path_factory.mktemp("mixed") / "mixed.gguf"
    return generate_gguf(size, path, tokenizer_file=TOY / "tokenizer.json")


@pytest.fixture(scope="module")
def resident(mixed):
    """The outputs, and the least memory in which the whole model fits."""
    with LLM(mixed, max_model_len=256) as llm:
        return llm.generate_batch(PROMPTS, PARAMS), least_memory(llm)


@pytest.fixture(scope="module")
def splits(small, tmp_path_factory):
    """Some experts lie in two of its files. It has an MTP layer, and shared experts of another type."""

    def types(name):
        by_projection = {"ffn_gate_exps": GgufType.Q4_0, "ffn_up_exps": GgufType.MXFP4, "ffn_down_exps": GgufType.Q5_1}
        return GgufType.BF16 if name.startswith("blk.2.") else by_projection.get(name.split(".")[-2], GgufType.Q8_0)

    path = tmp_path_factory.mktemp("splits") / "small.gguf"
    return GgufContents.of_model(small).write(path, types, max_split_tensors=7)


def test_memory_decides_what_is_cached_and_changes_no_bit(mixed, resident, caplog):
    expected, memory = resident
    copies = set(assets_folder("packed").glob("*"))
    slot_counts = []
    for missing_bytes in (1, 6_000_000):
        caplog.clear()
        with caplog.at_level(logging.INFO), LLM(mixed, max_model_len=256, memory=memory - missing_bytes) as llm:
            assert llm.generate_batch(PROMPTS, PARAMS) == expected
            assert 0.98 < used_bytes(llm) / (memory - missing_bytes) <= 1
            cache = cache_of(llm)
            placement = llm._service.loaded.placement
            other_bytes = placement.weights.total_bytes - placement.weights.routed_expert_bytes
            assert len(cache._memory) == placement.weight_bytes - other_bytes
            assert min(cache.slots.num_fitting) < cache.slots.num_slots
            assert counter(llm._service.metrics.registry, "headrace:expert_read_bytes_total") > 0
            slot_counts.append(cache.slots.num_slots)
        assert f"are read from {mixed}, and {slot_counts[-1]} of them" in caplog.text
    assert 64 > slot_counts[0] > slot_counts[1] >= 16
    assert set(assets_folder("packed").glob("*")) == copies
    assert list(mixed.parent.iterdir()) == [mixed]


def test_the_sizes_are_those_of_the_file(mixed):
    tensors = GgufFile.open(mixed).tensors
    (sizes,), _ = Loader(mixed, Options()).rank_sizes()
    assert sizes.routed_expert_bytes == sum(tensor.size for name, tensor in tensors.items() if "_exps." in name)
    assert 1 < sizes.record_bytes / sizes.routed_expert_bytes < 1.15


def test_on_two_ranks_that_use_half_of_each_row(mixed):
    with LLM(mixed, threads=1, **ranks(2)) as llm:
        expected = llm.generate_batch(PROMPTS, PARAMS)
    with streamed(mixed, 0.25, threads=1, **ranks(2)) as llm:
        assert llm.generate_batch(PROMPTS, PARAMS) == expected


@pytest.mark.parametrize("options", [dict(speculate="mtp"), dict(backend="torch", speculate="off")], ids=str)
def test_from_a_set_of_splits(splits, options):
    with LLM(splits, **options) as llm:
        expected = llm.generate(PROMPTS[2], PARAMS[2])
    with streamed(splits, 0.1, **options) as llm:
        assert llm.generate(PROMPTS[2], PARAMS[2]) == expected
        records = [layer.records[0] for layer in cache_of(llm).layers]
    assert any(len({extent.path for extent in record.extents}) > 1 for record in records)


def test_a_file_that_changes_fails_requests_but_one_that_is_replaced_goes_on_serving(mixed, resident, tmp_path, caplog):
    path = shutil.copy2(mixed, tmp_path / "model.gguf")
    with streamed(path, 0.1, max_model_len=256, prefix_cache=False) as llm, path.open("r+b", buffering=0) as file:
        (tmp_path / "other").write_bytes(b"GGUF")
        (tmp_path / "other").replace(path)
        assert llm.generate_batch(PROMPTS, PARAMS) == resident[0]

        os.pwrite(file.fileno(), bytes(100), cache_of(llm).layers[0].records[0].extents[0].offset)
        with pytest.raises(EngineError, match=rf"cannot read expert \d+ of \S+ from disk: {FILE_CHANGED}"):
            llm.generate(PROMPTS[0], PARAMS[0])
        assert f"from {path}: {FILE_CHANGED}" in caplog.text

        file.truncate(1000)
        with pytest.raises(EngineError, match="the file is cut short"):
            llm.generate(PROMPTS[0], PARAMS[0])
        assert llm._service.status == "ready"


def test_a_file_that_changes_during_the_start_is_refused(mixed, tmp_path, monkeypatch):
    path = shutil.copy2(mixed, tmp_path / "model.gguf")
    place = starting.place
    monkeypatch.setattr(starting, "place", lambda *arguments: (os.utime(path), place(*arguments))[1])
    with pytest.raises(LoadError, match="changed while they were being loaded"):
        streamed(path, 0.1)


def test_converted_experts_that_do_not_fit_are_refused_with_the_reason(mixed, resident):
    with pytest.raises(LoadError, match=r"does not fit.*cannot be read from the GGUF file.*--quantization none"):
        LLM(mixed, quantization="none", max_model_len=256, memory=resident[1])


def test_experts_whose_blocks_the_ranks_cut_are_refused_with_the_reason(mixed):
    with pytest.raises(LoadError, match=r"ffn_down_exps.weight, which cuts through its Q6_K blocks.*--tensor-parallel"):
        LLM(mixed, memory="5MB", threads=1, **ranks(4))


def test_mixed_cache_formats_are_measured_with_experts_in_the_file(splits, monkeypatch):
    monkeypatch.setattr("headrace.service.kv_calibration.CALIBRATION_TOKENS", 64)
    monkeypatch.setattr("headrace.service.kv_calibration.load_or_calibrate", lambda _, measure: measure())
    errors = []
    for max_weight_bytes in (1, 1 << 40):
        loader = Loader(splits, Options(kv_cache_dtype="mixed"))
        loader.calibrate_cache_formats(max_weight_bytes)
        errors.append(loader.cache_formats.by_name)
    assert errors[0] == errors[1] != {}
