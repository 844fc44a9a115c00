"""Writes a GLM stand-in with random weights straight as one GGUF file, about as fast as the disk takes it.

As in the popular files of GLM-5.3-Flash, the experts' types differ by layer, and the other matrices are in Q8_0. Each
matrix is drawn block by block from a pool of valid blocks, with the standard deviations that give `full` its routing.
"""

import itertools
import math
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.models.registry import Architecture
from headrace.ops.gguf_matrix import GgufType, block_size, row_size
from headrace.weights.schema import TensorSpec
from standins import gguf_blocks, gguf_metadata, gguf_tensors
from standins.distributions import random_tensor, zero_mean_std
from standins.files import load_tokenizer, pad_vocabulary, write_small_files
from standins.full import NUM_RESERVED_TOKENS, require_disk_space, std_factor
from standins.gguf import choose_type, start_writer
from standins.release import Json, configuration

ARCHITECTURE = "glm5-next"
# This has the release's widths and 288 experts in each of 9 layers. Its file is 30 GB.
LARGE: Json = dict(layers=10, dense=1, text=dict(num_nextn_predict_layers=0))

_LOW = GgufType.IQ2_S, GgufType.IQ3_S
_MIDDLE = GgufType.IQ3_S, GgufType.IQ4_XS
_HIGH = GgufType.Q4_K, GgufType.Q6_K
# The layers take these in turn: the type of the experts' gate and up projections, and that of their down projections.
EXPERT_TYPES = (_HIGH, _LOW, _MIDDLE, _LOW, _LOW, _LOW, _MIDDLE, _LOW, _LOW)

POOL_VALUES = 1 << 21
WRITE_BLOCKS = 1 << 15  # This many blocks are drawn and written at a time, so that they stay in the CPU's caches.


@dataclass(frozen=True)
class RandomTensor:
    """One of the file's tensors. A vector has its `values`, and a matrix only their standard deviation."""

    name: str
    shape: tuple[int, ...]
    type: GgufType
    values: Tensor | float

    @property
    def size(self) -> int:
        return row_size(self.type, math.prod(self.shape))

    def chunks(self, rng: np.random.Generator) -> Iterator[NDArray[np.uint8]]:
        if isinstance(self.values, Tensor):
            yield self.values.numpy().view(np.uint8)
            return
        count = math.prod(self.shape)
        num_drawn = count if self.type is GgufType.F32 else min(count, POOL_VALUES)
        normal = self.values * rng.standard_normal(num_drawn, np.float32)
        if self.type is GgufType.F32:  # The release has these in BF16, and the converter widens them.
            yield torch.from_numpy(normal).bfloat16().float().numpy().view(np.uint8)
            return
        pool = gguf_blocks.encode(normal.reshape(-1, block_size(self.type)), self.type, rng)
        num_blocks = count // block_size(self.type)
        for first in range(0, num_blocks, WRITE_BLOCKS):
            yield pool.take(rng.integers(len(pool), size=min(WRITE_BLOCKS, num_blocks - first)), 0)


def generate_gguf(size: Json, path: Path, seed: int = 0, tokenizer_file: Path | None = None) -> Path:
    """`size` holds the arguments of `configuration`. The file gets its name only when it is complete."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vocab_size = configuration(**size)["text_config"]["vocab_size"]
        tokenizer = pad_vocabulary(load_tokenizer(tokenizer_file), vocab_size - NUM_RESERVED_TOKENS)
        fields = write_small_files(size, tokenizer, folder)["text_config"]
        architecture = Architecture.read(folder)
        metadata = gguf_metadata.model_metadata(ARCHITECTURE, architecture.config, fields["num_nextn_predict_layers"])
        metadata |= gguf_metadata.tokenizer_metadata(folder, architecture.config)
    tensors = list(_random_tensors(architecture, fields["n_routed_experts"], torch.Generator().manual_seed(seed)))

    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    writer = start_writer(partial, metadata)
    require_disk_space(sum(tensor.size for tensor in tensors), path.parent)
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    rng = np.random.default_rng(seed)
    with partial.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        for tensor in tensors:
            writer.write_padding(file, file.tell())
            file.writelines(chunk.data for chunk in tensor.chunks(rng))
        writer.write_padding(file, file.tell())
        file.flush()
        os.fsync(file.fileno())
    return partial.rename(path)


def _random_tensors(architecture: Architecture, num_experts: int, generator: torch.Generator) -> Iterator[RandomTensor]:
    """Converts one layer at a time, with one expert, and with each matrix filled with its standard deviation."""
    specs = [
        (name, spec)
        for name, spec in architecture.schema.tensors.items()
        if spec.optional_module != "vision tower" and not re.search(r"\.experts\.[1-9]", name)
    ]
    for _, layer in itertools.groupby(specs, lambda each: re.findall(r"\.layers\.\d+\.", each[0])):
        original = {name: _values_or_std(name, spec, generator) for name, spec in layer}
        for name, values in gguf_tensors.model_tensors(ARCHITECTURE, architecture.config, original).items():
            shape = (num_experts, *values.shape[1:]) if "_exps." in name else tuple(values.shape)
            stored_type = choose_type(name, shape, _wanted_type)
            is_vector = len(shape) == 1
            yield RandomTensor(name, shape, stored_type, values if is_vector else float(values[(0,) * len(shape)]))


def _values_or_std(name: str, spec: TensorSpec, generator: torch.Generator) -> Tensor:
    if len(spec.shape) == 1:
        return random_tensor(name, spec, generator).float() * std_factor(name)
    std = zero_mean_std(name, spec)
    assert std is not None
    return torch.tensor(std * std_factor(name)).expand(spec.shape)


def _wanted_type(name: str) -> GgufType:
    if "_exps." not in name:
        return GgufType.Q8_0
    layer = int(name.split(".")[1])
    gate_up, down = EXPERT_TYPES[layer % len(EXPERT_TYPES)]
    return down if "down" in name else gate_up
