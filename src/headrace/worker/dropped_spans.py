"""Tracks the spans that drop out of a running step, because they were cancelled or an expert could not be read.

Every row is computed independently of the other spans' rows, so the rest of the step keeps its bits.
"""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from headrace.core.plan import StepPlan, StepResult
from headrace.ops.batch import Batch

CANCELLED = "the step was interrupted"


class DroppedSpans:
    """The expert cache's `StepControl` on one rank.

    `cancel_flags` are bytes that all ranks share. The first is set once every span is cancelled, which makes the back
    end skip the rest of the step. Then there is one for each span. Only the driver rank writes them.
    """

    def __init__(self, cancel_flags: NDArray[np.uint8]) -> None:
        self.cancel_flags = cancel_flags
        # On the driver rank, this returns the indices of the plan's spans that nobody wants any more.
        self.poll_cancelled: Callable[[StepPlan], Collection[int]] | None = None
        self._plan = StepPlan(())
        self._batch: Batch | None = None
        self._causes: dict[int, str] = {}  # For each span that has failed on this rank.

    def start_step(self, plan: StepPlan) -> None:
        self._plan = plan
        self._causes = {}

    def start_forward(self, batch: Batch) -> None:
        """A step may have several forward passes, each over parts of some of its spans."""
        self._batch = batch

    def finish_step(self, results: StepResult) -> None:
        for index in self._dropped():
            results[index].error = self._causes.get(index, CANCELLED)

    def clear_flags(self) -> None:
        """The driver calls this once every rank has finished the step."""
        self.cancel_flags[: 1 + len(self._plan.spans)] = 0

    def live_rows(self) -> NDArray[np.bool_] | None:
        cancelled = self.poll_cancelled(self._plan) if self.poll_cancelled else ()
        for index in cancelled:
            self.cancel_flags[1 + index] = 1
        if cancelled and self.cancel_flags[1 : 1 + len(self._plan.spans)].all():
            self.cancel_flags[0] = 1
        dropped = self._dropped()
        if not dropped:
            return None
        return ~np.isin(self._span_of_each_row(), dropped)

    def fail_rows(self, rows: NDArray[np.bool_], cause: str) -> None:
        for index in np.unique(self._span_of_each_row()[rows]).tolist():
            self._causes.setdefault(index, cause)

    def _dropped(self) -> list[int]:
        cancelled: list[int] = self.cancel_flags[1 : 1 + len(self._plan.spans)].nonzero()[0].tolist()
        return [*cancelled, *self._causes]

    def _span_of_each_row(self) -> NDArray[np.int64]:
        """Returns indices in the plan. A span's last page is still being written, so no other span has it."""
        assert self._batch
        index_by_page = {span.pages[-1]: index for index, span in enumerate(self._plan.spans)}
        spans = self._batch.spans
        return np.repeat([index_by_page[span.pages[-1]] for span in spans], [len(span.tokens) for span in spans])
