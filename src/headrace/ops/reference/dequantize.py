"""Dequantises every supported GGUF type in torch, on the device that holds the bytes.

The results equal the gguf package's bit for bit, and the codebooks are taken from it. Each type's function turns
[blocks, the bytes of a block] into [blocks, the weights of a block]. Once a codebook has been sent to the device,
nothing here waits for it, so a CUDA graph can capture these functions.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from gguf import GGML_QUANT_SIZES, quants
from torch import Tensor

from headrace.ops.gguf_matrix import GgufType

FLOAT_DTYPES = {GgufType.F32: torch.float32, GgufType.F16: torch.float16, GgufType.BF16: torch.bfloat16}
IQ1_SHIFT = 0.125  # The IQ1 types add this to a codebook entry, or subtract it.


def dequantize(rows: Tensor, type: GgufType) -> Tensor:
    """Turns [rows, the bytes of a row] into [rows, columns] of float32."""
    if type in FLOAT_DTYPES:
        return _reinterpret(rows, FLOAT_DTYPES[type]).float()
    _, block_bytes = GGML_QUANT_SIZES[type]
    return _DEQUANTIZERS[type](rows.reshape(-1, block_bytes)).view(len(rows), -1)


# The types with 32 weights in a block.


def _q8_0(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 32], 1)
    return _scale(_float16(scale), codes.view(torch.int8))


def _q4_0(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 16], 1)
    return _float16(scale) * (_unpack(codes, 4, run=16) - 8)


def _q4_1(blocks: Tensor) -> Tensor:
    scale, minimum, codes = blocks.split([2, 2, 16], 1)
    return _float16(scale) * _unpack(codes, 4, run=16) + _float16(minimum)


def _q5_0(blocks: Tensor) -> Tensor:
    scale, high, low = blocks.split([2, 4, 16], 1)
    codes = _unpack(low, 4, run=16) + 16 * _unpack(high, 1)
    return _float16(scale) * (codes - 16)


def _q5_1(blocks: Tensor) -> Tensor:
    scale, minimum, high, low = blocks.split([2, 2, 4, 16], 1)
    codes = _unpack(low, 4, run=16) + 16 * _unpack(high, 1)
    return _float16(scale) * codes + _float16(minimum)


def _iq4_nl(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 16], 1)
    return _float16(scale) * _look_up(GgufType.IQ4_NL, _unpack(codes, 4, run=16))


def _mxfp4(blocks: Tensor) -> Tensor:
    exponent, codes = blocks.split([1, 16], 1)
    # The scale is 2 ** (exponent - 128), since the codebook is doubled. The two smallest scales are denormal.
    exponent = exponent.int()
    scale_bits = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return _reinterpret(scale_bits, torch.float32) * _look_up(GgufType.MXFP4, _unpack(codes, 4, run=16))


# The K-quants have 256 weights in a block, and a small integer scale for each sub-block of 16 or 32.


def _q2_k(blocks: Tensor) -> Tensor:
    packed_scales, codes, scale, min_scale = blocks.split([16, 64, 2, 2], 1)
    scales, minimums = _unpack(packed_scales, 4, run=16).chunk(2, 1)
    return _affine(_float16(scale) * scales, _unpack(codes, 2, run=32), _float16(min_scale) * minimums)


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, low_scales, high_scales, scale = blocks.split([32, 64, 8, 4, 2], 1)
    scales = _unpack(low_scales, 4, run=8) + 16 * _unpack(high_scales, 2, run=4) - 32
    codes = _unpack(low, 2, run=32) + 4 * _unpack(high, 1, run=32) - 4
    return _scale(_float16(scale) * scales, codes)


def _q4_k(blocks: Tensor) -> Tensor:
    header, codes = blocks.split([16, 128], 1)
    scales, minimums = _scales_and_minimums(header)
    return _affine(scales, _unpack(codes, 4, run=32), minimums)


def _q5_k(blocks: Tensor) -> Tensor:
    header, high, low = blocks.split([16, 32, 128], 1)
    scales, minimums = _scales_and_minimums(header)
    return _affine(scales, _unpack(low, 4, run=32) + 16 * _unpack(high, 1, run=32), minimums)


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = _unpack(low, 4, run=64) + 16 * _unpack(high, 2, run=32) - 32
    return _scale(_float16(scale) * scales.view(torch.int8), codes)


def _scales_and_minimums(header: Tensor) -> tuple[Tensor, Tensor]:
    """Decodes the eight 6-bit scales and minimums of Q4_K and Q5_K.

    The first four of each take the low bits of a byte, whose top two bits belong to one of the last four.
    """
    scale, min_scale, scale_bytes, min_bytes, nibbles = header.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scale_bytes & 63, (nibbles & 15) + 16 * (scale_bytes >> 6)], 1)
    minimums = torch.cat([min_bytes & 63, (nibbles >> 4) + 16 * (min_bytes >> 6)], 1)
    return _float16(scale) * scales, _float16(min_scale) * minimums


# The other I-quants have 256 weights in a block too. An index stands for 1, 4 or 8 weights in a codebook.


def _iq4_xs(blocks: Tensor) -> Tensor:
    scale, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], 1)
    scales = _unpack(low_scales, 4) + 16 * _unpack(high_scales, 2) - 32
    return _scale(_float16(scale) * scales, _look_up(GgufType.IQ4_NL, _unpack(codes, 4, run=16)))


def _iq3_s(blocks: Tensor) -> Tensor:
    scale, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], 1)
    magnitudes = _look_up(GgufType.IQ3_S, low + 256 * _unpack(high, 1).int())
    return _scale(_float16(scale) * _odd(_unpack(scales, 4)), magnitudes * _signs(signs))


def _iq3_xxs(blocks: Tensor) -> Tensor:
    scale, indices, words = blocks.split([2, 64, 32], 1)
    scales, signs = _scales_and_signs(words)
    return _scale(_float16(scale) / 4 * scales, _look_up(GgufType.IQ3_XXS, indices) * signs)


def _iq2_s(blocks: Tensor) -> Tensor:
    scale, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], 1)
    magnitudes = _look_up(GgufType.IQ2_S, low + 256 * _unpack(high, 2).int())
    return _scale(_float16(scale) / 8 * _odd(_unpack(scales, 4)), magnitudes * _signs(signs))


def _iq2_xs(blocks: Tensor) -> Tensor:
    scale, words, scales = blocks.split([2, 64, 8], 1)
    words = _reinterpret(words, torch.int16)  # Each has a 9-bit index, and 7 bits of signs.
    values = _look_up(GgufType.IQ2_XS, words & 511) * _signs_with_parity((words >> 9) & 127)
    return _scale(_float16(scale) / 8 * _odd(_unpack(scales, 4)), values)


def _iq2_xxs(blocks: Tensor) -> Tensor:
    scale, sub_blocks = blocks.split([2, 64], 1)
    indices, words = sub_blocks.unflatten(1, (8, 2, 4)).unbind(2)
    scales, signs = _scales_and_signs(words.flatten(1))
    return _scale(_float16(scale) / 8 * scales, _look_up(GgufType.IQ2_XXS, indices) * signs)


def _iq1_s(blocks: Tensor) -> Tensor:
    scale, low, words = blocks.split([2, 32, 16], 1)
    # A sub-block's word has the top 3 bits of its four indices, a 3-bit scale, and the sign of its shift.
    words = _reinterpret(words, torch.int16)
    values = _shifted_entries(low + 256 * _four_fields(words, 3), words < 0)
    return _scale(_float16(scale) * _odd((words >> 12) & 7), values)


def _iq1_m(blocks: Tensor) -> Tensor:
    low, nibbles, words = blocks.split([32, 16, 8], 1)
    nibbles = _unpack(nibbles, 4).int()  # Each has the top 3 bits of an index, and the sign of its shift.
    values = _shifted_entries(low + 256 * (nibbles & 7), nibbles >= 8)
    # Each word has four 3-bit scales, and then a quarter of the bits of the block's scale.
    quarters = words[:, 1::2] >> 4
    scale = quarters[:, 0::2] + 16 * quarters[:, 1::2]
    return _scale(_float16(scale) * _odd(_four_fields(_reinterpret(words, torch.int16), 3)), values)


def _scales_and_signs(words: Tensor) -> tuple[Tensor, Tensor]:
    """Decodes the XXS types' 32-bit words. Each has the signs of a sub-block in 28 bits, and then its scale."""
    words = _reinterpret(words, torch.int32)
    return _odd((words >> 28) & 15), _signs_with_parity(_four_fields(words, 7))


