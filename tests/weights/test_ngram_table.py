"""The n-gram table stays on disk: in a checkpoint, in FP8 or not, and in a packed copy."""

import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from headrace import LLM, EngineError, LoadError
from headrace.core.options import Options
from headrace.layers.ngram_table import NGramHash
from headrace.service.loading import Loader
from headrace.weights.disk_rows import DiskRows
from headrace.weights.shards import INDEX_FILE
from headrace.weights.stored_rows import RowFormat, StoredRows
from tests.support import fingerprint, random_tokens, scored
from tests.weights.support import read_manifest, store
from tests.weights.test_hub_packing import contents, reshard

EMBEDDING = "model.language_model.layers.2.ple.ple_embedding"
TABLE = f"{EMBEDDING}.ngram_embedding"
SHARDS = [f"{TABLE}.shard_{index}.weight" for index in range(3)]


def edited(source, out, change):
    """Copies a checkpoint into one file, after `change` has edited its tensors."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors", INDEX_FILE))
    tensors = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, out / "model.safetensors")
    return out


def to_fp8(tensors):
    """As in the release, all the shards have one scale."""
    scale = tensors[f"{TABLE}.weight_scale"] = torch.tensor([0.003], dtype=torch.bfloat16)
    tensors |= {name: (tensors[name].float() / scale.float()).to(torch.float8_e4m3fn) for name in SHARDS}


def to_fp8_and_back(tensors):
    to_fp8(tensors)
    scale = tensors.pop(f"{TABLE}.weight_scale").float()
    tensors |= {name: tensors[name].float() * scale for name in SHARDS}


def test_fp8_rows_keep_their_values_in_the_checkpoint_and_in_a_packed_copy(qwen4, tmp_path):
    fp8 = edited(qwen4, tmp_path / "fp8", to_fp8)
    expected = fingerprint(edited(qwen4, tmp_path / "float32", to_fp8_and_back))
    assert fingerprint(fp8) == expected != fingerprint(qwen4)
    packed = store(fp8, tmp_path / "packed")
    shutil.rmtree(fp8)
    assert fingerprint(packed) == expected
    assert read_manifest(packed)["row_types"] == dict.fromkeys(SHARDS, "F8_E4M3")


def test_a_hub_model_is_packed_while_it_downloads_or_served_from_the_hubs_cache(qwen4, hub, tmp_path):
    source = reshard(edited(qwen4, tmp_path / "fp8", to_fp8), tmp_path / "shuffled", shuffle=True)
    hub.commit(source)
    assert contents(store("org/model", tmp_path / "packed")) == contents(store(source, tmp_path / "local"))
    assert fingerprint("org/model") == fingerprint(tmp_path / "packed")


def test_the_table_takes_no_memory_and_ranks_share_one_copy(qwen4, tmp_path):
    loader = Loader(qwen4, Options(tensor_parallel_size=2))
    (sizes, _), _ = loader.rank_sizes()
    assert sizes.ngram_table_bytes == 2176 * 32 * 2
    blobs = read_manifest(loader.store_packed(tmp_path / "packed"))["blobs"]
    assert [key for key in blobs if "ngram_embedding" in key] == SHARDS


@given(data=st.data())
def test_any_damaged_byte_of_a_packed_row_is_noticed(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp()
    values = np.arange(40, dtype=np.uint8).reshape(5, 8)
    values.tofile(folder / "rows")
    source = StoredRows(folder / "rows", 0, 5, RowFormat("I8", 8), scale=0.5)
    packed = bytearray(b"".join(chunk.tobytes() for chunk in source.packed_chunks()))

    def read():
        (folder / "packed-rows").write_bytes(packed)
        shard = StoredRows.in_packed_copy(folder / "packed-rows", 0, 5, RowFormat("I8", 8, has_checksums=True))
        return DiskRows("table", [shard, shard]).read(np.array([9, 0, 6, 2, 3]))

    assert np.array_equal(read(), values[[4, 0, 1, 2, 3]] / 2)
    packed[data.draw(st.integers(0, len(packed) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(OSError, match="packed-rows is damaged in row"):
        read()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_file_that_changes_fails_its_steps_and_one_that_is_removed_serves_on(qwen4, tmp_path, backend, caplog):
    folder = edited(qwen4, tmp_path / "model", lambda tensors: None)
    with LLM(folder, backend=backend, prefix_cache=False) as llm, (folder / "model.safetensors").open("r+b") as file:
        expected = llm.generate(random_tokens(9), scored(max_tokens=2))
        (folder / "model.safetensors").unlink()
        assert llm.generate(random_tokens(9), scored(max_tokens=2)) == expected
        os.truncate(file.fileno(), 1000)
        with pytest.raises(EngineError):
            llm.generate(random_tokens(9), scored())
    assert "model.safetensors has changed since the model was loaded" in caplog.text


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (f"{EMBEDDING}.ngram_heads_offsets", lambda x: x + 2**62, "do not lie within the 2,176 rows"),
        (f"{EMBEDDING}.ngram_heads_vocab_sizes", lambda x: 0 * x, "do not lie within"),
        (f"{EMBEDDING}.layer_multipliers", lambda x: x.float(), "layer_multipliers has the type F32"),
        (SHARDS[1], lambda x: x.half(), "must all have one type, and they have BF16 and F16"),
        (SHARDS[1], lambda x: x.to(torch.float8_e4m3fn), "is F8_E4M3 but has no scale"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(qwen4, tmp_path, name, change, words):
    folder = edited(qwen4, tmp_path / "model", lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(LoadError, match=words):
        LLM(folder)


@given(tokens=st.lists(st.sampled_from([0, 1, 248044, 248319]), min_size=1, max_size=6))
def test_the_hash_is_exact_with_the_released_multipliers(tokens):
    """Python's integers are the reference. The products nearly fill 63 bits."""
    multipliers = [23703573157769, 20109073645365, 8052911324071]
    sizes = [20000003, 20000023, 20000033, 20000047]
    end = 248044
    history = np.array([[*reversed(tokens), -1, -1][:3]], np.float32)
    rows = NGramHash(np.array(multipliers), np.array(sizes), np.array([0, 10, 20, 30]), end).rows(history)

    third, second, first = [end, end, *tokens][-3:]
    bigram = first * multipliers[0] ^ second * multipliers[1]
    trigram = bigram ^ (end if second == end else third) * multipliers[2]
    hashes = [bigram, bigram, trigram, trigram]
    assert rows.tolist() == [[hashes[head] % sizes[head] + 10 * head for head in range(4)]]
