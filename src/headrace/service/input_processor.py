"""Checks prompts against a model. This can take a while, so it happens on the caller's thread and once a prompt."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.errors import ContextLengthError, LoadError, RequestError
from headrace.core.json_input import check_json_size
from headrace.core.multimodal import ImagePlaceholder
from headrace.core.tokens import Tokens
from headrace.service.multimodal_prompts import MultimodalPrompts
from headrace.text.chat import render_chat
from headrace.text.conversation import Conversation, Media
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 4_000_000  # of a prompt that is only counted, and so need not fit the context
MAX_TEXT_CHARACTERS = 12_000_000  # In all of a request's text. A million tokens are about four million characters.


@dataclass(frozen=True, eq=False)
class TokenizedPrompt:
    tokens: Tokens
    message_ends: Sequence[int]  # just after each special token: those open and close the messages of every template
    conversation: Conversation | None = None
    images: Sequence[ImagePlaceholder] = ()


class InputProcessor:
    def __init__(self, folder: Path, vocab_size: int, max_model_len: int) -> None:
        self.tokenizer, self.template = Tokenizer(folder), ChatTemplate(folder)
        self.vocab_size, self.max_model_len = vocab_size, max_model_len
        self.multimodal: MultimodalPrompts | None = None  # once the model is loaded, if it has a tower
        if self.tokenizer.size > vocab_size:
            raise LoadError(
                f"the tokenizer in {folder} has {self.tokenizer.size} tokens, and the model only {vocab_size}"
            )

    def raw(self, prompt: str | Iterable[int], add_special_tokens: bool = True) -> TokenizedPrompt:
        """Text is tokenised as written, markers included."""
        if isinstance(prompt, str):
            self.check_length(len(prompt), self.max_model_len)
            prompt = self.encode(prompt, add_special_tokens, self.max_model_len)
        return TokenizedPrompt(*self._checked(prompt, self.max_model_len))

    def chat(self, conversation: Conversation, count_only: bool = False) -> TokenizedPrompt:
        most = max(MAX_COUNTED_TOKENS, self.max_model_len) if count_only else self.max_model_len
        self.check_length(sum(map(len, _strings_in(conversation))), most)
        # Text that spells markers grows when it is guarded, and a template copies it several times.
        _check_characters(sum(len(self.tokenizer.escape_special_tokens(text)) for text in _strings_in(conversation)))
        arguments = (call.arguments for message in conversation.messages for call in message.tool_calls)
        check_json_size(
            (text.encode(errors="replace") for text in arguments), "the arguments of a request's tool calls"
        )
        rendered = render_chat(conversation, self.template, self.tokenizer)
        if not rendered.media:
            return TokenizedPrompt(*self._checked(self.encode(rendered.text, False, most), most), conversation)
        if not self.multimodal:
            raise RequestError("this model takes only text, and no pictures or video", "messages")
        text, images = self.multimodal.expand_placeholders(rendered, most)
        tokens, boundaries = self._checked(self.encode(text, False, most), most)
        return TokenizedPrompt(tokens, boundaries, conversation, self.multimodal.locate_images(images, tokens))

    def encode(self, text: str, add_special_tokens: bool, most: int) -> Tokens:
        """Clients use the count in the error to shorten a prompt, so it is exact unless that is far too long."""
        tokens = array("i")
        for piece in self.tokenizer.encode_in_pieces(text, add_special_tokens=add_special_tokens):
            if len(tokens) > 2 * most:
                raise ContextLengthError(len(tokens), most, is_exact=False)
            tokens.extend(piece)
        return tokens

    def check_length(self, characters: int, most: int) -> None:
        """Refuses a text by its length alone. One that cannot fit is a ContextError, so that clients shorten it."""
        least_tokens = characters // self.tokenizer.max_token_length
        if least_tokens > most:
            raise ContextLengthError(least_tokens, most, is_exact=False)
        _check_characters(characters)

    def token_ids(self, tokens: Iterable[int], field: str) -> Tokens:
        allowed = f"token ids run from 0 to {self.vocab_size - 1}"
        try:
            ids = array("i", tokens if isinstance(tokens, array) else iter(tokens))
        except (TypeError, OverflowError) as error:
            raise RequestError(f"{field} holds something that is not a token id; {allowed}", field) from error
        values = np.frombuffer(ids, np.int32)
        if len(strays := values[(values < 0) | (values >= self.vocab_size)]):
            raise RequestError(f"{field} holds {strays[0]}; {allowed}", field)
        return ids

    def _checked(self, prompt: Iterable[int], most: int) -> tuple[Tokens, Tokens]:
        """The tokens, and their boundaries."""
        if not (tokens := self.token_ids(prompt, "prompt")):
            raise RequestError("the prompt must not be empty", "prompt")
        if len(tokens) > most:
            raise ContextLengthError(len(tokens), most)
        is_special = np.isin(np.frombuffer(tokens, np.int32), list(self.tokenizer.special_tokens))
        return tokens, array("i", (np.flatnonzero(is_special).astype(np.int32) + 1).tobytes())


def _check_characters(count: int) -> None:
    if count > MAX_TEXT_CHARACTERS:
        message = f"the request's text may have at most {MAX_TEXT_CHARACTERS:,} characters"
        raise RequestError(message, "prompt", "context_length_exceeded")


def _strings_in(value: Any) -> Iterator[str]:
    """All that a template may write of a conversation. An image's URL is not part of the text."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings_in([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                yield from _strings_in(item)
    elif is_dataclass(value) and not isinstance(value, Media):
        yield from _strings_in(list(vars(value).values()))
