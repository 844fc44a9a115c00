"""Mixture of experts: top-k routing, and the experts as two grouped matrix products.

The host never learns which experts were chosen, so it never waits for the device. A GGUF file's experts are the
exception, because they run on the reference.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import Format
from headrace.ops.matrix import Matrix
from headrace.ops.triton.arguments import Rows
from headrace.ops.triton.formats import sigmoid
from headrace.ops.triton.launching import column_tile, kernel, next_power_of_two, row_tile, tile_size
from headrace.ops.triton.matrices import ExpertAssignments, TritonMatrixOps
from headrace.ops.types import Router, Routing


class TritonExpertOps(TritonMatrixOps):
    def route(self, logits: Tensor, router: Router) -> Routing:
        rows = len(logits)
        num_experts = len(router.bias)
        width = router.chosen + router.shared
        experts = self._new(rows, width, dtype=torch.int32)
        weights = self._new(rows, width)
        block_rows = row_tile(rows, 8 * num_experts)
        arguments = Rows.of(logits), router.bias, float(router.scale), experts, weights, rows
        self._launch(
            route_kernel,
            (ceil_div(rows, block_rows),),
            *arguments,
            CHOSEN=router.chosen,
            WIDTH=width,
            NORMALIZED=router.normalized,
            SOFTMAX=router.softmax,
            SHARED_GATE=router.has_shared_gate,
            EXPERTS=num_experts,
            BLOCK_ROWS=block_rows,
            BLOCK_EXPERTS=next_power_of_two(num_experts),
            BLOCK_CHOICES=next_power_of_two(width),
        )
        return Routing(experts, weights)

    def experts(self, x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix, limit: float) -> Tensor:
        if Format.GGUF in (gate_up.shape.storage, down.shape.storage):
            self._waits_for_device = True
            return super().experts(x, routing, gate_up, down, limit)
        assignments = self._assign(routing, num_experts=down.shape.groups)
        hidden = self._multiply(x, gate_up, float(limit), assignments)
        # The input of the down projection already has a row for each pair.
        outputs = self._multiply(hidden, down, None, assignments._replace(PAIRS_PER_ROW=constexpr(1)))
        return self._combine(outputs, routing, width=down.shape.rows)

    def _assign(self, routing: Routing, num_experts: int) -> ExpertAssignments:
        rows, experts_per_row = routing.experts.shape
        num_pairs = rows * experts_per_row
        chosen = routing.experts.contiguous()
        pairs = self._new(num_experts, rows, dtype=torch.int32)
        counts = self._new(num_experts, dtype=torch.int32)
        block_experts = tile_size(4, 64, num_experts)
        grid = (ceil_div(num_experts, block_experts),)
        sizes = dict(EXPERTS=num_experts, BLOCK_EXPERTS=block_experts, BLOCK_PAIRS=tile_size(512, 4096, num_pairs))
        self._launch(assign_experts_kernel, grid, chosen, pairs, counts, rows, num_pairs, **sizes)
        return ExpertAssignments(
            experts=chosen,
            pairs=pairs,
            counts=counts,
            PAIRS_PER_ROW=constexpr(experts_per_row),
            BY_PAIR=constexpr(num_pairs < num_experts),
        )

    def _combine(self, outputs: Tensor, routing: Routing, width: int) -> Tensor:
        rows, experts_per_row = routing.experts.shape
        out = self._new(rows, width)
        columns = column_tile(width)
        block_rows = row_tile(rows, columns)
        grid = ceil_div(rows, block_rows), ceil_div(width, columns)
        arguments = Rows.of(outputs), Rows.of(routing.weights), Rows.of(out), rows
        self._launch(
            combine_experts_kernel,
            grid,
            *arguments,
            EXPERTS_PER_ROW=experts_per_row,
            WIDTH=width,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=columns,
        )
        return out


@kernel
def route_kernel(
    logits: Rows,
    bias: tensor,
    scale: tensor,
    experts: tensor,
    weights: tensor,
    rows: tensor,
    CHOSEN: constexpr,
    WIDTH: constexpr,
    NORMALIZED: constexpr,
    SOFTMAX: constexpr,
    SHARED_GATE: constexpr,
    EXPERTS: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_EXPERTS: constexpr,
    BLOCK_CHOICES: constexpr,
) -> None:
    """Chooses each row's top-k experts and their weights, and appends the shared experts. `Router` has the rules."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    expert = tl.arange(0, BLOCK_EXPERTS)[None, :]
    choice = tl.arange(0, BLOCK_CHOICES)[None, :]
    scores = tl.load(logits.data + row * logits.stride + expert, (row < rows) & (expert < EXPERTS), 0.0)
    scores = scores if SOFTMAX else sigmoid(scores)
    choice_scores = scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    # A NaN ranks last, but above the experts that are already chosen, so no expert is ever chosen twice.
    choice_scores = tl.where(expert < EXPERTS, tl.where(choice_scores > -1e30, choice_scores, -1e30), float("-inf"))
    chosen = tl.broadcast_to(EXPERTS - CHOSEN + choice, [BLOCK_ROWS, BLOCK_CHOICES])
    chosen_scores = tl.full([BLOCK_ROWS, BLOCK_CHOICES], float("-inf") if SOFTMAX else 0.0, tl.float32)
    for index in range(CHOSEN):
        best = tl.argmax(choice_scores, 1)[:, None]
        chosen = tl.where(choice == index, best, chosen)
        chosen_scores = tl.where(
            choice == index, tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None], chosen_scores
        )
        choice_scores = tl.where(expert == best, float("-inf"), choice_scores)
    if SOFTMAX:
        chosen_scores = tl.exp(chosen_scores - tl.max(chosen_scores, 1)[:, None])
    shared_weight = tl.full([BLOCK_ROWS, 1], 1.0, tl.float32)
    if SHARED_GATE:
        shared_weight = sigmoid(tl.load(logits.data + row * logits.stride + EXPERTS, row < rows, 0.0))
    if NORMALIZED or SOFTMAX:
        chosen_scores /= tl.sum(chosen_scores, 1)[:, None] + 1e-20
    mask = (row < rows) & (choice < WIDTH)
    tl.store(experts + row * WIDTH + choice, chosen, mask)
    tl.store(weights + row * WIDTH + choice, tl.where(choice < CHOSEN, chosen_scores * scale, shared_weight), mask)


