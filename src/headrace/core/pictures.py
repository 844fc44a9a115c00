"""A picture as the engine sees it: some positions of a prompt whose embeddings come from the model's tower."""

import hashlib
from array import array
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.core.tokens import TOKEN_BYTES, Tokens


@dataclass(frozen=True, eq=False)
class Picture:
    """What a tower encodes alone: a whole picture, a tile of one, or a pair of a video's frames."""

    key: bytes  # of its content
    # [token rows, token columns, patch rows, patch columns, colours, frames, a patch's pixels]
    patches: NDArray[np.uint8]
    mean: tuple[float, ...]  # this and the next: of each colour, from 0 to 1
    deviation: tuple[float, ...]

    @property
    def tokens(self) -> int:
        return int(self.patches.shape[0] * self.patches.shape[1])


class Placement(NamedTuple):
    start: int
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + self.picture.tokens


class Encoder(Protocol):
    """Turns pictures into embeddings between steps, and keeps the recent ones."""

    def __contains__(self, key: object, /) -> bool: ...

    def advance(self, wanted: Sequence[Picture]) -> bool:
        """Works for a moment on one of these that it lacks, or returns False. Those that it has, it keeps until the
        next call."""


Rows = TypeVar("Rows", bound=Sized)


class Shelf(dict[bytes, Rows]):
    """Pictures' embeddings by key, least recently wanted first, up to `room` tokens."""

    def __init__(self, room: int) -> None:
        self.room, self._wanted = room, set[bytes]()

    def want(self, pictures: Sequence[Picture]) -> list[Picture]:
        """These are kept until the next call. Returns those that it lacks."""
        self._wanted = {picture.key for picture in pictures}
        for key in self._wanted & self.keys():
            self[key] = self.pop(key)
        return [picture for picture in pictures if picture.key not in self]

    def make_room(self, tokens: int) -> bool:
        """Where there is none, there will be once the model has read the pictures that are wanted."""
        free = self.room - sum(map(len, self.values()))
        for key in [key for key in self if key not in self._wanted]:
            if free < tokens:
                free += len(self.pop(key))
        return free >= tokens


class EncodingError(Exception):
    def __init__(self, picture: Picture) -> None:
        super().__init__("a picture could not be encoded")
        self.picture = picture


def cache_keys(tokens: Tokens, placements: Sequence[Placement]) -> Tokens:
    """The tokens as the prefix cache compares them: a picture's are negative numbers that hash its content.

    So is the marker just before it, whose state is the same for every picture. That way, two pictures would have to
    agree in 62 bits before even one wrong position was shared.
    """
    keys = tokens[:] if placements else tokens
    for start, picture in placements:
        words = np.frombuffer(hashlib.shake_128(picture.key).digest(TOKEN_BYTES * (picture.tokens + 1)), "<i4")
        keys[start - 1 : start + picture.tokens] = array("i", (words | np.int32(-(2**31))).tobytes())
    return keys
