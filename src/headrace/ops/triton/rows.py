"""Ops that treat each row by itself: the embedding lookup, scaling, norms and rotary position embeddings (RoPE)."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.ops.batch import Batch
from headrace.ops.gguf_matrix import GgufShape
from headrace.ops.matrix import Matrix, Table
from headrace.ops.memory import FORMATS
from headrace.ops.reference.gguf import look_up_gguf_rows
from headrace.ops.triton.arguments import Rows, StepArguments, locate_rows
from headrace.ops.triton.formats import load_values, sigmoid
from headrace.ops.triton.launching import KernelLauncher, column_tile, kernel, next_power_of_two, row_tile
from headrace.ops.types import STREAMS, Norm


class TritonRowOps(KernelLauncher):
    def embed(self, table: Table, batch: Batch, copies: int = 1) -> Tensor:
        tables = self._device_tables(batch)
        indices = tables.arrays[0]
        if isinstance(table, Matrix):
            # The step's rows are dequantised in torch, and become a table with one row for each token.
            assert isinstance(table.shape, GgufShape)
            tokens = indices[: batch.rows]
            table = look_up_gguf_rows(table.data, table.shape, tokens.clamp(min=0))
            indices = torch.where(tokens < 0, tokens, torch.arange(batch.rows, dtype=tokens.dtype, device=self.device))
        return self._gather(table, indices, Rows.of(tables.input_embeddings), batch.rows, copies)

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        indices = self._to_device(torch.tensor(rows, dtype=torch.int32))
        return self._gather(x, indices, input_embeddings=None, rows=len(rows), copies=1)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        rows, width = x.shape
        out = self._new(rows, width)
        columns = column_tile(width)
        block_rows = row_tile(rows, columns)
        grid = ceil_div(rows, block_rows), ceil_div(width, columns)
        sizes = dict(WIDTH=width, BLOCK_ROWS=block_rows, BLOCK_COLUMNS=columns)
        self._launch(scale_kernel, grid, Rows.of(x), float(factor), Rows.of(out), rows, **sizes)
        return out

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._normalize(x, norm)

    def add_rms_norm(self, residual: Tensor, update: Tensor, norm: Norm) -> Tensor:
        return self._normalize(residual, norm, update=Rows.of(update))

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, silu: bool = False) -> Tensor:
        return self._normalize(x, norm, gate=Rows.of(gate), silu=silu)

    def merge_streams(self, streams: Tensor, norm: Norm) -> Tensor:
        return self._normalize(streams, norm, merged_streams=STREAMS)

    def rotary_angles(self, frequencies: Tensor, batch: Batch) -> Tensor:
        out = self._new(batch.rows, 2 * len(frequencies))
        half = len(frequencies)
        block_rows = row_tile(batch.rows, 8 * half)
        arguments = frequencies, self._step(batch), Rows.of(out), batch.rows
        self._launch(
            rotary_angles_kernel,
            (ceil_div(batch.rows, block_rows),),
            *arguments,
            HALF=half,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=next_power_of_two(half),
        )
        return out

    def rotate(self, x: Tensor, angles: Tensor, dim: int = 0) -> None:
        dim = dim or angles.shape[1]
        half = angles.shape[1] // 2
        heads = x.shape[1] // dim
        items = len(x) * heads
        block_rows = row_tile(items, 4 * half)
        sizes = dict(HEADS=heads, DIM=dim, HALF=half, BLOCK_ROWS=block_rows, BLOCK_COLUMNS=next_power_of_two(half))
        self._launch(rotate_kernel, (ceil_div(items, block_rows),), Rows.of(x), Rows.of(angles), items, **sizes)

    def _gather(self, table: Tensor, indices: Tensor, input_embeddings: Rows | None, rows: int, copies: int) -> Tensor:
        width = table.shape[1]
        out = self._new(rows, copies * width)
        columns = column_tile(width)
        block_rows = row_tile(rows, columns)
        source = Rows(table, table.stride(0))
        sizes = dict(
            FORMAT=FORMATS[table.dtype].value, WIDTH=width, COPIES=copies, BLOCK_ROWS=block_rows, BLOCK_COLUMNS=columns
        )
        grid = ceil_div(rows, block_rows), ceil_div(width, columns)
        self._launch(gather_rows_kernel, grid, source, indices, input_embeddings, Rows.of(out), rows, **sizes)
        return out

    def _normalize(
        self,
        x: Tensor,
        norm: Norm,
        update: Rows | None = None,
        gate: Rows | None = None,
        silu: bool = False,
        merged_streams: int = 1,
    ) -> Tensor:
        out = self._new(len(x), x.shape[1] // merged_streams)
        width = len(norm.weight)
        items = out.numel() // width
        block_rows = row_tile(items, width)
        arguments = Rows.of(x), update, gate, norm.weight, float(norm.eps), Rows.of(out), items
        sizes = dict(
            HEADS=out.shape[1] // width,
            WIDTH=width,
            MERGED_STREAMS=merged_streams,
            SILU=silu,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=next_power_of_two(width),
        )
        self._launch(rms_norm_kernel, (ceil_div(items, block_rows),), *arguments, **sizes)
        return out


@kernel
def gather_rows_kernel(
    table: Rows,
    indices: tensor,
    input_embeddings: Rows,
    out: Rows,
    rows: tensor,
    FORMAT: constexpr,
    WIDTH: constexpr,
    COPIES: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Writes COPIES copies of the table's row for each index. A negative index takes its row of `input_embeddings`."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    index = tl.load(indices + row, row < rows, 0)
    mask = (row < rows) & (column < WIDTH)
    x = load_values(table.data + index.to(tl.int64) * table.stride, column, mask & (index >= 0), FORMAT)
    if input_embeddings is not None:
        x += tl.load(input_embeddings.data + row * input_embeddings.stride + column, mask & (index < 0), 0.0)
    for copy in tl.static_range(COPIES):
        tl.store(out.data + row * out.stride + copy * WIDTH + column, x, mask)


@kernel
def scale_kernel(
    x: Rows, factor: tensor, out: Rows, rows: tensor, WIDTH: constexpr, BLOCK_ROWS: constexpr, BLOCK_COLUMNS: constexpr
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    values = tl.load(x.data + row * x.stride + column, mask, 0.0)
    tl.store(out.data + row * out.stride + column, values * factor, mask)


@kernel
def rms_norm_kernel(
    source: Rows,
    update: Rows,
    gate: Rows,
    weight: tensor,
    eps: tensor,
    out: Rows,
    items: tensor,
    HEADS: constexpr,
    WIDTH: constexpr,
    MERGED_STREAMS: constexpr,
    SILU: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Applies RMSNorm, with an optional residual update before it and an optional gate after it.

    An item is one head of one row, or the mean of MERGED_STREAMS residual streams.
    """
    item = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    within = tl.arange(0, BLOCK_COLUMNS)[None, :]
    row = item // HEADS
    column = item % HEADS * WIDTH + within
    mask = (item < items) & (within < WIDTH)
    pointer = source.data + row * source.stride + column
    x = tl.load(pointer, mask, 0.0)
    for stream in tl.static_range(1, MERGED_STREAMS):
        x += tl.load(pointer + stream * WIDTH, mask, 0.0)
    x *= 1 / MERGED_STREAMS
    if update is not None:
        x += tl.load(update.data + row * update.stride + column, mask, 0.0)
        tl.debug_barrier()  # The compiler may have made another thread read the value that this one overwrites.
        tl.store(pointer, x, mask)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * tl.load(weight + within, within < WIDTH, 0.0)
    if gate is not None:
        gate_value = tl.load(gate.data + row * gate.stride + column, mask, 0.0)
        x *= gate_value * sigmoid(gate_value) if SILU else sigmoid(gate_value)
    tl.store(out.data + row * out.stride + column, x, mask)


