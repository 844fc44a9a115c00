"""Number formats inside kernels.

Conversions are written as bit operations, because GPUs differ in their FP8 types and the interpreter has no BF16.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.core.state import Format

INTERPRETED = constexpr(triton.knobs.runtime.interpret)
FLOAT32, BFLOAT16, INT8, FP8, INT4 = (constexpr(format.value) for format in Format if format is not Format.GGUF)
ROUNDING_BIAS = constexpr(1.5 * 2**23)  # Adding this pushes the fraction out of a float32's mantissa.
FP8_REBIAS = constexpr((127 - 7) << 3)  # E4M3's exponent bias is 7, and float32's is 127.


@triton.jit
def rounded(x: tensor, FORMAT: constexpr) -> tensor:
    """Rounds float32 values to FORMAT, which is FLOAT32 or BFLOAT16, with ties to even. They stay in float32."""
    if FORMAT == BFLOAT16:
        bits = x.to(tl.int32, bitcast=True)
        x = tl.where(x == x, ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def dot(a: tensor, b: tensor, FORMAT: constexpr) -> tensor:
    """Multiplies two float32 tiles, after rounding them to FORMAT, which is FLOAT32 or BFLOAT16."""
    if FORMAT == FLOAT32 or INTERPRETED:
        product = tl.dot(rounded(a, FORMAT), rounded(b, FORMAT), input_precision="ieee")
    else:
        product = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))
    return product


@triton.jit
def load_values(row: tensor, column: tensor, mask: tensor, FORMAT: constexpr) -> tensor:
    """Loads values as float32, from rows that are given as byte pointers. The caller applies an 8-bit row's scale."""
    if FORMAT == FLOAT32:
        x = tl.load(row.to(tl.pointer_type(tl.float32)) + column, mask, 0.0)
    elif FORMAT == BFLOAT16:
        halves = tl.load(row.to(tl.pointer_type(tl.int16)) + column, mask, 0)
        x = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif FORMAT == INT8:
        x = tl.load(row.to(tl.pointer_type(tl.int8)) + column, mask, 0).to(tl.float32)
    else:
        code = tl.load(row + column, mask, 0).to(tl.int32)
        size = code & 127
        x = tl.where(size < 8, size.to(tl.float32) / 512, ((size + FP8_REBIAS) << 20).to(tl.float32, bitcast=True))
        x = tl.where(code > 127, -x, x)
    return x


@triton.jit
def store_values(row: tensor, column: tensor, x: tensor, mask: tensor, FORMAT: constexpr) -> None:
    """Stores float32 values in FORMAT. For an 8-bit format, the caller has already scaled them into its range."""
    if FORMAT == FLOAT32:
        tl.store(row.to(tl.pointer_type(tl.float32)) + column, x, mask)
    elif FORMAT == BFLOAT16:
        halves = (rounded(x, FORMAT).to(tl.int32, bitcast=True) >> 16).to(tl.int16)
        tl.store(row.to(tl.pointer_type(tl.int16)) + column, halves, mask)
    elif FORMAT == INT8:
        tl.store(row.to(tl.pointer_type(tl.int8)) + column, nearest_int(x).to(tl.int8), mask)
    else:
        bits = tl.abs(x).to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - FP8_REBIAS
        code = tl.where(tl.abs(x) < 1 / 64, nearest_int(tl.abs(x) * 512), normal)
        tl.store(row + column, (code | (x.to(tl.int32, bitcast=True) >> 24 & 128)).to(tl.uint8), mask)


@triton.jit
def nearest_int(x: tensor) -> tensor:
    """Rounds to the nearest integer, with ties to even.

    To give the same bytes as the reference, the calling kernel must be compiled without fused multiply-adds.
    """
    return (x + ROUNDING_BIAS).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def max_abs(x: tensor) -> tensor:
    """Returns each row's largest magnitude, but never zero.

    A row with a NaN gives NaN. Rounding to integers would hide the NaN, so the row's scale carries it instead.
    """
    return tl.maximum(tl.max(tl.abs(x), 1), 1e-30) + tl.sum(x * 0.0, 1)


@triton.jit
def hadamard(x: tensor, SIZE: constexpr) -> tensor:
    """Multiplies each group of SIZE columns by the unnormalised Hadamard matrix, with the same sums as the reference.

    Each stage combines neighbouring values, and then moves the lowest bit of their index to the top.
    """
    for _ in tl.static_range(4 + SIZE // 32):  # This is log2(SIZE), since SIZE is 16, 32 or 64.
        low, high = tl.split(tl.reshape(x, [x.shape[0] * x.shape[1] // SIZE, SIZE // 2, 2]))
        x = tl.reshape(tl.permute(tl.join(low + high, low - high), 0, 2, 1), x.shape)
    return x


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return 1 / (1 + tl.exp(-x))
