"""Slices of a GGUF file's tensors become matrices with the same values, in about the same number of bytes."""

import random

import numpy as np
import pytest
import torch

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.ops.gguf_matrix import SUPPORTED_TYPES, GgufType
from headrace.service.loading import Loader
from headrace.weights.gguf.container import GgufFile
from headrace.weights.gguf.layout import lay_out
from headrace.weights.gguf.tensor import GgufTensor, StoredSlice
from standins import TOY
from standins.generate import SIZES, generate
from standins.gguf import convert
from tests.ops.support import REFERENCE
from tests.ops.test_gguf import assert_product, exact_activations, random_rows

ROWS = 64
COLUMNS = 1024


def write_tensor(path, type):
    stored, values = random_rows(type, ROWS, COLUMNS)
    path.write_bytes(bytes(32) + stored.numpy().tobytes())
    return GgufTensor(path, path.name, type, (ROWS, COLUMNS), offset=32), values


def load(slices):
    fill = lay_out("matrix", [slices], gated=False)
    blob = REFERENCE.allocate(fill.shape.bytes)
    fill.write(blob, None)
    return fill.shape.view(blob)


@pytest.mark.parametrize("seed", range(30))
def test_any_rows_and_runs_of_columns_keep_their_values(tmp_path, seed):
    rng = random.Random(seed)
    run = rng.choice([16, 32, 128, 256, 1024])
    num_runs = COLUMNS // run // rng.choice([1, 2]) or 1
    columns = np.concatenate([run * index + np.arange(run) for index in rng.sample(range(COLUMNS // run), num_runs)])
    slices = []
    expected = []
    for index in range(rng.choice([1, 1, 3])):
        tensor, values = write_tensor(tmp_path / str(index), rng.choice(SUPPORTED_TYPES))
        rows = np.array(rng.sample(range(ROWS), rng.choice([16, 32])))
        slices.append(StoredSlice(tensor, rows, columns))
        expected.append(values[rows][:, columns])
    x = exact_activations(3, len(columns))
    assert_product(REFERENCE.linear(x, load(slices)), x, torch.cat(expected))


def test_heads_that_share_blocks_stay_quantised_when_their_order_changes(tmp_path):
    tensor, _ = write_tensor(tmp_path / "tensor", GgufType.Q4_K)
    columns = np.arange(COLUMNS).reshape(2, 4, 128).transpose(1, 0, 2).flatten()
    assert load([StoredSlice(tensor, np.arange(ROWS), columns)]).shape.bytes == tensor.size


def test_a_change_of_type_within_a_strip_cannot_be_laid_out(tmp_path):
    tensors = [write_tensor(tmp_path / type.name, type)[0] for type in (GgufType.Q4_K, GgufType.Q6_K)]
    assert lay_out("matrix", [[StoredSlice(each, np.arange(8), np.arange(COLUMNS)) for each in tensors]], False) is None


def test_small_slices_may_not_cut_the_blocks_of_a_large_tensor(tmp_path):
    """Each expert is a slice of its own. If those were dequantised one by one, the whole model would be."""
    experts = GgufTensor(tmp_path / "unread", "ffn_down_exps", GgufType.Q4_K, (32, 1024, 512), offset=0)
    with pytest.raises(LoadError, match=r"128 of the 512 columns of ffn_down_exps.*Q4_K blocks of 256"):
        lay_out("down", [[StoredSlice(experts, np.arange(1024), np.arange(128))]], gated=False)


def test_a_model_with_a_tied_head_takes_hardly_more_memory_than_its_file(tmp_path):
    size = dict(qwen=SIZES["qwen-256"]["qwen"] | dict(tie_word_embeddings=True, num_hidden_layers=4, vocab_size=8192))
    folder = generate(size, tmp_path / "model", tokenizer_file=TOY / "tokenizer.json")
    path = convert(folder, tmp_path / "model.gguf", GgufType.IQ4_XS)
    (sizes,), _ = Loader(path, Options()).rank_sizes()
    file_bytes = sum(tensor.size for tensor in GgufFile.open(path).tensors.values())
    assert 0.95 * file_bytes < sizes.total_bytes < 1.05 * file_bytes
