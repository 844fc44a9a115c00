"""Matrix products (GEMM), plain and grouped by expert.

Weights are laid out as the reference places them, with one row for each output channel, which suits tensor cores.
A GGUF file's matrices have no kernel, and are multiplied by the reference.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import Format
from headrace.ops.matrix import STRIP, Matrix, hadamard_size
from headrace.ops.triton.arguments import Rows
from headrace.ops.triton.formats import INT4, INT8, dot, hadamard, load_values, max_abs, nearest_int, sigmoid
from headrace.ops.triton.launching import KernelLauncher, column_tile, kernel, row_tile, tile_size

MIN_BLOCK_M = 16  # A tensor core multiplies at least this many rows.
GATE_STRIP = constexpr(STRIP)


class MatrixArguments(NamedTuple):
    """A weight matrix, as one kernel argument. `MatrixShape` explains the sizes."""

    data: Any
    scales: Any
    CHANNELS: constexpr
    COLUMNS: constexpr
    ROW_BYTES: constexpr
    GROUP_SIZE: constexpr  # The number of columns in an INT4 quantisation group.
    STORAGE: constexpr
    PRECISION: constexpr


class ExpertAssignments(NamedTuple):
    """A step's (row, expert) pairs, grouped by expert."""

    experts: Any  # The expert of each pair: [pairs].
    pairs: Any  # The indices of each expert's pairs, in order: [experts, rows].
    counts: Any  # How many pairs each expert has: [experts].
    PAIRS_PER_ROW: constexpr  # How many consecutive pairs read the same row of the input.
    # If this is set, the grid has a program for each pair and not for each expert. An expert's first pair then does all
    # of that expert's work.
    BY_PAIR: constexpr


class TritonMatrixOps(KernelLauncher):
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.shape.storage is Format.GGUF:
            return super().linear(x, matrix)
        out = self._multiply(x, matrix, None)
        return out[:, : matrix.shape.rows] if matrix.shape.groups == 1 else out

    def swiglu(self, x: Tensor, gate_up: Matrix, limit: float) -> Tensor:
        if gate_up.shape.storage is Format.GGUF:
            return super().swiglu(x, gate_up, limit)
        return self._multiply(x, gate_up, float(limit))

    def _multiply(
        self, x: Tensor, matrix: Matrix, limit: float | None, assignments: ExpertAssignments | None = None
    ) -> Tensor:
        """Multiplies x by a matrix.

        With a `limit`, the matrix is a fused gate and up projection, and SwiGLU is applied. With `assignments`, its
        groups are experts, and the result has a row for each (row, expert) pair.
        """
        shape = matrix.shape
        pieces = x.shape[1] // shape.columns
        rows = assignments.pairs.shape[1] if assignments else len(x)
        out_rows = assignments.experts.numel() if assignments else rows
        out_width = pieces * shape.channels
        if limit is not None:
            out_width //= 2
        out = self._new(out_rows, out_width)
        row_scales = None
        if shape.precision is Format.INT8:
            x, row_scales = self._quantize(x, shape.columns)
        weights = MatrixArguments(
            data=matrix.data.view(torch.uint8),
            scales=matrix.scales,
            CHANNELS=constexpr(shape.channels),
            COLUMNS=constexpr(shape.columns),
            ROW_BYTES=constexpr(shape.row_bytes),
            GROUP_SIZE=constexpr(hadamard_size(shape.columns)),
            STORAGE=constexpr(shape.storage.value),
            PRECISION=constexpr(shape.precision.value),
        )

        # With few rows, the time goes to reading the weights, and narrow tiles keep more of the device reading.
        has_few_rows = out_rows <= MIN_BLOCK_M * (shape.groups if assignments else 1)
        block_m = tile_size(MIN_BLOCK_M if has_few_rows else 64, 512, rows, minimum=MIN_BLOCK_M)
        block_n = tile_size(32 if has_few_rows else 64, 2048, shape.channels, minimum=2 * STRIP)
        block_k = tile_size(128 if shape.precision is Format.INT8 else 64, 256, shape.columns, minimum=64)
        tasks = min(out_rows, shape.groups) if assignments else ceil_div(rows, block_m)
        grid = tasks, ceil_div(shape.channels, block_n), pieces
        arguments = Rows.of(x), row_scales, weights, assignments, limit, Rows.of(out), rows
        self._launch(matmul_kernel, grid, *arguments, PIECES=pieces, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k)
        return out

    def _quantize(self, x: Tensor, columns: int) -> tuple[Tensor, Tensor]:
        """Returns x rotated and rounded to INT8, and a scale for each piece of `columns` values."""
        items = x.numel() // columns
        out = self._new(*x.shape, dtype=torch.int8)
        scales = self._new(items)
        block_columns = column_tile(columns)
        block_rows = row_tile(items, block_columns)
        self._launch(
            quantize_kernel,
            (ceil_div(items, block_rows),),
            Rows.of(x),
            out,
            scales,
            items,
            PIECES=x.shape[1] // columns,
            COLUMNS=columns,
            HADAMARD_SIZE=hadamard_size(columns),
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=block_columns,
            enable_fp_fusion=False,
        )
        return out, scales