def _shifted_entries(indices: Tensor, is_negative: Tensor) -> Tensor:
    """Returns entries of the IQ1 codebook. `is_negative` has the sign of the shift for each equal part of a block."""
    entries = _look_up(GgufType.IQ1_S, indices).unflatten(1, (is_negative.shape[1], -1))
    shifts = IQ1_SHIFT - 2 * IQ1_SHIFT * is_negative[..., None]
    return torch.flatten(entries + shifts, 1)


def _signs(bits: Tensor) -> Tensor:
    """Returns eight signs for each byte: -1 for a set bit, and 1 for a clear one."""
    return 1 - 2 * _unpack(bits, 1)


def _signs_with_parity(fields: Tensor) -> Tensor:
    """Returns eight signs for each field of 7 bits. The last sign makes the number of negative ones even."""
    parity = fields ^ (fields >> 4)
    parity = parity ^ (parity >> 2)
    parity = (parity ^ (parity >> 1)) & 1
    return _signs((fields + 128 * parity).to(torch.uint8))


def _odd(numbers: Tensor) -> Tensor:
    return 2 * numbers + 1


def _look_up(type: GgufType, indices: Tensor) -> Tensor:
    return F.embedding(indices.int(), _codebook(type, indices.device)).flatten(1)


@cache
def _codebook(type: GgufType, device: torch.device) -> Tensor:
    """Returns [entries, the weights of an entry]."""
    package_class = getattr(quants, type.name)
    if hasattr(package_class, "kvalues"):
        return torch.tensor(package_class.kvalues, dtype=torch.float32, device=device)[:, None]
    package_class.init_grid()
    return torch.tensor(package_class.grid[0, 0], device=device)


