"""Sampling on the device, so that only the tokens come back."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.plan import NOT_FINITE, Draw
from headrace.ops.draws import DRAW, EDIT, in_batches, tabulate
from headrace.ops.triton.arguments import Rows
from headrace.ops.triton.launching import Launcher, kernel, tile
from headrace.ops.triton.ranking import rank_of, threshold

# Records are read as 32-bit words.
KEY, ROW, TOP_K, FIRST_EDIT, EDITS, MASK, TEMPERATURE, TOP_P, MIN_P = (
    constexpr(field[1] // 4) for field in (DRAW.fields or {}).values()
)
DRAW_WORDS, EDIT_WORDS, SPOILT = constexpr(DRAW.itemsize // 4), constexpr(EDIT.itemsize // 4), constexpr(NOT_FINITE)


class SamplingOps(Launcher):
    def sample(self, logits: Tensor, draws: Sequence[tuple[int, Draw]]) -> list[int]:
        return [token for batch in in_batches(draws) for token in self._sample(logits, batch)]

    def _sample(self, logits: Tensor, draws: Sequence[tuple[int, Draw]]) -> list[int]:
        # One more word keeps an empty table from being a null pointer.
        tables = (self._sent(torch.from_numpy(np.append(t.view(np.int32), np.int32(0)))) for t in tabulate(draws))
        weights, tokens = self._new(len(draws), width := logits.shape[1]), self._new(len(draws), dtype=torch.int32)
        arguments = Rows.of(logits), *tables, Rows.of(weights), tokens
        self._launch(draw_tokens, (len(draws),), *arguments, WIDTH=width, N=tile(2048, 1 << 16, width), num_warps=8)
        return tokens.tolist()


@triton.jit
def noise(record: tensor, token: tensor) -> tensor:
    """As `uniforms` in ops/draws.py."""
    z = token.to(tl.uint32) + tl.load(record + KEY).to(tl.uint32, bitcast=True)
    z = (z ^ z >> 17) * 0xED5AD4BB + tl.load(record + KEY + 1).to(tl.uint32, bitcast=True)
    z = (z ^ z >> 11) * 0xAC4C1B51
    z = (z ^ z >> 15) * 0x31848BAB
    return ((z ^ z >> 14).to(tl.float64) + 0.5) * 2.0**-32


@kernel
def draw_tokens(
    logits: Rows, records: tensor, edits: tensor, masks: tensor, workspace: Rows, tokens: tensor, WIDTH: constexpr,
    N: constexpr,
) -> None:  # fmt: skip
    record, own = records + tl.program_id(0) * DRAW_WORDS, workspace.data + tl.program_id(0) * workspace.stride
    settings, mask, lane = record.to(tl.pointer_type(tl.float32)), tl.load(record + MASK), tl.arange(0, N)
    for first in range(0, WIDTH, N):
        token = first + lane
        bits = tl.load(masks + mask + token // 32, (token < WIDTH) & (mask >= 0), -1)
        x = tl.load(logits.data + tl.load(record + ROW) * logits.stride + token, token < WIDTH)
        tl.store(own + token, tl.where((bits >> token % 32 & 1) == 1, x, float("-inf")), token < WIDTH)
    # Penalties come before offsets, and within each kind no token is listed twice.
    for kind in tl.static_range(2):
        tl.debug_barrier()
        for first in range(0, tl.load(record + EDITS), N):
            edit, live = (
                edits + (tl.load(record + FIRST_EDIT) + first + lane) * EDIT_WORDS,
                first + lane < tl.load(record + EDITS),
            )
            amount = tl.load(edit + 1 + kind, live, 0).to(tl.float32, bitcast=True)
            live &= amount != 1 - kind
            place = own + tl.load(edit, live, 0)
            x = tl.load(place, live)
            tl.store(place, x + amount if kind else tl.where(x > 0, x / amount, x * amount), live)
    tl.debug_barrier()

    peak, best = tl.full([], float("-inf"), tl.float32), tl.full([], SPOILT, tl.int32)
    for first in range(0, WIDTH, N):
        x = tl.load(own + first + lane, first + lane < WIDTH, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        top = tl.max(x, 0)
        peak, best = tl.maximum(peak, top), tl.where(top > peak, first + tl.argmax(x, 0), best)
    temperature = tl.load(settings + TEMPERATURE)
    if tl.abs(peak) == float("inf"):
        best = best * 0 + SPOILT
    elif temperature > 0:
        for first in range(0, WIDTH, N):
            x = tl.exp((tl.load(own + first + lane, first + lane < WIDTH) - peak) / temperature)
            tl.store(own + first + lane, tl.where(x < tl.load(settings + MIN_P), 0.0, x), first + lane < WIDTH)
        tl.debug_barrier()
        best = race(record, own, least_rank(record, own, WIDTH, N), WIDTH, N)
    tl.store(tokens + tl.program_id(0), best)


@triton.jit
def least_rank(record: tensor, weights: tensor, WIDTH: constexpr, N: constexpr) -> tensor:
    """That top-k and top-p leave."""
    top_k, top_p = tl.load(record + TOP_K), tl.load(record.to(tl.pointer_type(tl.float32)) + TOP_P)
    count, least = tl.full([1, 1], WIDTH, tl.int32), tl.full([1, 1], 0, tl.uint32)
    if (top_k > 0) & (top_k < WIDTH):
        least = threshold(weights, count, top_k, False, N)
    if top_p < 1:
        total = tl.full([], 0.0, tl.float32)
        for first in range(0, WIDTH, N):
            index = first + tl.arange(0, N)[None, :]
            x = tl.load(weights + index, index < WIDTH, 0.0)
            total += tl.sum(tl.where(rank_of(x) >= least, x, 0.0))
        least = tl.maximum(least, threshold(weights, count, tl.maximum(top_p * total, 1e-30), True, N))
    return tl.max(least)


@triton.jit
def race(record: tensor, weights: tensor, least: tensor, WIDTH: constexpr, N: constexpr) -> tensor:
    """An exponential race, with noise that belongs to the token."""
    lead, winner = tl.full([], -1.0, tl.float64), tl.full([], 0, tl.int32)
    for first in range(0, WIDTH, N):
        token = first + tl.arange(0, N)
        x = tl.load(weights + token, token < WIDTH, 0.0)
        pace = tl.where(rank_of(x) >= least, x, 0.0).to(tl.float64) / -tl.log(1 - noise(record, token))
        top = tl.max(pace, 0)
        lead, winner = tl.maximum(lead, top), tl.where(top > lead, first + tl.argmax(pace, 0), winner)
    return winner
