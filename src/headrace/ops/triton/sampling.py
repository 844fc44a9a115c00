"""Sampling on the device, so that only the chosen tokens are copied back to the host."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.plan import NOT_FINITE, SamplingMetadata
from headrace.ops.sampling_tables import LOGIT_EDIT, SAMPLING_RECORD, build_sampling_tables, split_into_batches
from headrace.ops.triton.arguments import Rows
from headrace.ops.triton.launching import KernelLauncher, kernel, tile_size
from headrace.ops.triton.ranking import ordered_bits, radix_threshold

# Kernels read a sampling record as 32-bit words. These are the word offsets of its fields.
KEY, ROW, TOP_K, FIRST_EDIT, EDITS, MASK, TEMPERATURE, TOP_P, MIN_P = (
    constexpr(field[1] // 4) for field in (SAMPLING_RECORD.fields or {}).values()
)
RECORD_WORDS = constexpr(SAMPLING_RECORD.itemsize // 4)
EDIT_WORDS = constexpr(LOGIT_EDIT.itemsize // 4)
NOT_FINITE_TOKEN = constexpr(NOT_FINITE)


class TritonSamplingOps(KernelLauncher):
    def sample(self, logits: Tensor, draws: Sequence[tuple[int, SamplingMetadata]]) -> list[int]:
        return [token for batch in split_into_batches(draws) for token in self._sample(logits, batch)]

    def _sample(self, logits: Tensor, draws: Sequence[tuple[int, SamplingMetadata]]) -> list[int]:
        tables = []
        for table in build_sampling_tables(draws):
            # An extra word keeps an empty table from becoming a null pointer.
            words = np.append(table.view(np.int32), np.int32(0))
            tables.append(self._to_device(torch.from_numpy(words)))
        width = logits.shape[1]
        workspace = self._new(len(draws), width)
        tokens = self._new(len(draws), dtype=torch.int32)
        arguments = Rows.of(logits), *tables, Rows.of(workspace), tokens
        self._launch(
            sample_kernel,
            (len(draws),),
            *arguments,
            WIDTH=width,
            BLOCK_SIZE=tile_size(2048, 1 << 16, width),
            num_warps=8,
        )
        return tokens.tolist()


@triton.jit
def noise(record: tensor, token: tensor) -> tensor:
    """Returns each token's uniform noise. It is the same hash as `uniform_noise` in ops/sampling_tables.py."""
    z = token.to(tl.uint32) + tl.load(record + KEY).to(tl.uint32, bitcast=True)
    z = (z ^ z >> 17) * 0xED5AD4BB + tl.load(record + KEY + 1).to(tl.uint32, bitcast=True)
    z = (z ^ z >> 11) * 0xAC4C1B51
    z = (z ^ z >> 15) * 0x31848BAB
    return ((z ^ z >> 14).to(tl.float64) + 0.5) * 2.0**-32


