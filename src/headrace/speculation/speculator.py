"""Chooses, for each decoding sequence in each step, which proposer's drafts to verify and how many."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from headrace.core.plan import Span, SpanResult
from headrace.scheduler.sequence import Sequence
from headrace.speculation.estimates import AcceptanceRate, DraftToken, StepCosts
from headrace.speculation.mtp_proposer import MtpProposer
from headrace.speculation.ngram_proposer import NgramProposer

# Once in this many steps, the MTP layer drafts one token more than pays, or a low acceptance rate could never recover.
EXPLORE_EVERY_STEPS = 64
WARM_UP_DRAFTS = 12  # Until its acceptance rate rests on this many drafts, it explores in every other step.


@dataclass
class Proposal:
    """One step's drafts."""

    draft_tokens: dict[Sequence, tuple[int, ...]] = field(default_factory=dict)  # The ones that the step verifies.
    # Every proposer's drafts, verified or not. All are compared with the sampled tokens, to keep the rates current.
    candidates: dict[Sequence, list[list[DraftToken]]] = field(default_factory=dict)
    seconds: float = 0.0


class Speculator:
    """Verifies a draft only if it is likely enough to be accepted to pay for the time that verifying it takes.

    So speculation switches itself off when it costs more than it saves. The timings behind that vary from run to run,
    but they decide only how fast the tokens come, never which tokens.
    """

    def __init__(self, mtp: MtpProposer | None, use_ngram: bool, min_draft_tokens: int = 0) -> None:
        """`min_draft_tokens` are verified whether or not they pay."""
        self._mtp = mtp
        self._use_ngram = use_ngram
        self._min_draft_tokens = min_draft_tokens
        self._ngram_proposers: WeakKeyDictionary[Sequence, NgramProposer] = WeakKeyDictionary()
        self._costs: dict[int, StepCosts] = {}  # Batch sizes are grouped by powers of two.
        self._num_mtp_steps = 0

    def propose(self, draft_slots: Mapping[Sequence, int], is_executor_idle: bool = True) -> Proposal:
        """`draft_slots` has the most drafts that each decoding sequence may have.

        A pass of the MTP layer would wait for the batches in flight, and so empty a pipeline. Unless drafts are forced,
        it therefore runs only on an idle executor.
        """
        started_at = time.perf_counter()
        costs = self._costs_for(len(draft_slots))
        ngram_cost = costs.tokens_per_draft(0)
        proposal = Proposal()
        ngram_gains = {}
        for sequence, max_count in draft_slots.items():
            drafts = self._ngram_drafts(sequence, max_count)
            count, ngram_gains[sequence] = self._best_count((draft.acceptance for draft in drafts), ngram_cost)
            proposal.candidates[sequence] = [drafts]
            proposal.draft_tokens[sequence] = _tokens_of(drafts[:count])
        if self._mtp and draft_slots and (is_executor_idle or self._min_draft_tokens):
            mtp_cost = costs.tokens_per_draft(self._mtp.seconds_per_draft)
            self._add_mtp_drafts(proposal, self._mtp, draft_slots, ngram_gains, mtp_cost)
        proposal.seconds = time.perf_counter() - started_at
        return proposal

    def observe(
        self,
        proposal: Proposal,
        batch: list[tuple[Sequence, Span]],
        results: list[SpanResult],
        seconds: float,
        disk_seconds: float = 0.0,
    ) -> None:
        """Updates the estimates from a step that has run. For `disk_seconds` of its time, it waited for experts.

        Every candidate up to the first wrong one is scored. That includes the one after the last verified draft,
        because the step sampled a token at its position too.
        """
        num_tokens = 0
        for (sequence, span), result in zip(batch, results, strict=True):
            sampled = result.tokens[: num_accepted(span, result) + 1]
            num_tokens += len(sampled)
            for drafts in proposal.candidates.get(sequence, ()):
                for draft, token in zip(drafts, sampled, strict=False):
                    draft.acceptance.observe(draft.token == token)
                    if draft.token != token:
                        break
        if len(batch) == len(proposal.candidates):  # The step held only decoding sequences.
            rows = sum(len(span.tokens) for _, span in batch)
            self._costs_for(len(batch)).observe(len(batch), rows, num_tokens, seconds, disk_seconds, proposal.seconds)
        if self._mtp:
            self._mtp.warn_of_collapse()

    def _costs_for(self, batch_size: int) -> StepCosts:
        group = batch_size.bit_length()
        if group not in self._costs:
            self._costs[group] = StepCosts(max(1, batch_size))
        return self._costs[group]

    def _ngram_drafts(self, sequence: Sequence, count: int) -> list[DraftToken]:
        if not self._use_ngram:
            return []
        if sequence not in self._ngram_proposers:
            self._ngram_proposers[sequence] = NgramProposer()
        return self._ngram_proposers[sequence].propose(sequence.tokens, count)

    def _add_mtp_drafts(
        self,
        proposal: Proposal,
        mtp: MtpProposer,
        draft_slots: Mapping[Sequence, int],
        ngram_gains: Mapping[Sequence, float],
        cost: float,
    ) -> None:
        """Replaces a sequence's n-gram drafts with the MTP layer's where those should gain at least as much."""
        num_to_verify = {}
        for sequence, max_count in draft_slots.items():
            count, gain = self._best_count(mtp.acceptance[:max_count], cost)
            is_better = self._min_draft_tokens > 0 or gain >= ngram_gains[sequence]
            num_to_verify[sequence] = count if is_better else 0

        num_to_draft = dict(num_to_verify)
        self._num_mtp_steps += 1
        interval = EXPLORE_EVERY_STEPS if mtp.acceptance[0].count >= WARM_UP_DRAFTS else 2
        if self._num_mtp_steps % interval == 0:
            explorer = next(iter(draft_slots))
            num_to_draft[explorer] = min(num_to_verify[explorer] + 1, draft_slots[explorer], len(mtp.acceptance))

        for sequence, drafts in mtp.propose(num_to_draft).items():
            proposal.candidates[sequence].append(drafts)
            if num_to_verify[sequence]:
                proposal.draft_tokens[sequence] = _tokens_of(drafts[: num_to_verify[sequence]])

    def _best_count(self, rates: Iterable[AcceptanceRate], cost: float) -> tuple[int, float]:
        """How many drafts to verify at this cost each, and how many tokens they are expected to gain over that cost."""
        count = 0
        gain = 0.0
        probability = 1.0  # That this draft and all before it are accepted.
        for rate in rates:
            probability *= rate.probability
            if probability <= cost and count >= self._min_draft_tokens:
                break
            count += 1
            gain += probability - cost
        return count, gain


def _tokens_of(drafts: list[DraftToken]) -> tuple[int, ...]:
    return tuple(draft.token for draft in drafts)


def num_accepted(span: Span, result: SpanResult) -> int:
    """How many of a span's drafts equal the tokens that were sampled at their positions, counted from the first."""
    for index, draft in enumerate(span.drafts):
        if draft != result.tokens[index]:
            return index
    return len(span.drafts)
