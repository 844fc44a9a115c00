"""Constrained decoding: compiles and caches grammars, and gives each request a token bitmask for every position.

The bitmask keeps a request's answer within its grammar, and its reasoning within `thinking_token_budget`. Bit `i` of a
bitmask, counted from the low bit of its first byte, allows token `i`. An empty bitmask allows every token.
"""

import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLTokenizer

from headrace.core.errors import RequestError
from headrace.core.request import GrammarSpec
from headrace.core.sizes import round_up
from headrace.text.grammar_validation import compile_in_subprocess, walk_grammar
from headrace.text.matcher import AnswerMatcher, CompiledGrammar, GrammarBitmask
from headrace.text.tokenizer import Tokenizer

MAX_CACHED_GRAMMARS = 32
MAX_CACHED_GRAMMAR_BYTES = 64 << 20
MIN_CACHED_GRAMMARS = 2  # The newest stay whatever their size, because their requests are about to start.
MASK_WAIT_SECONDS = 0.02  # How long `prepare` waits for a bitmask that it has just asked for.
MASK_POLL_SECONDS = 0.005  # How long `prepare` waits for a bitmask that was already late at an earlier call.


class StructuredOutputManager:
    """Validates and compiles grammars for one model's vocabulary, and keeps them in an LRU cache. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.eos_token_ids = eos_token_ids
        self._vocab_size = vocab_size
        self._vocabulary_lock = threading.Lock()
        self._cache_lock = threading.Lock()
        self._cache: OrderedDict[str, CompiledGrammar] = OrderedDict()  # The least recently used come first.
        self._validate_cached = lru_cache(MAX_CACHED_GRAMMARS)(self._validate)

    def first_valid_grammar(self, grammars: Sequence[str]) -> str | None:
        """Returns the first grammar that can be enforced, or None for an empty list. Raises RequestError otherwise."""
        if not grammars:
            return None
        for grammar in grammars:
            error = self._validate_cached(grammar)
            if not error:
                return grammar
        raise RequestError("the output's format cannot be enforced", "response_format", detail=error)

    def compile(self, grammar: str) -> CompiledGrammar:
        """Compiles a grammar that has passed `first_valid_grammar`, in this process or in the cluster's front end."""
        with self._cache_lock:
            compiled = self._cache.get(grammar)
        if compiled is None:
            compiled = self._compile_uncached(grammar)
        self._add_to_cache(grammar, compiled)
        return compiled

    def bitmask_allowing(self, tokens: Collection[int]) -> bytes:
        """Returns the bitmask that allows only these tokens."""
        bits = np.zeros(round_up(self._vocab_size, 32), bool)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").tobytes()

    @cached_property
    def bitmask_without_eos(self) -> bytes:
        """The bitmask that allows every token except the EOS tokens."""
        only_eos = np.frombuffer(self.bitmask_allowing(self.eos_token_ids), np.uint8)
        return np.invert(only_eos).tobytes()

    def _validate(self, grammar: str) -> str:
        """Returns the reason why a grammar cannot be enforced, or an empty string if it can."""
        if not self.eos_token_ids:
            raise RequestError("this model has no token that ends a reply, so no format can be enforced")
        if error := compile_in_subprocess(grammar):
            return error
        # A cached grammar's lexer holds the states of earlier requests, which must not change the verdict.
        compiled = self._compile_uncached(grammar)
        if error := walk_grammar(compiled.start, self.eos_token_ids):
            return error
        self._add_to_cache(grammar, compiled)
        return ""

    def _compile_uncached(self, grammar: str) -> CompiledGrammar:
        with self._vocabulary_lock:
            vocabulary = self._vocabulary
        return CompiledGrammar(vocabulary, grammar)

    def _add_to_cache(self, grammar: str, compiled: CompiledGrammar) -> None:
        with self._cache_lock:
            self._cache[grammar] = compiled
            self._cache.move_to_end(grammar)
            while len(self._cache) > MIN_CACHED_GRAMMARS:
                total_bytes = sum(entry.estimated_bytes for entry in self._cache.values())
                if len(self._cache) <= MAX_CACHED_GRAMMARS and total_bytes <= MAX_CACHED_GRAMMAR_BYTES:
                    break
                self._cache.popitem(last=False)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """llguidance's index of the vocabulary. It is slow to build, so that waits for the first grammar."""
        return LLTokenizer(self.tokenizer.source, n_vocab=self._vocab_size, eos_token=sorted(self.eos_token_ids))


@dataclass(frozen=True)
class _OutputState:
    in_reasoning: bool
    num_output_tokens: int = 0


@dataclass(frozen=True)
class _DeadEnd:
    """An answer after which llguidance could not compute a bitmask."""

    answer_tokens: list[int]
    error: str