@kernel
def sample_kernel(
    logits: Rows,
    records: tensor,
    edits: tensor,
    masks: tensor,
    workspace: Rows,
    tokens: tensor,
    WIDTH: constexpr,
    BLOCK_SIZE: constexpr,
) -> None:
    """Samples one token in each program.

    Its row of `workspace` holds first the edited logits, and then their weights.
    """
    record = records + tl.program_id(0) * RECORD_WORDS
    weights = workspace.data + tl.program_id(0) * workspace.stride
    settings = record.to(tl.pointer_type(tl.float32))
    mask = tl.load(record + MASK)
    lane = tl.arange(0, BLOCK_SIZE)
    for first in range(0, WIDTH, BLOCK_SIZE):
        token = first + lane
        bits = tl.load(masks + mask + token // 32, (token < WIDTH) & (mask >= 0), -1)
        x = tl.load(logits.data + tl.load(record + ROW) * logits.stride + token, token < WIDTH)
        tl.store(weights + token, tl.where((bits >> token % 32 & 1) == 1, x, float("-inf")), token < WIDTH)
    # Penalties (kind 0) are applied before offsets (kind 1). Within each kind, no token is listed twice.
    for kind in tl.static_range(2):
        tl.debug_barrier()
        for first in range(0, tl.load(record + EDITS), BLOCK_SIZE):
            edit = edits + (tl.load(record + FIRST_EDIT) + first + lane) * EDIT_WORDS
            edit_mask = first + lane < tl.load(record + EDITS)
            amount = tl.load(edit + 1 + kind, edit_mask, 0).to(tl.float32, bitcast=True)
            edit_mask &= amount != 1 - kind  # A penalty of 1 or an offset of 0 changes nothing.
            pointer = weights + tl.load(edit, edit_mask, 0)
            x = tl.load(pointer, edit_mask)
            tl.store(pointer, x + amount if kind else tl.where(x > 0, x / amount, x * amount), edit_mask)
    tl.debug_barrier()

    max_logit = tl.full([], float("-inf"), tl.float32)
    best = tl.full([], NOT_FINITE_TOKEN, tl.int32)
    for first in range(0, WIDTH, BLOCK_SIZE):
        x = tl.load(weights + first + lane, first + lane < WIDTH, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        tile_max = tl.max(x, 0)
        best = tl.where(tile_max > max_logit, first + tl.argmax(x, 0), best)
        max_logit = tl.maximum(max_logit, tile_max)
    temperature = tl.load(settings + TEMPERATURE)
    if tl.abs(max_logit) == float("inf"):
        best = best * 0 + NOT_FINITE_TOKEN
    elif temperature > 0:
        for first in range(0, WIDTH, BLOCK_SIZE):
            x = tl.exp((tl.load(weights + first + lane, first + lane < WIDTH) - max_logit) / temperature)
            tl.store(weights + first + lane, tl.where(x < tl.load(settings + MIN_P), 0.0, x), first + lane < WIDTH)
        tl.debug_barrier()
        best = exponential_race(
            record, weights, top_k_top_p_threshold(record, weights, WIDTH, BLOCK_SIZE), WIDTH, BLOCK_SIZE
        )
    tl.store(tokens + tl.program_id(0), best)


@triton.jit
def top_k_top_p_threshold(record: tensor, weights: tensor, WIDTH: constexpr, BLOCK_SIZE: constexpr) -> tensor:
    """Returns the lowest weight, as `ordered_bits`, that both top-k and top-p keep."""
    top_k = tl.load(record + TOP_K)
    top_p = tl.load(record.to(tl.pointer_type(tl.float32)) + TOP_P)
    count = tl.full([1, 1], WIDTH, tl.int32)
    cutoff = tl.full([1, 1], 0, tl.uint32)
    if (top_k > 0) & (top_k < WIDTH):
        cutoff = radix_threshold(weights, count, top_k, False, BLOCK_SIZE)
    if top_p < 1:
        total = tl.full([], 0.0, tl.float32)
        for first in range(0, WIDTH, BLOCK_SIZE):
            index = first + tl.arange(0, BLOCK_SIZE)[None, :]
            x = tl.load(weights + index, index < WIDTH, 0.0)
            total += tl.sum(tl.where(ordered_bits(x) >= cutoff, x, 0.0))
        cutoff = tl.maximum(cutoff, radix_threshold(weights, count, tl.maximum(top_p * total, 1e-30), True, BLOCK_SIZE))
    return tl.max(cutoff)


@triton.jit
def exponential_race(
    record: tensor, weights: tensor, cutoff: tensor, WIDTH: constexpr, BLOCK_SIZE: constexpr
) -> tensor:
    """Samples a token among those that reach `cutoff`, by the exponential form of the Gumbel-max trick."""
    best_score = tl.full([], -1.0, tl.float64)
    winner = tl.full([], 0, tl.int32)
    for first in range(0, WIDTH, BLOCK_SIZE):
        token = first + tl.arange(0, BLOCK_SIZE)
        x = tl.load(weights + token, token < WIDTH, 0.0)
        score = tl.where(ordered_bits(x) >= cutoff, x, 0.0).to(tl.float64) / -tl.log(1 - noise(record, token))
        tile_max = tl.max(score, 0)
        winner = tl.where(tile_max > best_score, first + tl.argmax(score, 0), winner)
        best_score = tl.maximum(best_score, tile_max)
    return winner
