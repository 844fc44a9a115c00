"""Encodes a stand-in's weights in any of GGUF's types."""

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize, quantize
from numpy.typing import NDArray

from headrace.ops.gguf_matrix import GgufType

Blocks = NDArray[np.uint8]  # [blocks, the bytes of a block]

# The gguf package cannot quantise to these types. Each has a block's offset of its float16 scale.
SCALE_OFFSETS = {
    **dict.fromkeys([GgufType.Q4_K, GgufType.Q5_K, GgufType.IQ4_NL, GgufType.IQ4_XS, GgufType.IQ3_S], 0),
    **dict.fromkeys([GgufType.IQ3_XXS, GgufType.IQ2_S, GgufType.IQ2_XS, GgufType.IQ2_XXS, GgufType.IQ1_S], 0),
    GgufType.Q2_K: 80,
    GgufType.Q3_K: 108,
    GgufType.Q6_K: 208,
    GgufType.IQ1_M: 48,
}
TYPES_WITH_MINIMUM = (GgufType.Q2_K, GgufType.Q4_K, GgufType.Q5_K)  # A second float16 scales what they subtract.
SAMPLE_BLOCKS = 64


def encode(values: NDArray[np.float32], type: GgufType, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Returns [..., the bytes of a row]. In a type of SCALE_OFFSETS, only the values' standard deviation is kept."""
    if type not in SCALE_OFFSETS:
        return quantize(values, type).view(np.uint8)
    blocks = random_blocks(type, values.size // GGML_QUANT_SIZES[type][0], float(values.std()), rng)
    return blocks.reshape(*values.shape[:-1], -1)


def random_blocks(type: GgufType, count: int, std: float, rng: np.random.Generator) -> Blocks:
    """Returns blocks of random codes, whose weights have about this standard deviation and a mean near 0."""
    blocks = rng.integers(256, size=(count, GGML_QUANT_SIZES[type][1]), dtype=np.uint8)

    def sample(scale: float, minimum: float) -> NDArray[np.float32]:
        first_blocks = blocks[:SAMPLE_BLOCKS]
        _set_scales(first_blocks, type, np.full(len(first_blocks), scale), minimum)
        return dequantize(first_blocks, type)

    minimum = 0.0
    if type in TYPES_WITH_MINIMUM:
        mean = sample(1, 0).mean()
        minimum = float(mean / (mean - sample(1, 1).mean()))
    scale = std / sample(1, minimum).std()
    _set_scales(blocks, type, scale * rng.uniform(0.75, 1.25, count), minimum)
    return blocks


def _set_scales(blocks: Blocks, type: GgufType, scales: NDArray[np.float64], minimum: float) -> None:
    """`minimum` is the second scale as a multiple of the first."""
    halves = blocks[:, SCALE_OFFSETS[type] :].view(np.uint16)
    bits = scales.astype(np.float16).view(np.uint16)
    if type is GgufType.IQ1_M:
        # This type spreads its scale over the top four bits of four words.
        for index in range(4):
            halves[:, index] = (halves[:, index] & 0x0FFF) | ((bits >> 4 * index) << 12)
        return
    halves[:, 0] = bits
    if type in TYPES_WITH_MINIMUM:
        halves[:, 1] = (scales * minimum).astype(np.float16).view(np.uint16)