class StructuredOutputMatcher:
    """The grammar matcher of one request. It tells reasoning from the answer, and applies the grammar to the answer.

    Its bitmasks depend only on the output tokens, so drafts, prefix caching and preemption cannot change them. In each
    method, `drafts` are draft tokens that are assumed to follow the output so far.
    """

    def __init__(self, manager: StructuredOutputManager, rules: GrammarSpec) -> None:
        self.rules = rules
        self.failure = ""  # Set once the grammar cannot be enforced any further. The request then fails with it.
        self._manager = manager
        self._thinking_budget = rules.budget
        self._answer = AnswerMatcher(manager.compile(rules.grammar)) if rules.grammar else None
        self._think_start: int | None = None
        self._think_end: int | None = None
        if rules.is_chat:
            self._think_start, self._think_end = manager.tokenizer.reasoning_token_ids
        self._state = _OutputState(in_reasoning=rules.thinking)
        self._has_eos = False
        self._dead_end: _DeadEnd | None = None
        # The bitmasks that were requested since the last output token, keyed by the drafts that they follow.
        self._pending: dict[tuple[int, ...], Future[GrammarBitmask]] = {}

    @property
    def grown_bytes(self) -> int:
        """An estimate of the memory that llguidance has allocated for this request."""
        return self._answer.grown_bytes if self._answer else 0

    def prepare(self, drafts: Sequence[int]) -> bool:
        """Starts computing `allowed(drafts)` in the background, and waits briefly. Returns whether it is ready."""
        timeout = MASK_POLL_SECONDS if tuple(drafts) in self._pending else MASK_WAIT_SECONDS
        future = self._request_bitmask(drafts)
        return future is None or bool(wait([future], timeout).done)

    def allowed(self, drafts: Sequence[int]) -> bytes:
        """Returns the bitmask for the token after the drafts. It blocks unless `prepare` has returned True."""
        state, draft_answer = self._state_after(drafts)
        if state.in_reasoning:
            return self._reasoning_bitmask(state)
        if not self._answer:
            return b""
        future = self._request_bitmask(drafts)
        if future is None:
            return self._manager.bitmask_allowing(self._manager.eos_token_ids)
        bitmask = future.result()
        if bitmask.error:
            # This is not a failure yet, because the drafts that led here may still be rejected.
            self._dead_end = _DeadEnd(self._answer.tokens + draft_answer, bitmask.error)
            return self._manager.bitmask_allowing(self._manager.eos_token_ids)
        if state.num_output_tokens == 0 and self._think_start is not None:
            # The model may begin with <think> in place of the answer.
            bits = bytearray(bitmask.bits)
            byte, bit = divmod(self._think_start, 8)
            bits[byte] |= 1 << bit
            return bytes(bits)
        return bitmask.bits

    def note(self, token: int) -> None:
        """Advances past a token that has become part of the output."""
        dead_end = self._dead_end
        if dead_end and self._answer and self._answer.tokens == dead_end.answer_tokens and not self._state.in_reasoning:
            self.failure = f"the output's format could not be enforced: {dead_end.error}"
        self._pending.clear()
        self._state, new_answer = self._state_after([token])
        if new_answer and token in self._manager.eos_token_ids:
            self._has_eos = True
        if self._answer and not self._has_eos:
            self._answer.tokens += new_answer

    def release(self) -> None:
        """Frees llguidance's matcher once the request has finished. Its sibling choices may run for a long time."""
        self._pending.clear()
        if self._answer:
            self._answer.release()

    def _reasoning_bitmask(self, state: _OutputState) -> bytes:
        is_over_budget = self._thinking_budget is not None and state.num_output_tokens >= self._thinking_budget
        if is_over_budget and self._think_end is not None:
            return self._manager.bitmask_allowing([self._think_end])
        # With a grammar, the output must not end before it has an answer.
        return self._manager.bitmask_without_eos if self._answer else b""

    def _request_bitmask(self, drafts: Sequence[int]) -> Future[GrammarBitmask] | None:
        """Asks for the grammar's bitmask. Returns None during the reasoning, and after an EOS token or a dead end."""
        state, draft_answer = self._state_after(drafts)
        if not self._answer or state.in_reasoning or self._has_eos:
            return None
        if any(token in self._manager.eos_token_ids for token in draft_answer):
            return None
        if self._dead_end:
            dead_end_tokens = self._dead_end.answer_tokens
            answer_tokens = self._answer.tokens + draft_answer
            if answer_tokens[: len(dead_end_tokens)] == dead_end_tokens:
                return None
        key = tuple(drafts)
        if key not in self._pending:
            self._pending[key] = self._answer.submit_bitmask(draft_answer)
        return self._pending[key]

    def _state_after(self, tokens: Sequence[int]) -> tuple[_OutputState, list[int]]:
        """Returns the state if the output went on with these tokens, and those of them that belong to the answer."""
        in_reasoning = self._state.in_reasoning
        answer_tokens = []
        for position, token in enumerate(tokens, self._state.num_output_tokens):
            if in_reasoning or (position == 0 and token == self._think_start):
                in_reasoning = token != self._think_end
            else:
                answer_tokens.append(token)
        return _OutputState(in_reasoning, self._state.num_output_tokens + len(tokens)), answer_tokens
