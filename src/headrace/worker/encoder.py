"""Encodes pictures a moment at a time, so that running streams go on, and keeps their embeddings by content."""

import time
from collections.abc import Generator, Sequence

from torch import Tensor

from headrace.core.pictures import EncodingError, Picture, Shelf
from headrace.models.sight import Tower

TURN_SECONDS = 0.05  # and then the model takes a step


class PictureEncoder:
    def __init__(self, tower: Tower, room: int) -> None:
        """It keeps embeddings of `room` tokens, and no picture has more."""
        self._tower, self.embeddings = tower, Shelf[Tensor](room)
        self._current: tuple[Picture, Generator[None, None, Tensor]] | None = None
        self.encoded = 0

    def __contains__(self, key: object, /) -> bool:
        return key in self.embeddings

    def advance(self, wanted: Sequence[Picture]) -> bool:
        lacking = self.embeddings.want(wanted)
        if self._current and all(picture.key != self._current[0].key for picture in lacking):
            self._current = None
        if not self._current and lacking and self.embeddings.make_room(lacking[0].tokens):
            self._current = lacking[0], self._tower(lacking[0])
        if not self._current:
            return False
        (picture, work), deadline = self._current, time.monotonic() + TURN_SECONDS
        try:
            next(work)
            while time.monotonic() < deadline:
                next(work)
        except StopIteration as done:
            self.embeddings[picture.key], self._current = done.value, None
            self.encoded += 1
        except Exception as error:
            self._current = None
            raise EncodingError(picture) from error
        return True
