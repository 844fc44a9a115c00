"""Encodes pictures a moment at a time, so that running streams go on, and keeps their embeddings by content."""

import time
from collections.abc import Generator, Sequence

from torch import Tensor

from headrace.core.pictures import EncodingError, Picture
from headrace.models.sight import Tower

TURN_SECONDS = 0.05  # and then the model takes a step


class PictureEncoder:
    def __init__(self, tower: Tower, room: int) -> None:
        """It keeps embeddings of `room` tokens, and no picture has more."""
        self._tower, self._room = tower, room
        self.embeddings: dict[bytes, Tensor] = {}  # least recently wanted first
        self._current: tuple[Picture, Generator[None, None, Tensor]] | None = None
        self.encoded = 0

    def __contains__(self, key: object, /) -> bool:
        return key in self.embeddings

    def advance(self, wanted: Sequence[Picture]) -> None:
        keys = {picture.key for picture in wanted}
        for key in keys & self.embeddings.keys():
            self.embeddings[key] = self.embeddings.pop(key)
        if self._current and self._current[0].key not in keys:
            self._current = None
        if not self._current and (first := next((p for p in wanted if p.key not in self), None)):
            self._current = (first, self._tower(first)) if self._make_room(first.tokens, keys) else None
        if not self._current:
            return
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

    def _make_room(self, tokens: int, kept: set[bytes]) -> bool:
        """Where there is none, there will be once the model has read the pictures that are kept."""
        free = self._room - sum(map(len, self.embeddings.values()))
        for key in [key for key in self.embeddings if key not in kept]:
            if free < tokens:
                free += len(self.embeddings.pop(key))
        return free >= tokens
