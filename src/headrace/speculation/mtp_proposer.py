"""Draft tokens from the checkpoint's own multi-token prediction (MTP) layer, which the executor runs."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace

from headrace.core.errors import EngineError
from headrace.core.plan import Executor, Span, StepPlan
from headrace.core.state import MAX_UNCOMMITTED_TOKENS
from headrace.scheduler.sampling_budget import within_sampling_budget
from headrace.scheduler.sequence import Sequence
from headrace.speculation.estimates import AcceptanceRate, DraftToken

log = logging.getLogger(__name__)

PRIOR_ACCEPTANCE_RATE = 0.6
ACCEPTANCE_WINDOW = 48
COLLAPSE_RATIO = 1 / 3  # There is a warning when acceptance falls below this share of the best rate so far.


class MtpProposer:
    """How well an MTP layer predicts is a property of the model, so all sequences share its acceptance rates."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        # One rate for each position in a run of drafts.
        self.acceptance = [
            AcceptanceRate(PRIOR_ACCEPTANCE_RATE, ACCEPTANCE_WINDOW) for _ in range(MAX_UNCOMMITTED_TOKENS)
        ]
        self.seconds_per_draft = 0.0
        self._best_rate = PRIOR_ACCEPTANCE_RATE
        self._has_collapsed = False

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[DraftToken]]:
        """Returns up to this many drafts for each sequence, from one pass of the layer for each position.

        A draft is sampled with the same noise as the real token at its position, so they often agree when sampling too.
        """
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        active = [sequence for sequence, count in counts.items() if count > 0]
        while active:
            # A sequence whose grammar mask is late gets no more drafts.
            spans = {each: _draft_span(each, drafts[each]) for each in within_sampling_budget(active, drafts)}
            if spans:
                for sequence, token in zip(spans, self._run(tuple(spans.values())), strict=True):
                    drafts[sequence].append(token)
            active = [sequence for sequence in spans if len(drafts[sequence]) < counts[sequence]]
        return {sequence: list(map(DraftToken, tokens, self.acceptance)) for sequence, tokens in drafts.items()}

    def warn_of_collapse(self) -> None:
        """Damaged cached state often leaves the text fluent, and shows first as drafts that stop being accepted."""
        first = self.acceptance[0]
        if first.count < ACCEPTANCE_WINDOW:
            return
        self._best_rate = max(self._best_rate, first.probability)
        threshold = COLLAPSE_RATIO * self._best_rate
        if first.probability < threshold and not self._has_collapsed:
            self._has_collapsed = True
            log.warning(
                "The draft layer's acceptance has collapsed to %.0f%%, where %.0f%% was expected. Unless the weights "
                "or the prompts are random, this can mean damaged weights or cached state.",
                100 * first.probability,
                100 * self._best_rate,
            )
        if first.probability >= 2 * threshold:
            self._has_collapsed = False

    def _run(self, spans: tuple[Span, ...]) -> list[int]:
        started_at = time.perf_counter()
        results = self._executor.submit(StepPlan(spans, drafting=True)).result()
        for result in results:
            if result.error:
                raise EngineError(result.error)
        seconds = (time.perf_counter() - started_at) / len(spans)
        # The average rises slowly and falls quickly, because a slow pass is more often a stall than a lasting change.
        window = 8 if seconds > self.seconds_per_draft else 2
        self.seconds_per_draft += (seconds - self.seconds_per_draft) / window
        return [max(result.tokens[0], 0) for result in results]  # Logits that are not finite give a negative token.


def _draft_span(sequence: Sequence, drafts: list[int]) -> Span:
    assert sequence.block_table
    return Span(
        start=sequence.num_computed_tokens + len(drafts),
        tokens=(drafts[-1] if drafts else sequence.tokens[-1],),
        slot=sequence.block_table.slot,
        pages=sequence.block_table.pages,
        draws=(replace(sequence.sampling_state.metadata(drafts), logprobs=None),),
    )
