"""Encodes pictures a moment at a time, so that running streams go on, and keeps their embeddings by content."""

import time
from collections.abc import Generator, Sequence

from torch import Tensor

from headrace.core.multimodal import EncoderCache, EncodingError, ImageInput
from headrace.models.multimodal import VisionTower

TURN_SECONDS = 0.05  # and then the model takes a step


class VisionEncoder:
    def __init__(self, tower: VisionTower, room: int) -> None:
        """It keeps embeddings of `room` tokens, and no picture has more."""
        self._tower, self.embeddings = tower, EncoderCache[Tensor](room)
        self._current: tuple[ImageInput, Generator[None, None, Tensor]] | None = None
        self.encoded = 0

    def __contains__(self, key: object, /) -> bool:
        return key in self.embeddings

    def advance(self, wanted: Sequence[ImageInput]) -> bool:
        lacking = self.embeddings.want(wanted)
        if self._current and all(image.key != self._current[0].key for image in lacking):
            self._current = None
        if not self._current and lacking and self.embeddings.make_room(lacking[0].tokens):
            self._current = lacking[0], self._tower(lacking[0])
        if not self._current:
            return False
        (image, work), deadline = self._current, time.monotonic() + TURN_SECONDS
        try:
            next(work)
            while time.monotonic() < deadline:
                next(work)
        except StopIteration as done:
            self.embeddings[image.key], self._current = done.value, None
            self.encoded += 1
        except Exception as error:
            self._current = None
            raise EncodingError(image) from error
        return True
