"""Manifold-constrained hyper-connections (mHC): reading from and writing to the four residual streams."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.ops.triton.arguments import Rows
from headrace.ops.triton.formats import sigmoid
from headrace.ops.triton.launching import KernelLauncher, column_tile, kernel, next_power_of_two, row_tile
from headrace.ops.types import STREAMS, Norm, StreamGates

S = constexpr(STREAMS)
PIECE_WIDTH = constexpr(32)  # Each piece of `partials` is padded to this many columns.


class TritonStreamOps(KernelLauncher):
    def read_streams(self, streams: Tensor, partials: Tensor, gates: StreamGates, norm: Norm) -> tuple[Tensor, Tensor]:
        rows = len(streams)
        width = len(norm.weight)
        pieces = ceil_div(partials.shape[1], PIECE_WIDTH.value)
        out = self._new(rows, width)
        mix = self._new(rows, STREAMS + STREAMS**2)
        block_rows = row_tile(rows, STREAMS * width)
        settings = gates.scale, gates.base, gates.iterations, float(gates.eps), norm.weight, float(norm.eps)
        arguments = Rows.of(streams), Rows.of(partials), *settings, Rows.of(out), Rows.of(mix), rows
        sizes = dict(
            WIDTH=width,
            PIECES=pieces,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=next_power_of_two(width),
            BLOCK_PIECES=next_power_of_two(pieces),
            num_warps=8,
        )
        self._launch(read_streams_kernel, (ceil_div(rows, block_rows),), *arguments, **sizes)
        return out, mix

    def write_streams(self, streams: Tensor, update: Tensor, mix: Tensor) -> None:
        rows, width = update.shape
        columns = column_tile(update.shape[1])
        block_rows = row_tile(rows, STREAMS * columns)
        grid = (ceil_div(rows, block_rows), ceil_div(width, columns))
        arguments = map(Rows.of, (streams, update, mix))
        self._launch(
            write_streams_kernel, grid, *arguments, rows, WIDTH=width, BLOCK_ROWS=block_rows, BLOCK_COLUMNS=columns
        )


@kernel
def read_streams_kernel(
    streams: Rows,
    partials: Rows,
    scale: tensor,
    base: tensor,
    iterations: tensor,
    eps: tensor,
    weight: tensor,
    norm_eps: tensor,
    out: Rows,
    mix: Rows,
    rows: tensor,
    WIDTH: constexpr,
    PIECES: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
    BLOCK_PIECES: constexpr,
) -> None:
    """Computes the gates and the mixing matrix, by Sinkhorn iterations, and then a sublayer's normed input."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    stream = tl.arange(0, S)[None, :]
    pair = tl.arange(0, S * S)[None, :]
    mask = (row < rows) & (column < WIDTH)
    starts = streams.data + row * streams.stride + stream * WIDTH
    x = tl.load(starts[:, :, None] + column[:, None, :], mask[:, None, :], 0.0)
    factor = tl.rsqrt(tl.sum(tl.sum(x * x, 2), 1)[:, None] / (S * WIDTH) + norm_eps)

    piece = tl.arange(0, BLOCK_PIECES)[None, None, :]
    pieces = partials.data + row[:, :, None] * partials.stride + piece * PIECE_WIDTH
    piece_mask = piece < PIECES
    piece_mask &= row[:, :, None] < rows
    pre = tl.sum(tl.load(pieces + stream[:, :, None], piece_mask, 0.0), 2) * factor * tl.load(scale)
    post = tl.sum(tl.load(pieces + S + stream[:, :, None], piece_mask, 0.0), 2) * factor * tl.load(scale + 1)
    mixing = tl.sum(tl.load(pieces + 2 * S + pair[:, :, None], piece_mask, 0.0), 2) * factor * tl.load(scale + 2)

    mixing = tl.reshape(mixing + tl.load(base + 2 * S + pair), [BLOCK_ROWS, S, S])
    mixing = tl.exp(mixing - tl.max(mixing, 2)[:, :, None])
    mixing = mixing / tl.sum(mixing, 2)[:, :, None] + eps
    mixing /= tl.sum(mixing, 1)[:, None, :] + eps
    for _ in range(1, iterations):
        mixing /= tl.sum(mixing, 2)[:, :, None] + eps
        mixing /= tl.sum(mixing, 1)[:, None, :] + eps
    tl.store(mix.data + row * mix.stride + stream, 2 * sigmoid(post + tl.load(base + S + stream)), row < rows)
    tl.store(mix.data + row * mix.stride + S + pair, tl.reshape(mixing, [BLOCK_ROWS, S * S]), row < rows)

    y = tl.sum((sigmoid(pre + tl.load(base + stream)) + eps)[:, :, None] * x, 1)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + norm_eps) * tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out.data + row * out.stride + column, y, mask)


@kernel
def write_streams_kernel(
    streams: Rows,
    update: Rows,
    mix: Rows,
    rows: tensor,
    WIDTH: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Mixes the streams in place, and adds a sublayer's output to each, weighted by its post gate."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, None, :]
    target = tl.arange(0, S)[None, :, None]
    mask = (row < rows) & (column < WIDTH)
    pointer = streams.data + row * streams.stride + column
    weights = mix.data + row * mix.stride + target
    x = tl.load(weights, row < rows) * tl.load(update.data + row * update.stride + column, mask)
    for source in tl.static_range(S):
        x += tl.load(weights + S + source * S, row < rows) * tl.load(pointer + source * WIDTH, mask)
    tl.debug_barrier()  # Other threads must finish reading the values that this one overwrites.
    tl.store(pointer + target * WIDTH, x, mask)