@kernel
def quantize_kernel(
    x: Rows,
    out: tensor,
    scales: tensor,
    items: tensor,
    PIECES: constexpr,
    COLUMNS: constexpr,
    HADAMARD_SIZE: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Quantises activations to INT8. An item is the piece of a row that one group of the matrix multiplies.

    Columns past the first tile are rotated twice: once to find the largest magnitude, and once more to be rounded.
    """
    item = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    within = tl.arange(0, BLOCK_COLUMNS)[None, :]
    source = (x.data + item // PIECES * x.stride + item % PIECES * COLUMNS)[:, None]
    mask = (item < items)[:, None]
    rotated = hadamard(tl.load(source + within, mask & (within < COLUMNS), 0.0), HADAMARD_SIZE)
    magnitude = max_abs(rotated)
    for first in range(BLOCK_COLUMNS, COLUMNS, BLOCK_COLUMNS):
        later = hadamard(tl.load(source + first + within, mask & (first + within < COLUMNS), 0.0), HADAMARD_SIZE)
        magnitude = tl.maximum(magnitude, max_abs(later), tl.PropagateNan.ALL)
    int8_max = tl.full([BLOCK_ROWS], 127.0, tl.float32)
    target = out + item[:, None] * COLUMNS + within
    tl.store(scales + item, tl.div_rn(magnitude, int8_max), item < items)
    factor = tl.div_rn(int8_max, magnitude)[:, None]
    tl.store(target, nearest_int(rotated * factor).to(tl.int8), mask & (within < COLUMNS))
    for first in range(BLOCK_COLUMNS, COLUMNS, BLOCK_COLUMNS):
        later = hadamard(tl.load(source + first + within, mask & (first + within < COLUMNS), 0.0), HADAMARD_SIZE)
        tl.store(target + first, nearest_int(later * factor).to(tl.int8), mask & (first + within < COLUMNS))


@triton.jit
def load_int8_weights(
    matrix: MatrixArguments, channels: tensor, mask: tensor, first: tensor, BLOCK_K: constexpr
) -> tensor:
    """Loads [BLOCK_N, BLOCK_K] weights as INT8, from column `first` on. native/kernels/int4.h has the INT4 layout."""
    BLOCK_N: constexpr = channels.shape[0]
    signed = channels.to(tl.pointer_type(tl.int8))
    if matrix.STORAGE == INT4:
        byte = first // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        quant_group = tl.arange(0, BLOCK_K // matrix.GROUP_SIZE) + first // matrix.GROUP_SIZE
        words = tl.reshape(tl.load(channels + byte, mask & (byte < matrix.COLUMNS // 2), 0), [BLOCK_N, BLOCK_K // 8, 4])
        codes = tl.reshape(
            tl.permute(tl.join(words & 15, words >> 4), 0, 1, 3, 2),
            [BLOCK_N, BLOCK_K // matrix.GROUP_SIZE, matrix.GROUP_SIZE],
        )
        group_params = signed + matrix.COLUMNS // 2 + 2 * quant_group[None, :]
        group_mask = mask & (quant_group * matrix.GROUP_SIZE < matrix.COLUMNS)
        scale = tl.load(group_params, group_mask, 0).to(tl.int32)
        zero_point = tl.load(group_params + 1, group_mask, 0).to(tl.int32)
        weights = tl.reshape(codes.to(tl.int32) * scale[:, :, None] + zero_point[:, :, None], [BLOCK_N, BLOCK_K]).to(
            tl.int8
        )
    else:
        column = first + tl.arange(0, BLOCK_K)[None, :]
        weights = tl.load(signed + column, mask & (column < matrix.COLUMNS), 0)
    return weights


@kernel
def matmul_kernel(
    x: Rows,
    row_scales: tensor,
    matrix: MatrixArguments,
    assignments: ExpertAssignments,
    limit: tensor,
    out: Rows,
    rows: tensor,
    PIECES: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
) -> None:
    """Multiplies a tile of rows by BLOCK_N output channels. With `assignments`, the rows are one expert's pairs."""
    task = tl.program_id(0)
    piece = tl.program_id(2)
    if assignments is None:
        group = piece
        begin = task * BLOCK_M
        end = tl.minimum(task * BLOCK_M + BLOCK_M, rows)
    elif assignments.BY_PAIR:
        group = tl.load(assignments.experts + task)
        begin = 0
        end = tl.where(tl.load(assignments.pairs + group * rows) == task, tl.load(assignments.counts + group), 0)
    else:
        group = task
        begin = 0
        end = tl.load(assignments.counts + task)
    out_channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    channel = group.to(tl.int64) * matrix.CHANNELS + out_channel
    has_channel = out_channel < matrix.CHANNELS
    weights = matrix.data + channel[:, None] * matrix.ROW_BYTES

    for first_target in range(begin, end, BLOCK_M):
        target = first_target + tl.arange(0, BLOCK_M)
        mask = target < end
        source = target
        if assignments is not None:
            target = tl.load(assignments.pairs + group * rows + target, mask, 0)
            source = target // assignments.PAIRS_PER_ROW
        inputs = x.data + source[:, None] * x.stride + piece * matrix.COLUMNS
        sums = tl.full([BLOCK_M, BLOCK_N], 0, tl.int32 if matrix.PRECISION == INT8 else tl.float32)
        for first in range(0, matrix.COLUMNS, BLOCK_K):
            column = first + tl.arange(0, BLOCK_K)[None, :]
            a = tl.load(inputs + column, mask[:, None] & (column < matrix.COLUMNS), 0)
            if matrix.PRECISION == INT8:
                b = load_int8_weights(matrix, weights, has_channel[:, None], first, BLOCK_K)
                sums = tl.dot(a, tl.trans(b), sums, out_dtype=tl.int32)
            else:
                b = load_values(weights, column, has_channel[:, None] & (column < matrix.COLUMNS), matrix.STORAGE)
                sums += dot(a, tl.trans(b), matrix.PRECISION)
        y = sums.to(tl.float32)
        if matrix.PRECISION == INT8:
            y *= tl.load(row_scales + source * PIECES + piece, mask, 0.0)[:, None]
            y *= tl.load(matrix.scales + channel, has_channel, 0.0)[None, :]
        results = out.data + target[:, None] * out.stride
        if limit is None:
            tl.store(results + piece * matrix.CHANNELS + out_channel[None, :], y, mask[:, None] & has_channel[None, :])
        else:
            gate, up = tl.split(
                tl.permute(tl.reshape(y, [BLOCK_M, BLOCK_N // (2 * GATE_STRIP), 2, GATE_STRIP]), 0, 1, 3, 2)
            )
            gate = tl.where(gate > limit, limit, gate)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
            gated_channel = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
            gated = tl.reshape(gate * sigmoid(gate) * up, [BLOCK_M, BLOCK_N // 2])
            tl.store(results + gated_channel, gated, mask[:, None] & (gated_channel < matrix.CHANNELS // 2))
