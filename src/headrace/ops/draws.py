"""Draws as arrays, in the form that every back end samples from."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.core.plan import Draw

# These mirror `Draw` and `Edit` in native/kernels/sampling.h.
DRAW = np.dtype(
    [("key", "u8")]
    + [(name, "i4") for name in ("row", "top_k", "first_edit", "edits", "mask")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p")]
)
EDIT = np.dtype([("token", "i4"), ("penalty", "f4"), ("offset", "f4")])
_NO_EDITS = np.zeros(0, EDIT)

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MIX_STEPS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64: shift, then multiplier
_WORD = (1 << 64) - 1


def tabulate(draws: Sequence[tuple[int, Draw]]) -> tuple[NDArray[np.void], NDArray[np.void], NDArray[np.uint8]]:
    """Tables of DRAW and EDIT, and the masks, from draws paired with their rows of the logits. Edits apply in order."""
    records, edits, first_edit, masks = [], [_NO_EDITS], 0, bytearray()
    for row, draw in draws:
        key = _mix(_mix(draw.seed & _WORD) + (draw.position + 1) * _GOLDEN_GAMMA & _WORD)
        top_k, count = min(draw.top_k, 2**31 - 1), len(draw.penalised) // 4 + len(draw.offsets)
        mask = len(masks) // 4 if draw.allowed else -1
        records.append((key, row, top_k, first_edit, count, mask, draw.temperature, draw.top_p, draw.min_p))
        masks += draw.allowed
        if count:
            penalties = np.zeros(len(draw.penalised) // 4, EDIT)
            penalties["token"], penalties["penalty"] = np.frombuffer(draw.penalised, np.int32), draw.penalty
            edits += penalties, np.array([(token, 1.0, offset) for token, offset in draw.offsets], EDIT)
            first_edit += count
    return np.array(records, DRAW), np.concatenate(edits) if first_edit else _NO_EDITS, np.frombuffer(masks, np.uint8)


def uniforms(key: int, count: int) -> NDArray[np.float64]:
    """Each token's noise, strictly between 0 and 1. The hash is of 32 bits, which vector units multiply quickly."""
    z = np.arange(count, dtype=np.uint32) + np.uint32(key & 0xFFFFFFFF)
    z = (z ^ z >> 17) * 0xED5AD4BB + np.uint32(key >> 32)
    z = (z ^ z >> 11) * 0xAC4C1B51
    z = (z ^ z >> 15) * 0x31848BAB
    return ((z ^ z >> 14).astype(np.float64) + 0.5) * 2.0**-32


def _mix(word: int) -> int:
    for shift, multiplier in _MIX_STEPS:
        word = (word ^ word >> shift) * multiplier & _WORD
    return word
