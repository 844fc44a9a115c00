"""Fetches a conversation's images and videos, and expands their placeholders in its prompt."""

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

MAX_IMAGE_TOKENS_PER_REQUEST = 262_144  # A request's pixels stay in memory until it ends.
MAX_CONCURRENT_DECODES = 4  # Decoding a large photograph takes hundreds of megabytes.


class MultimodalPrompts:
    """Prepares the prompts of requests that have images or video.

    `encoder_cache_tokens` is the size of the encoder cache, which an image's embeddings must fit in.
    """

    def __init__(
        self, processor: MultimodalProcessor, tokenizer: Tokenizer, connector: MediaConnector, encoder_cache_tokens: int
    ) -> None:
        self._processor = processor
        self._connector = connector
        self._encoder_cache_tokens = encoder_cache_tokens
        self._pad_token_ids = []
        for token in processor.pad_tokens.values():
            token_id = tokenizer.token_id(token)
            if token_id is None:
                raise LoadError(f"the model has a vision tower, and its tokenizer has no {token}")
            self._pad_token_ids.append(token_id)
        self._decode_permits = threading.Semaphore(MAX_CONCURRENT_DECODES)

    def expand_placeholders(self, rendered: RenderedChat, max_tokens: int) -> tuple[str, list[ImageInput]]:
        """Returns the prompt's text, with one image token for each embedding of each image, and those images.

        It stops decoding as soon as the images alone take more than `max_tokens`.
        """
        texts = self._split_at_placeholders(rendered)
        pieces = [texts[0]]
        images: list[ImageInput] = []
        num_image_tokens = 0
        fetch_seconds_left = float(FETCH_SECONDS)  # All URLs share this time. Decoding does not count against it.
        for number, media in enumerate(rendered.media, 1):
            try:
                deadline = time.monotonic() + fetch_seconds_left
                data = self._connector.read(media.url, deadline)
                fetch_seconds_left = deadline - time.monotonic()
                with self._decode_permits:
                    for item in self._processor.expand_placeholder(media.kind, data):
                        if isinstance(item, str):
                            pieces.append(item)
                            continue
                        num_image_tokens += item.tokens
                        self._check_limits(item, num_image_tokens, max_tokens)
                        images.append(item)
                        pieces.append(self._processor.pad_tokens[media.kind] * item.tokens)
            except ContextLengthError:
                raise
            except RequestError as error:
                which = f"{media.kind} {number} of {len(rendered.media)}"
                raise RequestError(f"cannot use {which}: {error}", "messages", "invalid_image") from error
            pieces.append(texts[number])
        return "".join(pieces), images

    def locate_images(self, images: Sequence[ImageInput], tokens: Tokens) -> list[ImagePlaceholder]:
        """Finds where each image starts, once the text from `expand_placeholders` has been tokenized."""
        image_positions = np.flatnonzero(np.isin(np.frombuffer(tokens, np.int32), self._pad_token_ids))
        placeholders = []
        num_earlier_tokens = 0
        for image in images:
            placeholders.append(ImagePlaceholder(int(image_positions[num_earlier_tokens]), image))
            num_earlier_tokens += image.tokens
        return placeholders

    def _split_at_placeholders(self, rendered: RenderedChat) -> list[str]:
        """Returns the texts around the placeholders, having checked that each image and video has its placeholder."""
        placeholders = self._processor.placeholders
        unsupported = {media.kind for media in rendered.media} - placeholders.keys()
        if unsupported:
            raise RequestError(f"this model takes no {min(unsupported)}", "messages")
        pattern = "|".join(re.escape(placeholder) for placeholder in placeholders.values())
        texts_and_placeholders = re.split(f"({pattern})", rendered.text)
        if texts_and_placeholders[1::2] != [placeholders[media.kind] for media in rendered.media]:
            raise RequestError("the model's chat template has no place for an image in such a message", "messages")
        return texts_and_placeholders[::2]

    def _check_limits(self, image: ImageInput, num_image_tokens: int, max_tokens: int) -> None:
        """`num_image_tokens` counts this image and the request's earlier ones."""
        if num_image_tokens > max_tokens:
            raise ContextLengthError(num_image_tokens, max_tokens, is_exact=False)
        if num_image_tokens > MAX_IMAGE_TOKENS_PER_REQUEST:
            raise RequestError(f"a request's images may take {MAX_IMAGE_TOKENS_PER_REQUEST:,} tokens together")
        if image.tokens > self._encoder_cache_tokens:
            raise RequestError(
                f"it takes {image.tokens:,} tokens, and --memory leaves room for {self._encoder_cache_tokens:,}"
            )
