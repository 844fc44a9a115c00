"""Log-probabilities in flat buffers. An entry takes 8 bytes here, and over 100 as Python objects."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

from headrace.core.plan import TokenLogprobs


@dataclass(frozen=True, eq=False, repr=False)
class FlatLogprobs(Sequence[TokenLogprobs]):
    """A read-only list. Each position has an entry for its own token, followed by one for each of its top tokens.

    The fields are plain bytes, so that it crosses a message as it is.
    """

    token_ids: bytes = b""  # int32, for each entry.
    logprobs: bytes = b""  # float32, for each entry.
    ends: bytes = b""  # int32, for each position: the index just after its last entry.

    def __len__(self) -> int:
        return len(memoryview(self.ends).cast("i"))

    @overload
    def __getitem__(self, index: int) -> TokenLogprobs: ...

    @overload
    def __getitem__(self, index: slice) -> list[TokenLogprobs]: ...

    def __getitem__(self, index: int | slice) -> TokenLogprobs | list[TokenLogprobs]:
        positions = range(len(self))
        if isinstance(index, slice):
            return list(self._read(positions[index]))
        return next(self._read([positions[index]]))

    def __iter__(self) -> Iterator[TokenLogprobs]:
        return self._read(range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FlatLogprobs | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(own == theirs for own, theirs in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<FlatLogprobs of {len(self)} positions>"

    def _read(self, positions: Iterable[int]) -> Iterator[TokenLogprobs]:
        token_ids = memoryview(self.token_ids).cast("i")
        logprobs = memoryview(self.logprobs).cast("f")
        ends = memoryview(self.ends).cast("i")
        for position in positions:
            start = ends[position - 1] if position else 0
            top = slice(start + 1, ends[position])
            top_entries = tuple(zip(token_ids[top], logprobs[top], strict=True))
            yield TokenLogprobs(token_ids[start], logprobs[start], top_entries)


class FlatLogprobsBuilder:
    """Collects positions in order. Values are kept as float32, which is what the model computes them in."""

    def __init__(self) -> None:
        self._token_ids = array("i")
        self._logprobs = array("f")
        self._ends = array("i")

    def __len__(self) -> int:
        return len(self._ends)

    def extend(self, positions: Iterable[TokenLogprobs]) -> None:
        for position in positions:
            for token, logprob in ((position.token, position.logprob), *position.top):
                self._token_ids.append(token)
                self._logprobs.append(logprob)
            self._ends.append(len(self._token_ids))

    def take(self) -> FlatLogprobs:
        """Returns all that has been collected, and frees the builder's own copy."""
        flat = FlatLogprobs(self._token_ids.tobytes(), self._logprobs.tobytes(), self._ends.tobytes())
        del self._token_ids[:], self._logprobs[:], self._ends[:]
        return flat


NO_LOGPROBS = FlatLogprobs()
