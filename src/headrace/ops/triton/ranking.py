"""The best few of many, without sorting: their threshold is found four bits at a time."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

DIGITS = constexpr(16)


@triton.jit
def rank_of(x: tensor) -> tensor:
    """Unsigned numbers in the order of these floats, with both zeros alike."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def threshold(values: tensor, count: tensor, wanted: tensor, BY_SUM: constexpr, N: constexpr) -> tensor:
    """For each row, the highest rank that `wanted` of its `count` values reach: so many, or so much of their sum.

    All three are [rows, 1], as is the result.
    """
    digit, found = tl.arange(0, DIGITS)[None, :].to(tl.uint32), tl.full(count.shape, 0, tl.uint32)
    for place in range(8):
        shift = tl.cast(28 - 4 * place, tl.uint32)
        candidates = found | digit << shift
        reached = tl.full(candidates.shape, 0.0, tl.float32)
        for first in range(0, tl.max(count), N):
            index = first + tl.arange(0, N)[None, :]
            x = tl.load(values + index, index < count, 0.0)
            worth = x if BY_SUM else (index < count).to(tl.float32)
            reached += tl.sum(tl.where(rank_of(x)[:, None, :] >= candidates[:, :, None], worth[:, None, :], 0.0), 2)
        found |= tl.sum(((reached >= wanted) & (digit > 0)).to(tl.int32), 1)[:, None].to(tl.uint32) << shift
    return found
