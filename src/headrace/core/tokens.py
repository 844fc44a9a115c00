"""Token sequences as int32 arrays: a million tokens are 4 MB, and their bytes compare and hash at C speed."""

from array import array
from typing import TypeAlias

Tokens: TypeAlias = "array[int]"
TOKEN_BYTES = 4


def common_length(a: bytes, b: bytes) -> int:
    """How many tokens two sequences, given as bytes, share from their start."""
    low, high = 0, min(len(a), len(b)) // TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if a[low * TOKEN_BYTES : middle * TOKEN_BYTES] == b[low * TOKEN_BYTES : middle * TOKEN_BYTES]:
            low = middle
        else:
            high = middle - 1
    return low
