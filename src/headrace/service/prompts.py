"""Checks prompts against a model. This can take a while, so it happens on the caller's thread and once a prompt."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.errors import ContextError, LoadError, RequestError
from headrace.core.json_input import check_json_size
from headrace.core.pictures import Placement
from headrace.core.tokens import Tokens
from headrace.service.showing import Showing
from headrace.text.chat import render
from headrace.text.conversation import Conversation, Media
from headrace.text.template import Template
from headrace.text.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 4_000_000  # of a prompt that is only counted, and so need not fit the context
MAX_TEXT_CHARACTERS = 12_000_000  # In all of a request's text. A million tokens are about four million characters.


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: Tokens
    boundaries: Sequence[int]  # just after each special token: those open and close the messages of every template
    conversation: Conversation | None = None
    pictures: Sequence[Placement] = ()


class Prompts:
    def __init__(self, folder: Path, vocab_size: int, max_model_len: int) -> None:
        self.tokenizer, self.template = Tokenizer(folder), Template(folder)
        self.vocab_size, self.max_model_len = vocab_size, max_model_len
        self.showing: Showing | None = None  # once the model is loaded, if it has a tower
        if self.tokenizer.size > vocab_size:
            raise LoadError(
                f"the tokenizer in {folder} has {self.tokenizer.size} tokens, and the model only {vocab_size}"
            )

    def raw(self, prompt: str | Iterable[int], framed: bool = True) -> Prompt:
        """Text is tokenised as written, markers included."""
        if isinstance(prompt, str):
            self.check_length(len(prompt), self.max_model_len)
            prompt = self.encode(prompt, framed, self.max_model_len)
        return Prompt(*self._checked(prompt, self.max_model_len))

    def chat(self, conversation: Conversation, only_counted: bool = False) -> Prompt:
        most = max(MAX_COUNTED_TOKENS, self.max_model_len) if only_counted else self.max_model_len
        self.check_length(sum(map(len, _strings_in(conversation))), most)
        # Text that spells markers grows when it is guarded, and a template copies it several times.
        _check_characters(sum(len(self.tokenizer.guard(text)) for text in _strings_in(conversation)))
        arguments = (call.arguments for message in conversation.messages for call in message.calls)
        check_json_size(
            (text.encode(errors="replace") for text in arguments), "the arguments of a request's tool calls"
        )
        rendered = render(conversation, self.template, self.tokenizer)
        if not rendered.media:
            return Prompt(*self._checked(self.encode(rendered.text, False, most), most), conversation)
        if not self.showing:
            raise RequestError("this model takes only text, and no pictures or video", "messages")
        text, pictures = self.showing.lay_out(rendered, most)
        tokens, boundaries = self._checked(self.encode(text, False, most), most)
        return Prompt(tokens, boundaries, conversation, self.showing.place(pictures, tokens))

    def encode(self, text: str, framed: bool, most: int) -> Tokens:
        """Clients use the count in the error to shorten a prompt, so it is exact unless that is far too long."""
        tokens = array("i")
        for piece in self.tokenizer.encode_in_pieces(text, framed=framed):
            if len(tokens) > 2 * most:
                raise ContextError(len(tokens), most, is_exact=False)
            tokens.extend(piece)
        return tokens

    def check_length(self, characters: int, most: int) -> None:
        """Refuses a text by its length alone. One that cannot fit is a ContextError, so that clients shorten it."""
        least_tokens = characters // self.tokenizer.longest_token
        if least_tokens > most:
            raise ContextError(least_tokens, most, is_exact=False)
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
            raise ContextError(len(tokens), most)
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
