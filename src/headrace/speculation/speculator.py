"""Chooses, for each stream and step, the drafter and how many of its guesses to verify."""

import time
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

from headrace.core.plan import Span, SpanResult
from headrace.scheduler.sequence import Sequence
from headrace.speculation.estimates import AcceptanceRate, DraftToken, StepCosts
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.ngram_proposer import NgramProposer

# Once in this many steps the draft layer guesses one token further than pays, or its odds could never recover.
PROBE_STEPS = 64
SETTLED_GUESSES = 12  # until its odds rest on this many, it does so every other step


class Speculator:
    """A guess is verified if the chance that it and all before it are right exceeds the tokens that its time costs.

    Those measurements vary from run to run. They decide only how fast the tokens come, never which.
    """

    def __init__(self, mtp: MtpProposer | None, lookup: bool, least: int = 0) -> None:
        """With `least`, that many guesses are verified whether or not they pay."""
        self._mtp, self._uses_lookup, self._least = mtp, lookup, least
        self._lookups: WeakKeyDictionary[Sequence, NgramProposer] = WeakKeyDictionary()
        self._costs: dict[int, StepCosts] = {}  # by the bit length of the number of streams
        self._guesses: dict[Sequence, list[list[DraftToken]]] = {}  # this step's, by each drafter, verified or not
        self._steps, self._drafting_seconds = 0, 0.0

    def propose(self, room: Mapping[Sequence, int]) -> dict[Sequence, tuple[int, ...]]:
        started, costs = time.perf_counter(), self._costs_of(len(room))
        self._guesses = {sequence: [self._look_up(sequence, most)] for sequence, most in room.items()}
        drafts, gains = {}, {}
        for sequence, (guesses,) in self._guesses.items():
            count, gains[sequence] = self._best_length((odds for _, odds in guesses), costs.tokens_lost(0))
            drafts[sequence] = _tokens(guesses[:count])
        if self._mtp and room:
            drafts |= self._predict(self._mtp, room, gains, costs.tokens_lost(self._mtp.pass_seconds))
        self._drafting_seconds = time.perf_counter() - started
        return drafts

    def observe(self, work: list[tuple[Sequence, Span]], results: list[SpanResult], seconds: float) -> None:
        """Every guess up to the first wrong one is scored, and that includes the one after the last verified."""
        tokens = 0
        for (sequence, span), result in zip(work, results, strict=True):
            real = result.tokens[: num_accepted(span, result) + 1]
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

    def _look_up(self, sequence: Sequence, most: int) -> list[DraftToken]:
        if self._uses_lookup and sequence not in self._lookups:
            self._lookups[sequence] = NgramProposer()
        return self._lookups[sequence].guess(sequence.tokens, most) if self._uses_lookup else []

    def _predict(
        self, mtp: MtpProposer, room: Mapping[Sequence, int], lookup_gains: Mapping[Sequence, float], cost: float
    ) -> dict[Sequence, tuple[int, ...]]:
        """The draft layer's drafts, for the streams where they should gain at least what lookup's would."""
        verified = {}
        for sequence, most in room.items():
            count, gain = self._best_length(mtp.odds[:most], cost)
            verified[sequence] = count if self._least or gain >= lookup_gains[sequence] else 0
        guessed, prober = dict(verified), next(iter(room))
        self._steps += 1
        if self._steps % (PROBE_STEPS if mtp.odds[0].count >= SETTLED_GUESSES else 2) == 0:
            guessed[prober] = min(verified[prober] + 1, room[prober], len(mtp.odds))
        drafts = {}
        for sequence, guesses in mtp.guess(guessed).items():
            self._guesses[sequence].append(guesses)
            if verified[sequence]:
                drafts[sequence] = _tokens(guesses[: verified[sequence]])
        return drafts

    def _best_length(self, odds: Iterable[AcceptanceRate], cost: float) -> tuple[int, float]:
        """How many guesses to verify, and the tokens that they should gain over their cost."""
        count, gain, chance = 0, 0.0, 1.0
        for each in odds:
            chance *= each.chance
            if chance <= cost and count >= self._least:
                break
            count, gain = count + 1, gain + chance - cost
        return count, gain


def _tokens(guesses: list[DraftToken]) -> tuple[int, ...]:
    return tuple(token for token, _ in guesses)


def num_accepted(span: Span, result: SpanResult) -> int:
    """How many of a span's drafts were right."""
    drafts = span.drafts
    return next((index for index, draft in enumerate(drafts) if draft != result.tokens[index]), len(drafts))
