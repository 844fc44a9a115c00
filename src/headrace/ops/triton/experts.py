"""Routing, and the experts as two grouped products. The host never learns which experts were chosen."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.ops.matrix import Matrix
from headrace.ops.triton.arguments import Rows
from headrace.ops.triton.formats import sigmoid
from headrace.ops.triton.launching import column_tile, kernel, padded, row_tile, tile
from headrace.ops.triton.matrices import Assigned, MatrixOps
from headrace.ops.types import Router, Routing


class ExpertOps(MatrixOps):
    def route(self, logits: Tensor, router: Router) -> Routing:
        rows, count, width = len(logits), len(router.bias), router.chosen + router.shared
        experts, weights, height = (
            self._new(rows, width, dtype=torch.int32),
            self._new(rows, width),
            row_tile(rows, 8 * count),
        )
        arguments = Rows.of(logits), router.bias, float(router.scale), experts, weights, rows
        rules = dict(CHOSEN=router.chosen, WIDTH=width, NORMALIZED=router.normalized, SOFTMAX=router.softmax)
        sizes = dict(EXPERTS=count, R=height, E=padded(count), W=padded(width))
        self._launch(choose, (ceil_div(rows, height),), *arguments, **rules, **sizes)
        return Routing(experts, weights)

    def experts(self, x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix, limit: float) -> Tensor:
        (rows, each), count, chosen = routing.experts.shape, down.shape.groups, routing.experts.contiguous()
        pairs, counts = self._new(count, rows, dtype=torch.int32), self._new(count, dtype=torch.int32)
        sizes = dict(EXPERTS=count, E=tile(4, 64, count), P=tile(512, 4096, rows * each))
        self._launch(assign, (ceil_div(count, sizes["E"]),), chosen, pairs, counts, rows, rows * each, **sizes)

        work = Assigned(chosen, pairs, counts, constexpr(each), constexpr(rows * each < count))
        hidden = self._multiply(x, gate_up, float(limit), work)
        outputs = self._multiply(hidden, down, None, work._replace(PAIRS_A_ROW=constexpr(1)))

        out, columns = self._new(rows, down.shape.rows), column_tile(down.shape.rows)
        height = row_tile(rows, columns)
        grid, arguments = (ceil_div(rows, height), ceil_div(down.shape.rows, columns)), (outputs, routing.weights, out)
        self._launch(combine, grid, *map(Rows.of, arguments), rows, EACH=each, WIDTH=out.shape[1], R=height, C=columns)
        return out


@kernel
def choose(
    logits: Rows, bias: tensor, scale: tensor, experts: tensor, weights: tensor, rows: tensor, CHOSEN: constexpr,
    WIDTH: constexpr, NORMALIZED: constexpr, SOFTMAX: constexpr, EXPERTS: constexpr, R: constexpr, E: constexpr,
    W: constexpr,
) -> None:  # fmt: skip
    row, expert, place = (
        tl.program_id(0) * R + tl.arange(0, R)[:, None],
        tl.arange(0, E)[None, :],
        tl.arange(0, W)[None, :],
    )
    scores = tl.load(logits.data + row * logits.stride + expert, (row < rows) & (expert < EXPERTS), 0.0)
    scores = scores if SOFTMAX else sigmoid(scores)
    ranks = scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    # A NaN ranks last but above those already taken, so that no expert is ever chosen twice.
    ranks = tl.where(expert < EXPERTS, tl.where(ranks > -1e30, ranks, -1e30), float("-inf"))
    chosen, own = (
        tl.broadcast_to(EXPERTS - CHOSEN + place, [R, W]),
        tl.full([R, W], float("-inf") if SOFTMAX else 0.0, tl.float32),
    )
    for index in range(CHOSEN):
        best = tl.argmax(ranks, 1)[:, None]
        chosen = tl.where(place == index, best, chosen)
        own = tl.where(place == index, tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None], own)
        ranks = tl.where(expert == best, float("-inf"), ranks)
    opening = tl.full([R, 1], 1.0, tl.float32)
    if SOFTMAX:
        own = tl.exp(own - tl.max(own, 1)[:, None])
        opening = sigmoid(tl.load(logits.data + row * logits.stride + EXPERTS, row < rows, 0.0))
    if NORMALIZED or SOFTMAX:
        own /= tl.sum(own, 1)[:, None] + 1e-20
    live = (row < rows) & (place < WIDTH)
    tl.store(experts + row * WIDTH + place, chosen, live)
    tl.store(weights + row * WIDTH + place, tl.where(place < CHOSEN, own * scale, opening), live)


@kernel
def assign(
    chosen: tensor, pairs: tensor, counts: tensor, rows: tensor, items: tensor, EXPERTS: constexpr, E: constexpr,
    P: constexpr,
) -> None:  # fmt: skip
    expert, count = tl.program_id(0) * E + tl.arange(0, E)[:, None], tl.full([E, 1], 0, tl.int32)
    for first in range(0, items, P):
        pair = first + tl.arange(0, P)[None, :]
        is_own = tl.load(chosen + pair, pair < items, -1) == expert
        place = count + tl.cumsum(is_own.to(tl.int32), 1) - 1
        tl.store(pairs + expert * rows + place, tl.broadcast_to(pair, [E, P]), is_own)
        count += tl.sum(is_own.to(tl.int32), 1)[:, None]
    tl.store(counts + expert, count, expert < EXPERTS)


@kernel
def combine(
    outputs: Rows, weights: Rows, out: Rows, rows: tensor, EACH: constexpr, WIDTH: constexpr, R: constexpr, C: constexpr
) -> None:
    row = tl.program_id(0) * R + tl.arange(0, R)[:, None]
    column = tl.program_id(1) * C + tl.arange(0, C)[None, :]
    live, total = (row < rows) & (column < WIDTH), tl.full([R, C], 0.0, tl.float32)
    for index in range(EACH):
        weight = tl.load(weights.data + row * weights.stride + index, row < rows, 0.0)
        total += weight * tl.load(outputs.data + (row * EACH + index) * outputs.stride + column, live, 0.0)
    tl.store(out.data + row * out.stride + column, total, live)
