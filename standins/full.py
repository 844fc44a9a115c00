"""Writes a GLM stand-in with random weights straight as a W4A8 packed copy, without a checkpoint in between.

At the released size the experts would take 166 GB. So the file holds only NUM_BANKS layers' worth of expert records,
and the layers take those banks in turn, each in an order of its own. Only the offsets in the manifest show this: a
reader that goes by layer and expert reads as many bytes as it would from the released model.
"""

import math
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.core.state import CACHE_LINE
from headrace.ops.matrix import STRIP, Matrix, MatrixShape, hadamard_size
from headrace.ops.memory import reserve
from headrace.ops.reference import Ops
from headrace.service.loading import Loader
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.manifest import (
    BLOBS_FILE,
    CHECKSUMMED_FILES,
    MANIFEST_FILE,
    RECORD_ALIGNMENT,
    BlobEntry,
    ExpertTable,
    Manifest,
    checksum_of,
)
from headrace.weights.schema import Schema
from headrace.weights.stores import CountingStore, Fill, MatrixFill, WeightStore
from standins.distributions import random_tensor, zero_mean_std
from standins.files import load_tokenizer, pad_vocabulary, write_small_files
from standins.release import TEXT, Json, configuration

FULL: Json = {}  # The defaults of `configuration` are the release's.
NUM_BANKS = 5
NUM_RESERVED_TOKENS = TEXT["vocab_size"] - TEXT["pad_token_id"]  # The release's special tokens come last.
POOL_VALUES = 1 << 23  # This is several times the most that `Weights` reads at once.
INT4_LINE_COLUMNS = 8  # A line of a packed strip has a 4-byte word for each channel.

# These factors multiply the other stand-ins' standard deviations, to give routing like a trained model's. Random
# attention adds much the same vector to every token, which would send all tokens to the same experts, so it is made
# weaker. The MLPs set how much a layer changes the residual stream, and so how well the next layer's experts can be
# predicted. A large router bias would leave some experts unused.
STD_FACTORS = {"o_proj.weight": 0.4, "down_proj.weight": 2.5, "correction_bias": 0.25}


def std_factor(name: str) -> float:
    return math.prod(factor for suffix, factor in STD_FACTORS.items() if name.endswith(suffix))


class RandomCheckpoint(Checkpoint):
    """Makes up the rows that are read. Reading the same rows again gives other values."""

    def __init__(self, schema: Schema, generator: torch.Generator) -> None:
        self._schema = schema
        self._generator = generator
        self._pool = torch.randn(POOL_VALUES, generator=generator)

    def __contains__(self, name: str) -> bool:
        return name in self._schema.tensors

    def is_bfloat16(self, name: str) -> bool:
        return False

    def read(self, name: str, rows: range) -> Tensor:
        spec = self._schema.tensors[name]
        shape = (len(rows), *spec.shape[1:])
        std = zero_mean_std(name, spec)
        if std is None:
            return random_tensor(name, replace(spec, shape=shape), self._generator)
        std *= std_factor(name)
        # Adding two windows of the pool is much faster than drawing new values.
        count = math.prod(shape)
        first, second = torch.randint(POOL_VALUES - count, (2,), generator=self._generator).tolist()
        values = self._pool[first : first + count] + self._pool[second : second + count]
        # Without a random sign for each column, rows of different tensors that share a window would be correlated.
        signs = torch.randint(2, shape[1:], generator=self._generator) * 2 - 1
        return values.view(shape).mul_(signs * (std / math.sqrt(2)))


