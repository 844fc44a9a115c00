"""Keeps a reply's thought within its budget, and its answer within a grammar."""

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

KEPT_GRAMMARS = 32
KEPT_GRAMMAR_BYTES = 64 << 20
ALWAYS_KEPT_GRAMMARS = 2  # The newest stay whatever their size, because their requests are about to start.
MASK_WAIT_SECONDS = 0.02  # How long `prepare` waits for a mask that it has just asked for.
MASK_POLL_SECONDS = 0.005  # How long it waits for one that it has given up on before.


class StructuredOutputManager:
    """One model's. The vocabulary is indexed when the first grammar needs it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.eos_token_ids = eos_token_ids
        self._size = vocab_size
        self._indexing = threading.Lock()
        self._keeping = threading.Lock()
        self._compiled: OrderedDict[str, CompiledGrammar] = OrderedDict()  # The least recently used come first.
        self._fault = lru_cache(KEPT_GRAMMARS)(self._find_fault)

    def first_valid_grammar(self, grammars: Sequence[str]) -> str | None:
        """The first of them that passes its trial."""
        for grammar in grammars:
            if not (fault := self._fault(grammar)):
                return grammar
        if grammars:
            raise RequestError(f"the output's format cannot be enforced: {fault}", "response_format")
        return None

    def compile(self, grammar: str) -> CompiledGrammar:
        """Takes a grammar that `choose` has passed, here or in the front end."""
        with self._keeping:
            compiled = self._compiled.get(grammar)
        compiled = compiled or self._compile_anew(grammar)
        self._keep(grammar, compiled)
        return compiled

    def bitmask_allowing(self, tokens: Collection[int], inverted: bool = False) -> bytes:
        bits = np.full(round_up(self._size, 32), inverted)
        bits[list(tokens)] = not inverted
        return np.packbits(bits, bitorder="little").tobytes()

    @cached_property
    def all_but_the_end(self) -> bytes:
        return self.bitmask_allowing(self.eos_token_ids, inverted=True)

    def _find_fault(self, grammar: str) -> str:
        if not self.eos_token_ids:
            raise RequestError("this model has no token that ends a reply, so no format can be enforced")
        if fault := compile_in_subprocess(grammar):
            return fault
        compiled = self._compile_anew(grammar)  # A fresh one, so that earlier requests cannot change the verdict.
        if fault := walk_grammar(compiled.start, self.eos_token_ids):
            return fault
        self._keep(grammar, compiled)
        return ""

    def _compile_anew(self, grammar: str) -> CompiledGrammar:
        with self._indexing:
            vocabulary = self._vocabulary
        return CompiledGrammar(vocabulary, grammar)

    def _keep(self, grammar: str, compiled: CompiledGrammar) -> None:
        with self._keeping:
            self._compiled[grammar] = compiled
            self._compiled.move_to_end(grammar)
            while len(self._compiled) > ALWAYS_KEPT_GRAMMARS:
                total = sum(each.estimated_bytes for each in self._compiled.values())
                if len(self._compiled) <= KEPT_GRAMMARS and total <= KEPT_GRAMMAR_BYTES:
                    break
                self._compiled.popitem(last=False)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return LLTokenizer(self.tokenizer.source, n_vocab=self._size, eos_token=sorted(self.eos_token_ids))


@dataclass(frozen=True)
class _Place:
    thinking: bool
    length: int = 0  # of the reply


class StructuredOutputMatcher:
    """Its masks depend only on the reply's tokens, so drafts, the cache and preemption cannot change them."""

    def __init__(self, structured_output_manager: StructuredOutputManager, rules: GrammarSpec) -> None:
        self.rules = rules
        self.failure = ""
        self._manager = structured_output_manager
        self._budget = rules.budget
        self._answer = AnswerMatcher(structured_output_manager.compile(rules.grammar)) if rules.grammar else None
        self._open, self._close = (
            structured_output_manager.tokenizer.reasoning_token_ids if rules.is_chat else (None, None)
        )
        self._place = _Place(rules.thinking)
        self._has_ended = False
        self._dead_end: tuple[list[int], str] | None = None  # An answer that has no mask, and the cause.
        self._masks: dict[
            tuple[int, ...], Future[GrammarBitmask]
        ] = {}  # By the drafts that they follow, until the next token.

    @property
    def grown_bytes(self) -> int:
        return self._answer.grown_bytes if self._answer else 0

    def prepare(self, drafts: Sequence[int]) -> bool:
        """Starts to work out `allowed`, and waits a moment. False if it is not ready yet."""
        timeout = MASK_POLL_SECONDS if tuple(drafts) in self._masks else MASK_WAIT_SECONDS
        mask = self._grammar_mask(drafts)
        return mask is None or bool(wait([mask], timeout).done)

    def allowed(self, drafts: Sequence[int]) -> bytes:
        place, answer = self._after(drafts)
        if place.thinking:
            if self._budget is not None and self._close is not None and place.length >= self._budget:
                return self._manager.bitmask_allowing([self._close])
            return self._manager.all_but_the_end if self._answer else b""
        if not self._answer:
            return b""
        future = self._grammar_mask(drafts)
        if future is None:
            return self._manager.bitmask_allowing(self._manager.eos_token_ids)
        mask = future.result()
        if mask.error:
            self._dead_end = (self._answer.tokens + answer, mask.error)
            return self._manager.bitmask_allowing(self._manager.eos_token_ids)
        if place.length == 0 and self._open is not None:
            with_thought = bytearray(mask.bits)
            with_thought[self._open // 8] |= 1 << self._open % 8
            return bytes(with_thought)
        return mask.bits

    def note(self, token: int) -> None:
        if self._answer and self._dead_end and self._answer.tokens == self._dead_end[0] and not self._place.thinking:
            self.failure = f"the output's format could not be enforced: {self._dead_end[1]}"
        self._masks.clear()
        self._place, answer = self._after([token])
        self._has_ended |= bool(answer) and token in self._manager.eos_token_ids
        if self._answer and not self._has_ended:
            self._answer.tokens += answer

    def release(self) -> None:
        """Frees the matcher of a reply that has finished. The other choices of its request may run for a long time."""
        self._masks.clear()
        if self._answer:
            self._answer.release()

    def _grammar_mask(self, drafts: Sequence[int]) -> Future[GrammarBitmask] | None:
        """None where the grammar has no say: in the thought, and once the answer has ended or failed."""
        place, answer = self._after(drafts)
        if not self._answer or place.thinking or self._has_ended:
            return None
        if any(token in self._manager.eos_token_ids for token in answer):
            return None
        if self._dead_end and (self._answer.tokens + answer)[: len(self._dead_end[0])] == self._dead_end[0]:
            return None
        key = tuple(drafts)
        if key not in self._masks:
            self._masks[key] = self._answer.mask(answer)
        return self._masks[key]

    def _after(self, tokens: Sequence[int]) -> tuple[_Place, list[int]]:
        """Where the reply would stand after these, and those of them that are its answer."""
        thinking, answer = self._place.thinking, []
        for length, token in enumerate(tokens, self._place.length):
            if thinking or (length == 0 and token == self._open):
                thinking = token != self._close
            else:
                answer.append(token)
        return _Place(thinking, self._place.length + len(tokens)), answer
