"""Follows answers through a compiled grammar, on a thread that belongs to the grammar.

A mask usually takes microseconds, but it can take seconds, and no test beforehand tells which. llguidance releases the
GIL meanwhile, so the engine can leave a slow mask to finish and go on with other requests.

All copies of an llguidance matcher share one lexer, which keeps every state that any of them has explored. When it
reaches a limit, it fails for all of them and for good. So an error does not end a reply: the grammar is compiled again,
and a reply fails only if it alone is too much for a fresh lexer.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer

from headrace.core.system import resident_memory
from headrace.text.grammar_validation import LEXER_FUEL, LEXER_STATES, matcher_error, start_matcher

# A fresh lexer has more to work out for its first mask than one that has followed the reply.
RENEWED_FUEL = 10 * LEXER_FUEL
STATES_PER_TOKEN = 16  # A string with a bounded length needs a state for each of its bytes.
MAX_GROWTH_PER_SECOND = 1 << 30  # No matcher grows faster, so any more is another thread's doing.


class GrammarBitmask(NamedTuple):
    bits: bytes
    error: str = ""


class CompiledGrammar:
    """llguidance does not tell a matcher's size, so the growth of the process stands for it."""

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self._vocabulary = vocabulary
        self._source = source
        self.thread = ThreadPoolExecutor(1, "grammar")  # It starts at the first mask, and ends with this object.
        self.copies: WeakKeyDictionary[AnswerMatcher, LLMatcher] = WeakKeyDictionary()
        before = resident_memory()
        self.start = start_matcher(vocabulary, source)
        self.estimated_bytes = max(resident_memory() - before, len(source))

    def renew(self, answer_length: int) -> None:
        """Makes `start` a matcher with a fresh lexer. The old lexer is freed first, with every copy that holds it."""
        self.copies = WeakKeyDictionary()
        del self.start
        states = LEXER_STATES + STATES_PER_TOKEN * answer_length
        self.start = start_matcher(self._vocabulary, self._source, RENEWED_FUEL, states)


class AnswerMatcher:
    """One answer's place in a grammar. All of its work is done when a mask is asked for."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.tokens: list[int] = []  # Only ever appended to, so the grammar's thread can read its start at any time.
        self.grown_bytes = 0
        self._grammar = grammar
        self._num_consumed = 0

    def mask(self, drafts: list[int]) -> Future[GrammarBitmask]:
        """The tokens that may follow the answer so far and `drafts`."""
        return self._grammar.thread.submit(self._measured_mask, len(self.tokens), drafts)

    def release(self) -> None:
        self._grammar.copies.pop(self, None)

    def _measured_mask(self, length: int, drafts: list[int]) -> GrammarBitmask:
        bytes_before = resident_memory()
        start = time.thread_time()
        mask = self._try_mask(length, drafts)
        if mask.error:  # A lexer that fails while it takes a token reports that as the parser's error.
            self._grammar.renew(length)
            mask = self._try_mask(length, drafts)
        most = int((time.thread_time() - start) * MAX_GROWTH_PER_SECOND)
        growth = min(max(resident_memory() - bytes_before, 0), most)
        self.grown_bytes += growth
        self._grammar.estimated_bytes += growth
        return mask

    def _try_mask(self, length: int, drafts: list[int]) -> GrammarBitmask:
        matcher = self._grammar.copies.get(self)
        if matcher is None:
            matcher = self._grammar.copies[self] = self._grammar.start.deep_copy()
            self._num_consumed = 0
        for token in self.tokens[self._num_consumed : length]:
            matcher.consume_token(token)
        self._num_consumed = length
        consumed = matcher.try_consume_tokens(drafts) if drafts else 0
        bits = matcher.compute_bitmask()
        if consumed:
            matcher.rollback(consumed)
        if matcher.is_error():
            self.release()  # An error is permanent, but the draft that led to it may yet be rejected.
            return GrammarBitmask(b"", matcher_error(matcher))
        if consumed == len(drafts):
            return GrammarBitmask(bits)
        refused = drafts[consumed]
        if bits[refused // 8] >> refused % 8 & 1:
            self.release()
            return GrammarBitmask(b"", "the lexer reached its limit")
        return GrammarBitmask(b"")  # No token is ever drawn after a draft that the grammar forbids.