@kernel
def rotary_angles_kernel(
    frequencies: tensor,
    step: StepArguments,
    out: Rows,
    rows: tensor,
    HALF: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    pair = tl.arange(0, BLOCK_COLUMNS)[None, :]
    _, position = locate_rows(step, row, row < rows)
    angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < HALF, 0.0)
    mask = (row < rows) & (pair < HALF)
    tl.store(out.data + row * out.stride + pair, tl.cos(angle), mask)
    tl.store(out.data + row * out.stride + HALF + pair, tl.sin(angle), mask)


@kernel
def rotate_kernel(
    x: Rows,
    angles: Rows,
    items: tensor,
    HEADS: constexpr,
    DIM: constexpr,
    HALF: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Applies RoPE in place. An item is one head of one row."""
    item = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    pair = tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = (item < items) & (pair < HALF)
    angle = angles.data + item // HEADS * angles.stride + pair
    pointer = x.data + item // HEADS * x.stride + item % HEADS * DIM + pair
    a = tl.load(pointer, mask)
    b = tl.load(pointer + HALF, mask)
    cos = tl.load(angle, mask)
    sin = tl.load(angle + HALF, mask)
    tl.debug_barrier()
    tl.store(pointer, a * cos - b * sin, mask)
    tl.store(pointer + HALF, b * cos + a * sin, mask)
