"""Computes token bitmasks with llguidance, on a background thread that belongs to the compiled grammar.

A mask usually takes microseconds, but it can take seconds, and no test beforehand tells which. llguidance releases the
GIL meanwhile, so the engine can leave a slow mask to finish and go on with other requests.

All copies of an llguidance matcher share one lexer, which keeps every state that any of them has explored. When it
reaches a limit, it fails for all of them and for good. So an error does not end a request. The grammar is compiled
again, and a request fails only if it alone is too much for a fresh lexer.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer

from headrace.core.system import resident_memory
from headrace.text.grammar_validation import LEXER_FUEL, LEXER_STATES, matcher_error, start_matcher

# A fresh lexer has more to work out for its first mask than one that has followed the whole answer.
RENEWED_FUEL = 10 * LEXER_FUEL
STATES_PER_TOKEN = 16  # A string with a bounded length needs a state for each of its bytes.
MAX_GROWTH_PER_SECOND = 1 << 30  # No matcher grows faster, so further growth is due to another thread.


class GrammarBitmask(NamedTuple):
    """One bit for each token, set if the grammar allows it next. If llguidance failed, there is only an `error`."""

    bits: bytes
    error: str = ""


class CompiledGrammar:
    """A grammar's initial matcher, the copies of it that requests use, and the thread that works on them.

    llguidance does not report a matcher's size, so `estimated_bytes` is measured as the growth of the process.
    """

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
    """One answer's position in a grammar. llguidance consumes its new tokens only when a bitmask is asked for."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.tokens: list[int] = []  # It only grows, so the grammar's thread can read a prefix of it without a lock.
        self.grown_bytes = 0
        self._grammar = grammar
        self._num_consumed = 0

    def submit_bitmask(self, drafts: list[int]) -> Future[GrammarBitmask]:
        """Starts to compute which tokens may follow the answer so far and `drafts`."""
        return self._grammar.thread.submit(self._compute_bitmask, len(self.tokens), drafts)

    def release(self) -> None:
        self._grammar.copies.pop(self, None)

    def _compute_bitmask(self, length: int, drafts: list[int]) -> GrammarBitmask:
        """Computes the bitmask after `tokens[:length]` and the drafts, and measures the memory that this took."""
        bytes_before = resident_memory()
        start = time.thread_time()
        mask = self._try_bitmask(length, drafts)
        if mask.error:  # A lexer that fails while it takes a token reports that as the parser's error.
            self._grammar.renew(length)
            mask = self._try_bitmask(length, drafts)
        max_growth = int((time.thread_time() - start) * MAX_GROWTH_PER_SECOND)
        growth = min(max(resident_memory() - bytes_before, 0), max_growth)
        self.grown_bytes += growth
        self._grammar.estimated_bytes += growth
        return mask

    def _try_bitmask(self, length: int, drafts: list[int]) -> GrammarBitmask:
        matcher = self._grammar.copies.get(self)
        if matcher is None:
            matcher = self._grammar.start.deep_copy()
            self._grammar.copies[self] = matcher
            self._num_consumed = 0
        for token in self.tokens[self._num_consumed : length]:
            matcher.consume_token(token)
        self._num_consumed = length
        num_valid_drafts = matcher.try_consume_tokens(drafts) if drafts else 0
        bits = matcher.compute_bitmask()
        if num_valid_drafts:
            matcher.rollback(num_valid_drafts)
        if matcher.is_error():
            self.release()  # An error is permanent, but the draft that led to it may yet be rejected.
            return GrammarBitmask(b"", matcher_error(matcher))
        if num_valid_drafts == len(drafts):
            return GrammarBitmask(bits)
        byte, bit = divmod(drafts[num_valid_drafts], 8)
        if bits[byte] & (1 << bit):  # The bitmask allows the draft that the matcher would not consume.
            self.release()
            return GrammarBitmask(b"", "the lexer reached its limit")
        return GrammarBitmask(b"")  # No token is ever sampled after a draft that the grammar forbids.
