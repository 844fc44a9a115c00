"""Ops that treat each row alone: embedding, norms and rotary positions."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.ops.batch import Batch
from headrace.ops.memory import FORMATS
from headrace.ops.triton.arguments import Rows, Step, locate
from headrace.ops.triton.formats import load_values, sigmoid
from headrace.ops.triton.launching import Launcher, column_tile, kernel, padded, row_tile
from headrace.ops.types import STREAMS, Norm


class RowOps(Launcher):
    def embed(self, table: Tensor, batch: Batch, copies: int = 1) -> Tensor:
        tables = self._device_tables(batch)
        return self._gather(table, tables.arrays[0], Rows.of(tables.given), batch.rows, copies)

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        return self._gather(x, self._sent(torch.tensor(rows, dtype=torch.int32)), None, len(rows), 1)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._normalize(x, norm)

    def add_rms_norm(self, residual: Tensor, update: Tensor, norm: Norm) -> Tensor:
        return self._normalize(residual, norm, update=Rows.of(update))

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, silu: bool = False) -> Tensor:
        return self._normalize(x, norm, gate=Rows.of(gate), silu=silu)

    def merge_streams(self, streams: Tensor, norm: Norm) -> Tensor:
        return self._normalize(streams, norm, merged=STREAMS)

    def rotary_angles(self, frequencies: Tensor, batch: Batch) -> Tensor:
        out, half = self._new(batch.rows, 2 * len(frequencies)), len(frequencies)
        height = row_tile(batch.rows, 8 * half)
        arguments = frequencies, self._step(batch), Rows.of(out), batch.rows
        self._launch(angles_of, (ceil_div(batch.rows, height),), *arguments, HALF=half, R=height, C=padded(half))
        return out

    def rotate(self, x: Tensor, angles: Tensor, dim: int = 0) -> None:
        dim, half = dim or angles.shape[1], angles.shape[1] // 2
        height = row_tile(items := len(x) * (heads := x.shape[1] // dim), 4 * half)
        sizes = dict(HEADS=heads, DIM=dim, HALF=half, R=height, C=padded(half))
        self._launch(turn, (ceil_div(items, height),), Rows.of(x), Rows.of(angles), items, **sizes)

    def _gather(self, table: Tensor, indices: Tensor, given: Rows | None, rows: int, copies: int) -> Tensor:
        width = table.shape[1]
        out, columns = self._new(rows, copies * width), column_tile(width)
        height, source = row_tile(rows, columns), Rows(table, table.stride(0))
        sizes = dict(FORMAT=FORMATS[table.dtype].value, WIDTH=width, COPIES=copies, R=height, C=columns)
        grid = ceil_div(rows, height), ceil_div(width, columns)
        self._launch(gather, grid, source, indices, given, Rows.of(out), rows, **sizes)
        return out

    def _normalize(
        self, x: Tensor, norm: Norm, update: Rows | None = None, gate: Rows | None = None, silu: bool = False,
        merged: int = 1,
    ) -> Tensor:  # fmt: skip
        out, width = self._new(len(x), x.shape[1] // merged), len(norm.weight)
        height = row_tile(items := out.numel() // width, width)
        arguments = Rows.of(x), update, gate, norm.weight, float(norm.eps), Rows.of(out), items
        sizes = dict(HEADS=out.shape[1] // width, WIDTH=width, MERGED=merged, SILU=silu, R=height, C=padded(width))
        self._launch(normalize, (ceil_div(items, height),), *arguments, **sizes)
        return out


@kernel
def gather(
    table: Rows, indices: tensor, given: Rows, out: Rows, rows: tensor, FORMAT: constexpr, WIDTH: constexpr,
    COPIES: constexpr, R: constexpr, C: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * R + tl.arange(0, R)[:, None]
    column = tl.program_id(1) * C + tl.arange(0, C)[None, :]
    index, live = tl.load(indices + row, row < rows, 0), (row < rows) & (column < WIDTH)
    x = load_values(table.data + index.to(tl.int64) * table.stride, column, live & (index >= 0), FORMAT)
    if given is not None:
        x += tl.load(given.data + row * given.stride + column, live & (index < 0), 0.0)
    for copy in tl.static_range(COPIES):
        tl.store(out.data + row * out.stride + copy * WIDTH + column, x, live)


@kernel
def normalize(
    source: Rows, update: Rows, gate: Rows, weight: tensor, eps: tensor, out: Rows, items: tensor, HEADS: constexpr,
    WIDTH: constexpr, MERGED: constexpr, SILU: constexpr, R: constexpr, C: constexpr,
) -> None:  # fmt: skip
    """An item is one head of one row, or the mean of MERGED streams."""
    item, within = tl.program_id(0) * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    row, column, live = item // HEADS, item % HEADS * WIDTH + within, (item < items) & (within < WIDTH)
    place = source.data + row * source.stride + column
    x = tl.load(place, live, 0.0)
    for stream in tl.static_range(1, MERGED):
        x += tl.load(place + stream * WIDTH, live, 0.0)
    x *= 1 / MERGED
    if update is not None:
        x += tl.load(update.data + row * update.stride + column, live, 0.0)
        tl.debug_barrier()  # the compiler may have another thread read what this one writes
        tl.store(place, x, live)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * tl.load(weight + within, within < WIDTH, 0.0)
    if gate is not None:
        opening = tl.load(gate.data + row * gate.stride + column, live, 0.0)
        x *= opening * sigmoid(opening) if SILU else sigmoid(opening)
    tl.store(out.data + row * out.stride + column, x, live)


@kernel
def angles_of(
    frequencies: tensor, step: Step, out: Rows, rows: tensor, HALF: constexpr, R: constexpr, C: constexpr
) -> None:
    row, pair = tl.program_id(0) * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    _, position = locate(step, row, row < rows)
    angle, live = position.to(tl.float32) * tl.load(frequencies + pair, pair < HALF, 0.0), (row < rows) & (pair < HALF)
    tl.store(out.data + row * out.stride + pair, tl.cos(angle), live)
    tl.store(out.data + row * out.stride + HALF + pair, tl.sin(angle), live)


@kernel
def turn(
    x: Rows, angles: Rows, items: tensor, HEADS: constexpr, DIM: constexpr, HALF: constexpr, R: constexpr, C: constexpr
) -> None:
    item, pair = tl.program_id(0) * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    live, angle = (item < items) & (pair < HALF), angles.data + item // HEADS * angles.stride + pair
    place = x.data + item // HEADS * x.stride + item % HEADS * DIM + pair
    a, b, cos, sin = (
        tl.load(place, live),
        tl.load(place + HALF, live),
        tl.load(angle, live),
        tl.load(angle + HALF, live),
    )
    tl.debug_barrier()
    tl.store(place, a * cos - b * sin, live)
    tl.store(place + HALF, b * cos + a * sin, live)