class StripPool:
    """Makes distinct INT4 matrices at the speed of copying, from the strips of a few that the quantiser has packed."""

    NUM_MATRICES = 4

    def __init__(self, shape: MatrixShape, name: str, checkpoint: RandomCheckpoint, ops: Ops) -> None:
        """The values are distributed like those of the tensor `name`."""
        self._shape = replace(shape, groups=1)
        pool_shape = replace(self._shape, rows=self.NUM_MATRICES * shape.channels)
        self._pool = Matrix.from_buffer(reserve(pool_shape.bytes), pool_shape)
        for channels in torch.arange(pool_shape.rows).split(STRIP):
            ops.pack_rows(self._pool, 0, channels, checkpoint.read(name, range(STRIP)))

    def draw(self, generator: torch.Generator) -> list[Tensor]:
        """Returns a new matrix's weights, scales and sums.

        It takes random strips, and shuffles the lines of codes within each quantisation group. That keeps every
        channel's sum, and leaves no two disk blocks equal.
        """
        pool = self._pool
        assert pool.scales is not None and pool.sums is not None
        columns = self._shape.columns
        num_lines = pool.data.shape[2]
        strips = torch.randperm(pool.shape.strips, generator=generator)[: self._shape.strips]

        code_lines = torch.arange(columns // INT4_LINE_COLUMNS).view(columns // hadamard_size(columns), -1)
        order = torch.rand(code_lines.shape, generator=generator).argsort(1)
        parameter_lines = torch.arange(code_lines.numel(), num_lines)
        lines = torch.cat([code_lines.gather(1, order).flatten(), parameter_lines])

        pool_lines = pool.data.view(pool.shape.strips * num_lines, -1)
        data = pool_lines.index_select(0, (strips[:, None] * num_lines + lines).flatten())
        return [data, pool.scales.view(-1, STRIP)[strips], pool.sums.view(-1, STRIP)[strips]]


class RandomCopyWriter(WeightStore):
    """A store that writes random weights to `file` as the model asks for them, and lists them in `manifest`."""

    def __init__(self, schema: Schema, ops: Ops, manifest: Manifest, file: BinaryIO, seed: int) -> None:
        self._ops = ops
        self._manifest = manifest
        self._file = file
        self._generator = torch.Generator().manual_seed(seed)
        self._checkpoint = RandomCheckpoint(schema, self._generator)
        self._banks: list[list[BlobEntry]] = []

    def blob(self, key: str, size: int, fill: Fill) -> None:
        if key not in self._manifest.blobs:
            blob = reserve(size)
            fill.write(blob, self._checkpoint)
            self._manifest.blobs[key] = self._append([blob], CACHE_LINE)

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[None, None]:
        layer = len(self._manifest.experts)
        if layer < NUM_BANKS:
            self._banks.append(self._write_bank(key, gate_up.shape, down.shape))
        bank = self._banks[layer % NUM_BANKS]
        records = [bank[index] for index in torch.randperm(len(bank), generator=self._generator).tolist()]
        self._manifest.experts[key] = ExpertTable(
            record_size=records[0].size,
            offsets=[record.offset for record in records],
            checksums=[record.checksum for record in records],
        )
        return None, None

    def has_tensor(self, name: str) -> bool:
        return True

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return True

    def _write_bank(self, key: str, gate_up: MatrixShape, down: MatrixShape) -> list[BlobEntry]:
        """Writes as many new records as a layer has experts."""
        gate_up_pool = StripPool(gate_up, f"{key}.experts.0.gate_proj.weight", self._checkpoint, self._ops)
        down_pool = StripPool(down, f"{key}.experts.0.down_proj.weight", self._checkpoint, self._ops)
        return [
            self._append(gate_up_pool.draw(self._generator) + down_pool.draw(self._generator), RECORD_ALIGNMENT)
            for _ in range(gate_up.groups)
        ]

    def _append(self, tensors: Sequence[Tensor], alignment: int) -> BlobEntry:
        buffers = [tensor.numpy().data.cast("B") for tensor in tensors]
        size = sum(map(len, buffers))
        offset = self._manifest.append(size, alignment)
        self._file.writelines([bytes(offset - self._file.tell()), *buffers, bytes(self._manifest.size - offset - size)])
        return BlobEntry(offset, size, checksum_of(buffers))


def generate_packed(size: Json, out: Path, seed: int = 0, tokenizer_file: Path | None = None) -> Path:
    """`size` holds the arguments of `configuration`. The manifest comes last, so it marks a complete copy."""
    (out / MANIFEST_FILE).unlink(missing_ok=True)
    (out / BLOBS_FILE).unlink(missing_ok=True)
    vocab_size = configuration(**size)["text_config"]["vocab_size"]
    write_small_files(size, pad_vocabulary(load_tokenizer(tokenizer_file), vocab_size - NUM_RESERVED_TOKENS), out)

    # The work is many small steps. On a busy machine, threads that wait for each other make it several times slower.
    options = Options(quantization="w4a8", speculate="mtp", threads=1)
    manifest = Manifest(quantization=options.quantization, dtype=options.dtype, source="")
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())  # The loader changes this for the process.
        loader = Loader(out, options)
        _check_disk_space(loader, out)
        file = stack.enter_context((out / BLOBS_FILE).open("wb"))
        loader.build(RandomCopyWriter(loader.architecture.schema, loader.ops, manifest, file, seed))
        file.flush()
        os.fsync(file.fileno())

    # Disk caches are filed under the source, so it must change whenever the weights do.
    manifest.source = checksum_of([manifest.serialize()])
    small_files = [out / name for name in CHECKSUMMED_FILES]
    manifest.files = {path.name: checksum_of([path.read_bytes()]) for path in small_files if path.exists()}
    (out / MANIFEST_FILE).write_bytes(manifest.serialize())
    return out


def _check_disk_space(loader: Loader, out: Path) -> None:
    counter = CountingStore(None)
    loader.build(counter)
    sharing_layers = counter.sizes.moe_layers[NUM_BANKS:]
    needed = counter.bytes - sum(layer.routed_bytes for layer in sharing_layers)
    require_disk_space(needed, out)


def require_disk_space(needed: int, out: Path) -> None:
    free = shutil.disk_usage(out).free
    if free < needed:
        raise LoadError(f"the stand-in needs {format_size(needed)}, and {out} has {format_size(free)} free")
