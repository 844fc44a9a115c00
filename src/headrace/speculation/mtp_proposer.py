"""Guesses from the checkpoint's own multi-token prediction (MTP) layer."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace

from headrace.core.plan import Runner, Span, StepPlan
from headrace.core.state import MAX_UNCOMMITTED_TOKENS
from headrace.scheduler.sequence import Sequence
from headrace.speculation.estimates import AcceptanceRate, DraftToken

log = logging.getLogger(__name__)

BELIEF, MEMORY = 0.6, 48
COLLAPSE = 1 / 3  # of the best rate seen, or of the belief if that is higher


class MtpProposer:
    """How well a draft layer guesses is a property of the model, so all sequences share these odds."""

    def __init__(self, worker: Runner) -> None:
        self._worker = worker
        self.odds = [AcceptanceRate(BELIEF, MEMORY) for _ in range(MAX_UNCOMMITTED_TOKENS)]  # by depth
        self.pass_seconds = 0.0
        self._best, self._collapsed = BELIEF, False

    def guess(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[DraftToken]]:
        """One pass for each depth. A guess is drawn with the same noise as the real token, so sampling agrees too."""
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        for depth in range(max(counts.values(), default=0)):
            active = [sequence for sequence, count in counts.items() if count > depth]
            started = time.perf_counter()
            results = self._worker.run(StepPlan(tuple(_span(seq, drafts[seq]) for seq in active), drafting=True))
            seconds = (time.perf_counter() - started) / len(active)
            self.pass_seconds += (seconds - self.pass_seconds) / (8 if self.pass_seconds < seconds else 2)
            for sequence, result in zip(active, results, strict=True):
                drafts[sequence].append(max(result.tokens[0], 0))
        return {sequence: list(zip(tokens, self.odds, strict=False)) for sequence, tokens in drafts.items()}

    def watch(self) -> None:
        """Damaged cached state often leaves the text fluent, and shows first as drafts that stop being accepted."""
        first = self.odds[0]
        if first.count < MEMORY:
            return
        self._best = max(self._best, first.chance)
        if first.chance < COLLAPSE * self._best and not self._collapsed:
            self._collapsed = True
            log.warning(
                "The draft layer's acceptance has collapsed to %.0f%%, where %.0f%% was expected. Unless the weights "
                "or the prompts are random, this can mean damaged weights or cached state.",
                100 * first.chance,
                100 * self._best,
            )
        self._collapsed &= first.chance < 2 * COLLAPSE * self._best


def _span(sequence: Sequence, drafts: list[int]) -> Span:
    assert sequence.block_table
    token, draw = (
        drafts[-1] if drafts else sequence.tokens[-1],
        replace(sequence.sampling_state.metadata(drafts), logprobs=None),
    )
    return Span(
        sequence.num_computed_tokens + len(drafts),
        (token,),
        sequence.block_table.slot,
        sequence.block_table.pages,
        (draw,),
    )
