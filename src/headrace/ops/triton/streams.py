"""The hyper-connections' four residual streams."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.ops.triton.arguments import Rows
from headrace.ops.triton.formats import sigmoid
from headrace.ops.triton.launching import Launcher, column_tile, kernel, padded, row_tile
from headrace.ops.types import STREAMS, Norm, StreamGates

S, PIECE = constexpr(STREAMS), constexpr(32)


class StreamOps(Launcher):
    def read_streams(self, streams: Tensor, partials: Tensor, gates: StreamGates, norm: Norm) -> tuple[Tensor, Tensor]:
        rows, width, pieces = len(streams), len(norm.weight), ceil_div(partials.shape[1], PIECE.value)
        out, mix, height = (
            self._new(rows, width),
            self._new(rows, STREAMS + STREAMS**2),
            row_tile(rows, STREAMS * width),
        )
        settings = gates.scale, gates.base, gates.iterations, float(gates.eps), norm.weight, float(norm.eps)
        arguments = Rows.of(streams), Rows.of(partials), *settings, Rows.of(out), Rows.of(mix), rows
        sizes = dict(WIDTH=width, PIECES=pieces, R=height, C=padded(width), P=padded(pieces), num_warps=8)
        self._launch(read, (ceil_div(rows, height),), *arguments, **sizes)
        return out, mix

    def write_streams(self, streams: Tensor, update: Tensor, mix: Tensor) -> None:
        (rows, width), columns = update.shape, column_tile(update.shape[1])
        height = row_tile(rows, STREAMS * columns)
        grid, arguments = (ceil_div(rows, height), ceil_div(width, columns)), map(Rows.of, (streams, update, mix))
        self._launch(write, grid, *arguments, rows, WIDTH=width, R=height, C=columns)


@kernel
def read(
    streams: Rows, partials: Rows, scale: tensor, base: tensor, iterations: tensor, eps: tensor, weight: tensor,
    norm_eps: tensor, out: Rows, mix: Rows, rows: tensor, WIDTH: constexpr, PIECES: constexpr, R: constexpr,
    C: constexpr, P: constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0) * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    stream, pair, live = tl.arange(0, S)[None, :], tl.arange(0, S * S)[None, :], (row < rows) & (column < WIDTH)
    starts = streams.data + row * streams.stride + stream * WIDTH
    x = tl.load(starts[:, :, None] + column[:, None, :], live[:, None, :], 0.0)
    factor = tl.rsqrt(tl.sum(tl.sum(x * x, 2), 1)[:, None] / (S * WIDTH) + norm_eps)

    piece = tl.arange(0, P)[None, None, :]
    pieces, present = partials.data + row[:, :, None] * partials.stride + piece * PIECE, piece < PIECES
    present &= row[:, :, None] < rows
    pre = tl.sum(tl.load(pieces + stream[:, :, None], present, 0.0), 2) * factor * tl.load(scale)
    post = tl.sum(tl.load(pieces + S + stream[:, :, None], present, 0.0), 2) * factor * tl.load(scale + 1)
    mixing = tl.sum(tl.load(pieces + 2 * S + pair[:, :, None], present, 0.0), 2) * factor * tl.load(scale + 2)

    mixing = tl.reshape(mixing + tl.load(base + 2 * S + pair), [R, S, S])
    mixing = tl.exp(mixing - tl.max(mixing, 2)[:, :, None])
    mixing = mixing / tl.sum(mixing, 2)[:, :, None] + eps
    mixing /= tl.sum(mixing, 1)[:, None, :] + eps
    for _ in range(1, iterations):
        mixing /= tl.sum(mixing, 2)[:, :, None] + eps
        mixing /= tl.sum(mixing, 1)[:, None, :] + eps
    tl.store(mix.data + row * mix.stride + stream, 2 * sigmoid(post + tl.load(base + S + stream)), row < rows)
    tl.store(mix.data + row * mix.stride + S + pair, tl.reshape(mixing, [R, S * S]), row < rows)

    y = tl.sum((sigmoid(pre + tl.load(base + stream)) + eps)[:, :, None] * x, 1)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + norm_eps) * tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out.data + row * out.stride + column, y, live)


@kernel
def write(streams: Rows, update: Rows, mix: Rows, rows: tensor, WIDTH: constexpr, R: constexpr, C: constexpr) -> None:
    row = tl.program_id(0) * R + tl.arange(0, R)[:, None, None]
    column, target = tl.program_id(1) * C + tl.arange(0, C)[None, None, :], tl.arange(0, S)[None, :, None]
    live, own = (row < rows) & (column < WIDTH), streams.data + row * streams.stride + column
    weights = mix.data + row * mix.stride + target
    x = tl.load(weights, row < rows) * tl.load(update.data + row * update.stride + column, live)
    for source in tl.static_range(S):
        x += tl.load(weights + S + source * S, row < rows) * tl.load(own + source * WIDTH, live)
    tl.debug_barrier()  # other threads read what this one writes
    tl.store(own + target * WIDTH, x, live)
