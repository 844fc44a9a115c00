"""Keeps a reply's thought within its budget, and its answer within a grammar."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headrace.core.errors import RequestError
from headrace.core.request import Rules
from headrace.core.sizes import round_up
from headrace.text.tokenizer import Tokenizer

KEPT_GRAMMARS = 32
_LIMITS = LLParserLimits(verbose_errors=False)  # the verbose ones quote the reply


class Guides:
    """One model's. The vocabulary is indexed when the first grammar needs it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self.tokenizer, self._size, self.end_tokens = tokenizer, vocab_size, end_tokens
        self._indexing = threading.Lock()
        self.compile = lru_cache(KEPT_GRAMMARS)(self._compile_anew)

    def choose(self, grammars: Sequence[str]) -> str | None:
        """The first of them that can be compiled."""
        for grammar in grammars:
            if not (matcher := self.compile(grammar)).is_error():
                return grammar
        if grammars:
            raise RequestError(f"the output's format cannot be enforced: {_cause(matcher)}", "response_format")
        return None

    def only(self, tokens: Collection[int], inverted: bool = False) -> bytes:
        bits = np.full(round_up(self._size, 32), inverted)
        bits[list(tokens)] = not inverted
        return np.packbits(bits, bitorder="little").tobytes()

    @cached_property
    def all_but_the_end(self) -> bytes:
        return self.only(self.end_tokens, inverted=True)

    def _compile_anew(self, grammar: str) -> LLMatcher:
        if not self.end_tokens:
            raise RequestError("this model has no token that ends a reply, so no format can be enforced")
        with self._indexing:
            vocabulary = self._vocabulary
        try:
            matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
        except UnicodeError as error:
            raise RequestError("the output's format is not valid Unicode", "response_format") from error
        matcher.compute_bitmask()  # some faults show only now
        return matcher

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return LLTokenizer(self.tokenizer.source, n_vocab=self._size, eos_token=sorted(self.end_tokens))


@dataclass(frozen=True)
class _Place:
    thinking: bool
    length: int = 0  # of the reply


class ReplyGuide:
    """Its masks depend only on the reply's tokens, so drafts, the cache and preemption cannot change them."""

    def __init__(self, guides: Guides, rules: Rules) -> None:
        self.rules, self._guides, self._budget = rules, guides, rules.budget
        self._grammar = guides.compile(rules.grammar) if rules.grammar else None  # shared, so copied before use
        self._open, self._close = guides.tokenizer.thought_markers if rules.is_chat else (None, None)
        self._place, self._has_ended = _Place(rules.thinking), False

    @property
    def failure(self) -> str:
        is_broken = self._grammar and self._matcher.is_error()
        return f"the output's format could not be enforced: {_cause(self._matcher)}" if is_broken else ""

    def allowed(self, drafts: Sequence[int]) -> bytes:
        place, answer = self._after(drafts)
        if place.thinking:
            if self._budget is not None and self._close is not None and place.length >= self._budget:
                return self._guides.only([self._close])
            return self._guides.all_but_the_end if self._grammar else b""
        if not self._grammar:
            return b""
        if self._has_ended or any(token in self._guides.end_tokens for token in answer):
            return self._guides.only(self._guides.end_tokens)
        consumed = self._matcher.try_consume_tokens(answer) if answer else 0
        # No token is ever drawn after a draft that the grammar forbids.
        mask = bytearray(self._matcher.compute_bitmask() if consumed == len(answer) else b"")
        if consumed:
            self._matcher.rollback(consumed)
        if place.length == 0 and self._open is not None:
            mask[self._open // 8] |= 1 << self._open % 8
        return bytes(mask)

    def note(self, token: int) -> None:
        self._place, answer = self._after([token])
        self._has_ended |= bool(answer) and token in self._guides.end_tokens
        if self._grammar and answer and not self._has_ended:
            self._matcher.consume_token(token)

    @cached_property
    def _matcher(self) -> LLMatcher:
        assert self._grammar
        return self._grammar.deep_copy()

    def _after(self, tokens: Sequence[int]) -> tuple[_Place, list[int]]:
        """Where the reply would stand after these, and those of them that are its answer."""
        thinking, answer = self._place.thinking, []
        for length, token in enumerate(tokens, self._place.length):
            if thinking or (length == 0 and token == self._open):
                thinking = token != self._close
            else:
                answer.append(token)
        return _Place(thinking, self._place.length + len(tokens)), answer


def _cause(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:300]
