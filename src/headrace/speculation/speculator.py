"""Chooses, for each stream and step, the drafter and how many of its guesses to verify."""

import time
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

from headrace.core.plan import Span, SpanResult
from headrace.scheduler.sequence import Sequence
from headrace.speculation.lookup import Lookup
from headrace.speculation.mtp import MEMORY, Mtp
from headrace.speculation.odds import Odds, StepCosts

# Once in this many steps the draft layer guesses one token further than pays, or its odds could never recover.
PROBE_STEPS = 64


class Speculator:
    """A guess is verified if the chance that it and all before it are right exceeds the tokens that its time costs.

    Those measurements vary from run to run. They decide only how fast the tokens come, never which.
    """

    def __init__(self, mtp: Mtp | None, lookup: bool, least: int = 0) -> None:
        """With `least`, that many guesses are verified whether or not they pay."""
        self._mtp, self._uses_lookup, self._least = mtp, lookup, least
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()
        self._costs: dict[int, StepCosts] = {}  # by the bit length of the number of streams
        self._guesses: dict[
            Sequence, list[list[tuple[int, Odds]]]
        ] = {}  # this step's, by each drafter, verified or not
        self._steps, self._drafting_seconds = 0, 0.0

    def propose(self, room: Mapping[Sequence, int]) -> dict[Sequence, tuple[int, ...]]:
        self._guesses, self._steps, started = {}, self._steps + 1, time.perf_counter()
        costs, drafts, lengths = self._costs_of(len(room)), {}, {}
        wanted: dict[Sequence, int] = {}  # of the draft layer: the lengths to verify, and any probe
        row_cost = costs.tokens_lost(0)
        for sequence, most in room.items():
            guesses = (
                self._lookups.setdefault(sequence, Lookup()).guess(sequence.tokens, most) if self._uses_lookup else []
            )
            self._guesses[sequence] = [guesses]
            count, gain = self._best_length((odds for _, odds in guesses), row_cost)
            drafts[sequence] = tuple(token for token, _ in guesses[:count])
            if self._mtp:
                count, mtp_gain = self._best_length(self._mtp.odds[:most], costs.tokens_lost(self._mtp.pass_seconds))
                lengths[sequence] = count if mtp_gain > gain or not guesses else 0
                wanted[sequence] = min(most, lengths[sequence] + self._probes(first=not wanted), len(self._mtp.odds))
        for sequence, guesses in self._mtp.guess(wanted).items() if self._mtp else ():
            self._guesses[sequence].append(guesses)
            drafts[sequence] = tuple(token for token, _ in guesses[: lengths[sequence]]) or drafts[sequence]
        self._drafting_seconds = time.perf_counter() - started
        return drafts

    def observe(self, work: list[tuple[Sequence, Span]], results: list[SpanResult], seconds: float) -> None:
        """Every guess up to the first wrong one is scored, and that includes the one after the last verified."""
        tokens = 0
        for (sequence, span), result in zip(work, results, strict=True):
            real = result.tokens[: accepted(span, result) + 1]
            tokens += len(real)
            for guesses in self._guesses.get(sequence, ()):
                for (guess, odds), token in zip(guesses, real, strict=False):
                    odds.note(guess == token)
                    if guess != token:
                        break
        if len(work) == len(self._guesses):  # no prompt shared the step
            rows = sum(len(span.tokens) for _, span in work)
            self._costs_of(len(work)).note(rows, seconds, tokens, self._drafting_seconds)
        self._guesses = {}
        if self._mtp:
            self._mtp.watch()

    def _costs_of(self, streams: int) -> StepCosts:
        return self._costs.setdefault(streams.bit_length(), StepCosts(max(1, streams)))

    def _probes(self, first: bool) -> bool:
        """One stream probes, and more often until the odds rest on enough guesses."""
        assert self._mtp
        return first and self._steps % (PROBE_STEPS if self._mtp.odds[0].count >= MEMORY // 4 else 2) == 0

    def _best_length(self, odds: Iterable[Odds], cost: float) -> tuple[int, float]:
        """How many guesses to verify, and the tokens that they should gain over their cost."""
        count, gain, chance = 0, 0.0, 1.0
        for each in odds:
            chance *= each.chance
            if chance <= cost and count >= self._least:
                break
            count, gain = count + 1, gain + chance - cost
        return count, gain


def accepted(span: Span, result: SpanResult) -> int:
    """How many of a span's drafts were right."""
    drafts = span.drafts
    return next((index for index, draft in enumerate(drafts) if draft != result.tokens[index]), len(drafts))
