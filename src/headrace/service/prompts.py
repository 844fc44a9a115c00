"""Checks prompts against a model. This can take a while, so it happens on the caller's thread and once a prompt."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.errors import LoadError, RequestError
from headrace.core.tokens import Tokens
from headrace.text.chat import ChatTemplate, Message
from headrace.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    boundaries: Sequence[int]  # just after each special token: those open and close the messages of every template
    is_chat: bool


class Prompts:
    def __init__(self, folder: Path, vocab_size: int, max_model_len: int) -> None:
        self.tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(folder, self.tokenizer)
        self.vocab_size, self.max_model_len = vocab_size, max_model_len
        if self.tokenizer.size > vocab_size:
            raise LoadError(
                f"the tokenizer in {folder} has {self.tokenizer.size} tokens, and the model only {vocab_size}"
            )

    def raw(self, prompt: str | Iterable[int], framed: bool = True) -> Prompt:
        """Text is tokenised as written, markers included."""
        return self._checked(self._encode(prompt, framed) if isinstance(prompt, str) else prompt, is_chat=False)

    def chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> Prompt:
        return self._checked(self._encode(self.template.render(messages, variables), framed=False), is_chat=True)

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

    def too_long(self, size: str) -> RequestError:
        message = f"This model's maximum context length is {self.max_model_len} tokens, but the prompt has {size}"
        return RequestError(message, "prompt", "context_length_exceeded")

    def _encode(self, text: str, framed: bool) -> list[int]:
        # A text that cannot possibly fit is refused without the seconds that tokenising it would take.
        if len(text) > self.max_model_len * self.tokenizer.longest_token:
            raise self.too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, framed=framed)

    def _checked(self, prompt: Iterable[int], is_chat: bool) -> Prompt:
        if not (tokens := self.token_ids(prompt, "prompt")):
            raise RequestError("the prompt must not be empty", "prompt")
        if len(tokens) > self.max_model_len:
            raise self.too_long(f"{len(tokens)} tokens")
        is_special = np.isin(np.frombuffer(tokens, np.int32), list(self.tokenizer.special_tokens))
        return Prompt(tokens, array("i", (np.flatnonzero(is_special) + 1).tolist()), is_chat)
