"""Matrix products, plain and for experts. Matrices lie as the reference places them, which tensor cores like."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import Format
from headrace.ops.matrix import STRIP, Matrix, rotation_of
from headrace.ops.triton.arguments import Rows
from headrace.ops.triton.formats import INT4, INT8, dot, hadamard, load_values, nearest_int, peak_of, sigmoid
from headrace.ops.triton.launching import Launcher, column_tile, kernel, row_tile, tile

FEW_ROWS = 16  # the least that a tensor core takes
GATE_STRIP = constexpr(STRIP)


class Packed(NamedTuple):
    data: Any
    scales: Any
    CHANNELS: constexpr
    COLUMNS: constexpr
    ROW_BYTES: constexpr
    RUN: constexpr
    STORAGE: constexpr
    PRECISION: constexpr


class Assigned(NamedTuple):
    """A pair is one row with one of its experts."""

    experts: Any  # [pairs]
    pairs: Any  # [experts, rows]: each expert's, in order
    counts: Any  # [experts]
    PAIRS_A_ROW: constexpr  # of the input
    BY_PAIR: constexpr  # whether there is a program for each pair, of which an expert's first does its work


class MatrixOps(Launcher):
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._multiply(x, matrix, None)
        return out[:, : matrix.shape.rows] if matrix.shape.groups == 1 else out

    def swiglu(self, x: Tensor, gate_up: Matrix, limit: float) -> Tensor:
        return self._multiply(x, gate_up, float(limit))

    def _multiply(self, x: Tensor, matrix: Matrix, limit: float | None, work: Assigned | None = None) -> Tensor:
        """With a `limit`, the result is gated. With `work`, it has a row for each pair."""
        shape = matrix.shape
        pieces, rows = x.shape[1] // shape.columns, work.pairs.shape[1] if work else len(x)
        out = self._new(work.experts.numel() if work else rows, pieces * shape.channels // (1 if limit is None else 2))
        x, row_scales = self._quantize(x, shape.columns) if shape.precision is Format.INT8 else (x, None)
        fixed = shape.channels, shape.columns, shape.row_bytes, rotation_of(shape.columns)
        formats = shape.storage.value, shape.precision.value
        weights = Packed(matrix.data.view(torch.uint8), matrix.scales, *map(constexpr, (*fixed, *formats)))

        # With few rows, reading the weights is all the work, and narrow tiles keep more of the device reading.
        is_few = len(out) <= FEW_ROWS * (shape.groups if work else 1)
        height = tile(FEW_ROWS if is_few else 64, 512, rows, FEW_ROWS)
        width = tile(32 if is_few else 64, 2048, shape.channels, 2 * STRIP)
        depth = tile(128 if shape.precision is Format.INT8 else 64, 256, shape.columns, 64)
        tasks = min(len(out), shape.groups) if work else ceil_div(rows, height)
        arguments = Rows.of(x), row_scales, weights, work, limit, Rows.of(out), rows
        grid = tasks, ceil_div(shape.channels, width), pieces
        self._launch(product, grid, *arguments, PIECES=pieces, M=height, N=width, K=depth)
        return out

    def _quantize(self, x: Tensor, columns: int) -> tuple[Tensor, Tensor]:
        items, width = x.numel() // columns, column_tile(columns)
        out, scales, height = self._new(*x.shape, dtype=torch.int8), self._new(items), row_tile(items, width)
        sizes = dict(PIECES=x.shape[1] // columns, COLUMNS=columns, ROTATION=rotation_of(columns), R=height, C=width)
        grid = (ceil_div(items, height),)
        self._launch(quantize, grid, Rows.of(x), out, scales, items, **sizes, enable_fp_fusion=False)
        return out, scales


@kernel
def quantize(
    x: Rows, out: tensor, scales: tensor, items: tensor, PIECES: constexpr, COLUMNS: constexpr, ROTATION: constexpr,
    R: constexpr, C: constexpr,
) -> None:  # fmt: skip
    """An item is a row's piece for one group. It is rotated twice: once to find its peak, and once to be rounded."""
    item, within = tl.program_id(0) * R + tl.arange(0, R), tl.arange(0, C)[None, :]
    source, live = (x.data + item // PIECES * x.stride + item % PIECES * COLUMNS)[:, None], (item < items)[:, None]
    rotated = hadamard(tl.load(source + within, live & (within < COLUMNS), 0.0), ROTATION)
    peak = peak_of(rotated)
    for first in range(C, COLUMNS, C):
        later = hadamard(tl.load(source + first + within, live & (first + within < COLUMNS), 0.0), ROTATION)
        peak = tl.maximum(peak, peak_of(later), tl.PropagateNan.ALL)
    largest, target = tl.full([R], 127.0, tl.float32), out + item[:, None] * COLUMNS + within
    tl.store(scales + item, tl.div_rn(peak, largest), item < items)
    factor = tl.div_rn(largest, peak)[:, None]
    tl.store(target, nearest_int(rotated * factor).to(tl.int8), live & (within < COLUMNS))
    for first in range(C, COLUMNS, C):
        later = hadamard(tl.load(source + first + within, live & (first + within < COLUMNS), 0.0), ROTATION)
        tl.store(target + first, nearest_int(later * factor).to(tl.int8), live & (first + within < COLUMNS))


@triton.jit
def whole_weights(matrix: Packed, channels: tensor, live: tensor, first: tensor, K: constexpr) -> tensor:
    """[N, K] in INT8, from column `first` on. native/kernels/nibbles.h has the layout of 4-bit ones."""
    N: constexpr = channels.shape[0]
    signed = channels.to(tl.pointer_type(tl.int8))
    if matrix.STORAGE == INT4:
        byte, run = first // 2 + tl.arange(0, K // 2)[None, :], tl.arange(0, K // matrix.RUN) + first // matrix.RUN
        words = tl.reshape(tl.load(channels + byte, live & (byte < matrix.COLUMNS // 2), 0), [N, K // 8, 4])
        codes = tl.reshape(tl.permute(tl.join(words & 15, words >> 4), 0, 1, 3, 2), [N, K // matrix.RUN, matrix.RUN])
        ruler, present = signed + matrix.COLUMNS // 2 + 2 * run[None, :], live & (run * matrix.RUN < matrix.COLUMNS)
        step, least = tl.load(ruler, present, 0).to(tl.int32), tl.load(ruler + 1, present, 0).to(tl.int32)
        weights = tl.reshape(codes.to(tl.int32) * step[:, :, None] + least[:, :, None], [N, K]).to(tl.int8)
    else:
        column = first + tl.arange(0, K)[None, :]
        weights = tl.load(signed + column, live & (column < matrix.COLUMNS), 0)
    return weights


@kernel
def product(
    x: Rows, row_scales: tensor, matrix: Packed, work: Assigned, limit: tensor, out: Rows, rows: tensor,
    PIECES: constexpr, M: constexpr, N: constexpr, K: constexpr,
) -> None:  # fmt: skip
    task, piece = tl.program_id(0), tl.program_id(2)
    if work is None:
        group, begin, end = piece, task * M, tl.minimum(task * M + M, rows)
    elif work.BY_PAIR:
        group, begin = tl.load(work.experts + task), 0
        end = tl.where(tl.load(work.pairs + group * rows) == task, tl.load(work.counts + group), 0)
    else:
        group, begin, end = task, 0, tl.load(work.counts + task)
    own = tl.program_id(1) * N + tl.arange(0, N)
    channel, has_channel = group.to(tl.int64) * matrix.CHANNELS + own, own < matrix.CHANNELS
    weights = matrix.data + channel[:, None] * matrix.ROW_BYTES

    for top in range(begin, end, M):
        target = top + tl.arange(0, M)
        live = target < end
        source = target
        if work is not None:
            target = tl.load(work.pairs + group * rows + target, live, 0)
            source = target // work.PAIRS_A_ROW
        inputs = x.data + source[:, None] * x.stride + piece * matrix.COLUMNS
        sums = tl.full([M, N], 0, tl.int32 if matrix.PRECISION == INT8 else tl.float32)
        for first in range(0, matrix.COLUMNS, K):
            column = first + tl.arange(0, K)[None, :]
            a = tl.load(inputs + column, live[:, None] & (column < matrix.COLUMNS), 0)
            if matrix.PRECISION == INT8:
                b = whole_weights(matrix, weights, has_channel[:, None], first, K)
                sums = tl.dot(a, tl.trans(b), sums, out_dtype=tl.int32)
            else:
                b = load_values(weights, column, has_channel[:, None] & (column < matrix.COLUMNS), matrix.STORAGE)
                sums += dot(a, tl.trans(b), matrix.PRECISION)
        y = sums.to(tl.float32)
        if matrix.PRECISION == INT8:
            y *= tl.load(row_scales + source * PIECES + piece, live, 0.0)[:, None]
            y *= tl.load(matrix.scales + channel, has_channel, 0.0)[None, :]
        results = out.data + target[:, None] * out.stride
        if limit is None:
            tl.store(results + piece * matrix.CHANNELS + own[None, :], y, live[:, None] & has_channel[None, :])
        else:
            gate, up = tl.split(tl.permute(tl.reshape(y, [M, N // (2 * GATE_STRIP), 2, GATE_STRIP]), 0, 1, 3, 2))
            gate, up = (
                tl.where(gate > limit, limit, gate),
                tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)),
            )
            half = tl.program_id(1) * (N // 2) + tl.arange(0, N // 2)[None, :]
            gated = tl.reshape(gate * sigmoid(gate) * up, [M, N // 2])
            tl.store(results + half, gated, live[:, None] & (half < matrix.CHANNELS // 2))
