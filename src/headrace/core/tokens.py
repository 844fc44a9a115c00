"""Token sequences as int32 arrays: a million tokens are 4 MB, and their bytes compare and hash at C speed."""

from array import array
from typing import TypeAlias, overload

Tokens: TypeAlias = "array[int]"
TOKEN_BYTES = 4


class JoinedTokens:
    """A prompt and its growing reply, read as one array. The prompt is never copied, so many replies can share it."""

    __slots__ = ("_prompt", "_reply")

    def __init__(self, prompt: Tokens, reply: Tokens) -> None:
        self._prompt = prompt
        self._reply = reply

    def __len__(self) -> int:
        return len(self._prompt) + len(self._reply)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> Tokens: ...

    def __getitem__(self, index: int | slice) -> "int | Tokens":
        """A slice must have a step of one."""
        boundary = len(self._prompt)
        if isinstance(index, slice):
            start, stop, _ = index.indices(boundary + len(self._reply))
            if stop <= boundary:
                return self._prompt[start:stop]
            return self._prompt[start:] + self._reply[max(0, start - boundary) : stop - boundary]
        if index < 0:
            index += len(self)
        return self._prompt[index] if index < boundary else self._reply[index - boundary]


TokenView: TypeAlias = "Tokens | JoinedTokens"  # For code that only takes lengths, indexes and slices.


def common_prefix_length(a: TokenView, b: TokenView) -> int:
    """How many tokens two sequences share from their start.

    It reads a chunk at a time, so it copies little and stops soon after the first difference.
    """
    chunk = 1 << 14
    limit = min(len(a), len(b))
    for start in range(0, limit, chunk):
        first = a[start : start + chunk].tobytes()
        second = b[start : start + chunk].tobytes()
        if first != second:
            return start + common_length(first, second)
    return limit


def common_length(a: bytes, b: bytes) -> int:
    """How many tokens two sequences, given as bytes, share from their start."""
    low = 0
    high = min(len(a), len(b)) // TOKEN_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if a[low * TOKEN_BYTES : middle * TOKEN_BYTES] == b[low * TOKEN_BYTES : middle * TOKEN_BYTES]:
            low = middle
        else:
            high = middle - 1
    return low
