"""Puts a conversation's pictures and videos into its prompt."""

import re
import threading
import time
from collections.abc import Sequence

import numpy as np

from headrace.core.errors import ContextLengthError, LoadError, RequestError
from headrace.core.multimodal import ImageInput, ImagePlaceholder
from headrace.core.tokens import Tokens
from headrace.media.connector import FETCH_SECONDS, MediaConnector
from headrace.models.multimodal import MultimodalProcessor
from headrace.text.chat import RenderedChat
from headrace.text.tokenizer import Tokenizer

MAX_IMAGE_TOKENS = 262_144  # of one request: their pixels are held until it ends
DECODED_AT_ONCE = 4  # a large photograph takes hundreds of megabytes meanwhile


class MultimodalPrompts:
    def __init__(self, sight: MultimodalProcessor, tokenizer: Tokenizer, sources: MediaConnector, room: int) -> None:
        """`room` is the most tokens of one picture that there is memory for."""
        self._sight, self._sources, self._room = sight, sources, room
        self._token = tokenizer.token_id(sight.markers["image"])
        if self._token is None:
            raise LoadError(f"the model has a vision tower, and its tokenizer has no {sight.markers['image']}")
        self._decoding = threading.Semaphore(DECODED_AT_ONCE)

    def expand_placeholders(self, rendered: RenderedChat, most_tokens: int) -> tuple[str, list[ImageInput]]:
        """The text with a token for each position of each picture, and those pictures."""
        markers = self._sight.markers
        if unknown := {media.kind for media in rendered.media} - markers.keys():
            raise RequestError(f"this model takes no {min(unknown)}", "messages")
        pieces = re.split(f"({'|'.join(map(re.escape, markers.values()))})", rendered.text)
        if pieces[1::2] != [markers[media.kind] for media in rendered.media]:
            raise RequestError("the model's chat template has no place for a picture in such a message", "messages")
        images: list[ImageInput] = []
        tokens, patience = 0, float(FETCH_SECONDS)
        for number, media in enumerate(rendered.media, 1):
            try:
                deadline = time.monotonic() + patience
                data = self._sources.read(media.url, deadline)
                patience, pieces[2 * number - 1] = deadline - time.monotonic(), ""
                with self._decoding:
                    for part in self._sight.expand_placeholder(media.kind, data):
                        if isinstance(part, ImageInput):
                            images.append(part)
                            self._check(part, tokens := tokens + part.tokens, most_tokens)
                        pieces[2 * number - 1] += part if isinstance(part, str) else markers["image"] * part.tokens
            except ContextLengthError:
                raise
            except RequestError as error:
                place = f"{media.kind} {number} of {len(rendered.media)}"
                raise RequestError(f"cannot use {place}: {error}", "messages", "invalid_image") from error
        return "".join(pieces), images

    def locate_images(self, images: Sequence[ImageInput], tokens: Tokens) -> list[ImagePlaceholder]:
        positions = np.flatnonzero(np.frombuffer(tokens, np.int32) == self._token)
        firsts = np.cumsum([0, *(image.tokens for image in images)])
        return [ImagePlaceholder(int(positions[first]), image) for first, image in zip(firsts, images, strict=False)]

    def _check(self, image: ImageInput, tokens: int, most_tokens: int) -> None:
        if tokens > most_tokens:
            raise ContextLengthError(tokens, most_tokens, is_exact=False)
        if tokens > MAX_IMAGE_TOKENS:
            raise RequestError(f"a request's pictures may take {MAX_IMAGE_TOKENS:,} tokens together")
        if image.tokens > self._room:
            raise RequestError(f"it takes {image.tokens:,} tokens, and --memory leaves room for {self._room:,}")