@kernel
def assign_experts_kernel(
    chosen: tensor,
    pairs: tensor,
    counts: tensor,
    rows: tensor,
    items: tensor,
    EXPERTS: constexpr,
    BLOCK_EXPERTS: constexpr,
    BLOCK_PAIRS: constexpr,
) -> None:
    """Lists each expert's (row, expert) pairs in order, and counts them. `items` is the number of pairs."""
    expert = tl.program_id(0) * BLOCK_EXPERTS + tl.arange(0, BLOCK_EXPERTS)[:, None]
    count = tl.full([BLOCK_EXPERTS, 1], 0, tl.int32)
    for first in range(0, items, BLOCK_PAIRS):
        pair = first + tl.arange(0, BLOCK_PAIRS)[None, :]
        is_assigned = tl.load(chosen + pair, pair < items, -1) == expert
        offset = count + tl.cumsum(is_assigned.to(tl.int32), 1) - 1
        tl.store(pairs + expert * rows + offset, tl.broadcast_to(pair, [BLOCK_EXPERTS, BLOCK_PAIRS]), is_assigned)
        count += tl.sum(is_assigned.to(tl.int32), 1)[:, None]
    tl.store(counts + expert, count, expert < EXPERTS)


@kernel
def combine_experts_kernel(
    outputs: Rows,
    weights: Rows,
    out: Rows,
    rows: tensor,
    EXPERTS_PER_ROW: constexpr,
    WIDTH: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Writes the weighted sum of each row's expert outputs. `outputs` has a row for each (row, expert) pair."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    total = tl.full([BLOCK_ROWS, BLOCK_COLUMNS], 0.0, tl.float32)
    for index in range(EXPERTS_PER_ROW):
        weight = tl.load(weights.data + row * weights.stride + index, row < rows, 0.0)
        total += weight * tl.load(outputs.data + (row * EXPERTS_PER_ROW + index) * outputs.stride + column, mask, 0.0)
    tl.store(out.data + row * out.stride + column, total, mask)
