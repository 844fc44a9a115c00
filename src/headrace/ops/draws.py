"""Draws as arrays, in the form that every back end samples from."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.core.plan import Draw, SharedOffsets

# These mirror `Draw` and `Edit` in native/kernels/sampling.h.
DRAW = np.dtype(
    [("key", "u8")]
    + [(name, "i4") for name in ("row", "top_k", "first_edit", "edits", "mask")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p")]
)
EDIT = np.dtype([("token", "i4"), ("penalty", "f4"), ("offset", "f4")])
_NO_EDITS = np.zeros(0, EDIT)
MAX_BATCH_EDITS = 1 << 19  # Bounds the memory of one table of edits, at 6 MB and one more draw's.

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_MIX_STEPS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64: shift, then multiplier
_WORD = (1 << 64) - 1


def tabulate(draws: Sequence[tuple[int, Draw]]) -> tuple[NDArray[np.void], NDArray[np.void], NDArray[np.uint8]]:
    """Tables of DRAW and EDIT, and the masks, from draws paired with their rows of the logits. Edits apply in order."""
    records = []
    edits = []
    first_edit = 0
    masks = bytearray()
    for row, draw in draws:
        key = _mix(_mix(draw.seed & _WORD) + (draw.position + 1) * _GOLDEN_GAMMA & _WORD)
        top_k = min(draw.top_k, 2**31 - 1)
        own = _edits(draw)
        mask = len(masks) // 4 if draw.allowed else -1
        records.append((key, row, top_k, first_edit, len(own), mask, draw.temperature, draw.top_p, draw.min_p))
        masks += draw.allowed
        if len(own):
            edits.append(own.view(np.int32))  # NumPy copies plain words much faster than records.
            first_edit += len(own)
    table = np.concatenate(edits).view(EDIT) if edits else _NO_EDITS
    return np.array(records, DRAW), table, np.frombuffer(masks, np.uint8)


def in_batches(draws: Sequence[tuple[int, Draw]]) -> Iterator[Sequence[tuple[int, Draw]]]:
    """Splits draws so that no table of edits grows large. Ordinary draws all stay in one batch."""
    first = 0
    edits = 0
    for index, (_, draw) in enumerate(draws):
        if edits > MAX_BATCH_EDITS:
            yield draws[first:index]
            first = index
            edits = 0
        edits += draw.num_edits
    yield draws[first:]


def offset_arrays(draw: Draw) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The tokens whose logits a draw adds to, and what it adds."""
    if isinstance(draw.offsets, SharedOffsets):
        return draw.offsets.arrays()
    tokens = np.array([token for token, _ in draw.offsets], np.int32)
    return tokens, np.array([offset for _, offset in draw.offsets], np.float32)


def _edits(draw: Draw) -> NDArray[np.void]:
    if not draw.num_edits:
        return _NO_EDITS
    penalised = np.frombuffer(draw.penalised, np.int32)
    tokens, offsets = offset_arrays(draw)
    edits = np.empty(len(penalised) + len(tokens), EDIT)
    penalties = edits[: len(penalised)]
    penalties["token"] = penalised
    penalties["penalty"] = draw.penalty
    penalties["offset"] = 0
    additions = edits[len(penalised) :]
    additions["token"] = tokens
    additions["penalty"] = 1
    additions["offset"] = offsets
    return edits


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
