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
class ImageInput:
    """What a tower encodes alone: a whole picture, a tile of one, or a pair of a video's frames."""

    key: bytes  # of its content
    # [token rows, token columns, patch rows, patch columns, colours, frames, a patch's pixels]
    patches: NDArray[np.uint8]
    mean: tuple[float, ...]  # this and the next: of each colour, from 0 to 1
    deviation: tuple[float, ...]

    @property
    def tokens(self) -> int:
        return int(self.patches.shape[0] * self.patches.shape[1])


class ImagePlaceholder(NamedTuple):
    start: int
    image: ImageInput

    @property
    def end(self) -> int:
        return self.start + self.image.tokens


class ImageEncoder(Protocol):
    """Turns pictures into embeddings between steps, and keeps the recent ones."""

    def __contains__(self, key: object, /) -> bool: ...

    def advance(self, wanted: Sequence[ImageInput]) -> bool:
        """Works for a moment on one of these that it lacks, or returns False. Those that it has, it keeps until the
        next call."""


Rows = TypeVar("Rows", bound=Sized)


class EncoderCache(dict[bytes, Rows]):
    """Pictures' embeddings by key, least recently wanted first, up to `room` tokens."""

    def __init__(self, room: int) -> None:
        self.room, self._wanted = room, set[bytes]()

    def want(self, images: Sequence[ImageInput]) -> list[ImageInput]:
        """These are kept until the next call. Returns those that it lacks."""
        self._wanted = {image.key for image in images}
        for key in self._wanted & self.keys():
            self[key] = self.pop(key)
        return [image for image in images if image.key not in self]

    def make_room(self, tokens: int) -> bool:
        """Where there is none, there will be once the model has read the pictures that are wanted."""
        free = self.room - sum(map(len, self.values()))
        for key in [key for key in self if key not in self._wanted]:
            if free < tokens:
                free += len(self.pop(key))
        return free >= tokens


class EncodingError(Exception):
    def __init__(self, image: ImageInput) -> None:
        super().__init__("a picture could not be encoded")
        self.image = image


def cache_keys(tokens: Tokens, placements: Sequence[ImagePlaceholder]) -> Tokens:
    """The tokens as the prefix cache compares them: a picture's are negative numbers that hash its content.

    So is the marker just before it, whose state is the same for every picture. That way, two pictures would have to
    agree in 62 bits before even one wrong position was shared.
    """
    keys = tokens[:] if placements else tokens
    for start, image in placements:
        words = np.frombuffer(hashlib.shake_128(image.key).digest(TOKEN_BYTES * (image.tokens + 1)), "<i4")
        keys[start - 1 : start + image.tokens] = array("i", (words | np.int32(-(2**31))).tobytes())
    return keys
