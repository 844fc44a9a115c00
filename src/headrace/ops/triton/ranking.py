"""Radix select, which finds the threshold of a top-k or top-p four bits at a time, without sorting."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

DIGITS = constexpr(16)


@triton.jit
def ordered_bits(x: tensor) -> tensor:
    """Maps floats to unsigned integers that have the same order. The two zeros map to the same integer."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def radix_threshold(values: tensor, count: tensor, wanted: tensor, BY_SUM: constexpr, BLOCK_SIZE: constexpr) -> tensor:
    """Returns each row's threshold, as `ordered_bits`: the highest that at least `wanted` of its `count` values reach.

    With BY_SUM, the values that reach it must add up to at least `wanted`. `values` points to the start of each row.
    It, `count` and the result are [rows, 1].
    """
    digit = tl.arange(0, DIGITS)[None, :].to(tl.uint32)
    found = tl.full(count.shape, 0, tl.uint32)
    for digit_index in range(8):
        shift = tl.cast(28 - 4 * digit_index, tl.uint32)
        candidates = found | digit << shift
        reached = tl.full(candidates.shape, 0.0, tl.float32)
        for first in range(0, tl.max(count), BLOCK_SIZE):
            index = first + tl.arange(0, BLOCK_SIZE)[None, :]
            x = tl.load(values + index, index < count, 0.0)
            contribution = x if BY_SUM else (index < count).to(tl.float32)
            reached += tl.sum(
                tl.where(ordered_bits(x)[:, None, :] >= candidates[:, :, None], contribution[:, None, :], 0.0), 2
            )
        found |= tl.sum(((reached >= wanted) & (digit > 0)).to(tl.int32), 1)[:, None].to(tl.uint32) << shift
    return found
