"""Checks prompts against a model. This can take a while, so it happens on the caller's thread and once a prompt."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from headrace.core.errors import ContextError, LoadError, RequestError
from headrace.core.pictures import Placement
from headrace.core.tokens import Tokens
from headrace.service.showing import Showing
from headrace.text.chat import render
from headrace.text.conversation import Conversation
from headrace.text.template import Template
from headrace.text.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 4_000_000  # of a prompt that is only counted, and so need not fit the context
# Tokenising takes a second for every few megabytes. A text with this many characters for each token that it may have
# is first counted a piece at a time, so that one which is far too long is refused without most of that.
DOUBTFUL_CHARACTERS, PIECE_CHARACTERS = 8, 1 << 16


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
        tokens = self.encode(prompt, framed, self.max_model_len) if isinstance(prompt, str) else prompt
        return Prompt(*self._checked(tokens, self.max_model_len))

    def chat(self, conversation: Conversation, only_counted: bool = False) -> Prompt:
        most = max(MAX_COUNTED_TOKENS, self.max_model_len) if only_counted else self.max_model_len
        parts = (part for message in conversation.messages for part in message.content)
        self._refuse_if_hopeless(sum(len(part) for part in parts if isinstance(part, str)), most)
        rendered = render(conversation, self.template, self.tokenizer)
        if not rendered.media:
            return Prompt(*self._checked(self.encode(rendered.text, False, most), most), conversation)
        if not self.showing:
            raise RequestError("this model takes only text, and no pictures or video", "messages")
        text, pictures = self.showing.lay_out(rendered, most)
        tokens, boundaries = self._checked(self.encode(text, False, most), most)
        return Prompt(tokens, boundaries, conversation, self.showing.place(pictures, tokens))

    def encode(self, text: str, framed: bool, most: int) -> list[int]:
        self._refuse_if_hopeless(len(text), most)
        count = 0
        for start in range(0, len(text) if len(text) > DOUBTFUL_CHARACTERS * most else 0, PIECE_CHARACTERS):
            # A cut adds a few tokens at most.
            count += len(self.tokenizer.encode(text[start : start + PIECE_CHARACTERS])) - 64
            if count > most:
                raise ContextError(count, most, is_exact=False)
        return self.tokenizer.encode(text, framed=framed)

    def token_ids(self, tokens: Iterable[int], field: str) -> Tokens:
        allowed = f"token ids run from 0 to {self.vocab_size - 1}"
        try:
            ids = array("i", iter(tokens))
        except (TypeError, OverflowError) as error:
            raise RequestError(f"{field} holds something that is not a token id; {allowed}", field) from error
        values = np.frombuffer(ids, np.int32)
        if len(strays := values[(values < 0) | (values >= self.vocab_size)]):
            raise RequestError(f"{field} holds {strays[0]}; {allowed}", field)
        return ids

    def _refuse_if_hopeless(self, characters: int, most: int) -> None:
        if (least := characters // self.tokenizer.longest_token) > most:
            raise ContextError(least, most, is_exact=False)

    def _checked(self, prompt: Iterable[int], most: int) -> tuple[Tokens, Tokens]:
        """The tokens, and their boundaries."""
        if not (tokens := self.token_ids(prompt, "prompt")):
            raise RequestError("the prompt must not be empty", "prompt")
        if len(tokens) > most:
            raise ContextError(len(tokens), most)
        is_special = np.isin(np.frombuffer(tokens, np.int32), list(self.tokenizer.special_tokens))
        return tokens, array("i", (np.flatnonzero(is_special) + 1).tolist())
