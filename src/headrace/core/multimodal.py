"""An image as the engine sees it: some positions of a prompt whose embeddings come from the vision tower."""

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
    """One input of the vision tower: a whole image, a tile of one, or a pair of a video's frames."""

    key: bytes  # A hash of its pixels.
    # Shape: [token rows, token columns, patch rows, patch columns, colours, frames, pixels of a patch].
    patches: NDArray[np.uint8]
    # Each colour is scaled to the range 0 to 1, and then normalised with its mean and standard deviation.
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @property
    def tokens(self) -> int:
        return int(self.patches.shape[0] * self.patches.shape[1])


class ImagePlaceholder(NamedTuple):
    """The run of placeholder tokens in a prompt whose embeddings are an image's."""

    start: int
    image: ImageInput

    @property
    def end(self) -> int:
        return self.start + self.image.tokens


class ImageEncoder(Protocol):
    """Turns images into embeddings between steps, and keeps the recent ones in an encoder cache."""

    def __contains__(self, key: object, /) -> bool: ...

    def advance(self, wanted: Sequence[ImageInput]) -> bool:
        """Works for a moment on one of these images that is not yet encoded, or returns False if it cannot.

        The ones that are encoded stay in the cache until the next call.
        """


Rows = TypeVar("Rows", bound=Sized)


class EncoderCache(dict[bytes, Rows]):
    """Images' embeddings by key, for up to `room` tokens. The least recently wanted are evicted first."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._wanted: set[bytes] = set()

    def want(self, images: Sequence[ImageInput]) -> list[ImageInput]:
        """Protects these images from eviction until the next call. Returns the ones that are not cached."""
        self._wanted = {image.key for image in images}
        for key in self._wanted & self.keys():
            self[key] = self.pop(key)
        return [image for image in images if image.key not in self]

    def make_room(self, tokens: int) -> bool:
        """Evicts until this many tokens fit. If it returns False, they will once the wanted images are prefilled."""
        free = self.room - sum(map(len, self.values()))
        for key in [key for key in self if key not in self._wanted]:
            if free < tokens:
                free += len(self.pop(key))
        return free >= tokens


class EncodingError(Exception):
    def __init__(self, image: ImageInput) -> None:
        super().__init__("an image could not be encoded")
        self.image = image


def cache_keys(tokens: Tokens, placements: Sequence[ImagePlaceholder]) -> Tokens:
    """The tokens as the prefix cache compares them: an image's tokens become negative hashes of its pixels.

    The token just before the image is replaced too, although its state is the same for every image. That way, two
    images would have to agree in 62 bits before even one wrong position was shared.
    """
    keys = tokens[:] if placements else tokens
    for start, image in placements:
        words = np.frombuffer(hashlib.shake_128(image.key).digest(TOKEN_BYTES * (image.tokens + 1)), "<i4")
        negative_words = words | np.int32(-(2**31))  # No token id has the sign bit.
        keys[start - 1 : start + image.tokens] = array("i", negative_words.tobytes())
    return keys
