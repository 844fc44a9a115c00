"""Runs the vision tower in short time slices between steps, so that decoding requests keep getting tokens."""

import time
from collections.abc import Generator, Sequence

from torch import Tensor

from headrace.core.multimodal import EncoderCache, EncodingError, ImageInput
from headrace.models.multimodal import VisionTower

TURN_SECONDS = 0.05  # The vision tower runs for about this long before the language model gets its next step.


class VisionEncoder:
    """Encodes one image at a time, and keeps the embeddings in an encoder cache whose keys hash the images' content."""

    def __init__(self, tower: VisionTower, embeddings: EncoderCache[Tensor]) -> None:
        """No single image may have more tokens than the cache has room for."""
        self._tower = tower
        self.embeddings = embeddings
        # The image that is being encoded, and the tower's generator for it, which yields wherever it can pause.
        self._current: tuple[ImageInput, Generator[None, None, Tensor]] | None = None
        self.encoded = 0  # The number of images that have been encoded so far.

    def __contains__(self, key: object, /) -> bool:
        return key in self.embeddings

    def advance(self, wanted: Sequence[ImageInput]) -> bool:
        """Spends one time slice on a wanted image that is not cached. Returns False if there was nothing to do."""
        missing = self.embeddings.want(wanted)
        if self._current and all(image.key != self._current[0].key for image in missing):
            self._current = None  # No request needs the half-encoded image any more.
        if not self._current and missing and self.embeddings.make_room(missing[0].tokens):
            self._current = missing[0], self._tower(missing[0])
        if not self._current:
            return False

        image, encoding = self._current
        deadline = time.monotonic() + TURN_SECONDS
        try:
            next(encoding)
            while time.monotonic() < deadline:
                next(encoding)
        except StopIteration as finished:
            self.embeddings[image.key] = finished.value
            self._current = None
            self.encoded += 1
        except Exception as error:
            self._current = None
            raise EncodingError(image) from error
        return True