# These serve all the types.


def _reinterpret(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes are copied first, because a field of a block need not be aligned."""
    return values.clone(memory_format=torch.contiguous_format).view(dtype)


def _float16(two_bytes: Tensor) -> Tensor:
    return _reinterpret(two_bytes, torch.float16).float()


def _unpack(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """Cuts bytes into fields of `bits` bits, in int8. Each `run` bytes give their lowest fields, then the next ones."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    fields = (packed.unflatten(1, (-1, 1, run)) >> shifts[:, None]) & ((1 << bits) - 1)
    return torch.flatten(fields, 1).view(torch.int8)


def _four_fields(words: Tensor, bits: int) -> Tensor:
    """Returns the four lowest fields of `bits` bits in each word."""
    shifts = torch.arange(0, 4 * bits, bits, dtype=words.dtype, device=words.device)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(1)


def _scale(scales: Tensor, values: Tensor) -> Tensor:
    """Multiplies each sub-block of the values by its scale. `scales` is [blocks, sub-blocks]."""
    return torch.flatten(scales[..., None] * values.unflatten(1, (scales.shape[1], -1)), 1)


def _affine(scales: Tensor, codes: Tensor, minimums: Tensor) -> Tensor:
    """Does what `_scale` does, and subtracts each sub-block's minimum."""
    return torch.flatten(scales[..., None] * codes.unflatten(1, (scales.shape[1], -1)) - minimums[..., None], 1)


_DEQUANTIZERS: dict[GgufType, Callable[[Tensor], Tensor]] = {
    GgufType.Q8_0: _q8_0,
    GgufType.Q4_0: _q4_0,
    GgufType.Q4_1: _q4_1,
    GgufType.Q5_0: _q5_0,
    GgufType.Q5_1: _q5_1,
    GgufType.IQ4_NL: _iq4_nl,
    GgufType.MXFP4: _mxfp4,
    GgufType.Q2_K: _q2_k,
    GgufType.Q3_K: _q3_k,
    GgufType.Q4_K: _q4_k,
    GgufType.Q5_K: _q5_k,
    GgufType.Q6_K: _q6_k,
    GgufType.IQ4_XS: _iq4_xs,
    GgufType.IQ3_S: _iq3_s,
    GgufType.IQ3_XXS: _iq3_xxs,
    GgufType.IQ2_S: _iq2_s,
    GgufType.IQ2_XS: _iq2_xs,
    GgufType.IQ2_XXS: _iq2_xxs,
    GgufType.IQ1_S: _iq1_s,
    GgufType.IQ1_M: _iq1_m,
}
