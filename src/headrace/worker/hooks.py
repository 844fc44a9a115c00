"""The hooks through which `headrace check` and `headrace trace` observe a model runner."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from headrace.core.hooks import Hooks
from headrace.core.plan import Span, StepPlan
from headrace.ops.batch import Batch


class RunnerListener:
    """Receives a model runner's events, on the thread that runs the step. A subclass overrides those that it needs."""

    def step_started(self, plan: StepPlan) -> None:
        """The runner is about to run this plan."""

    def forward_started(self, drafting: bool) -> None:
        """A forward pass of the model, or with `drafting` of its MTP layer, is about to run."""

    def forward_finished(self, batch: Batch, drafting: bool, hidden: Tensor) -> None:
        """That forward pass has returned `hidden`, [rows, hidden size], which the next pass may overwrite."""

    def long_segment_started(self, segment: Span) -> None:
        """With context parallelism or Layer Split, this part of a prompt is about to get a pass of its own.

        Such a pass always runs op by op, and `forward_started` and `forward_finished` are not called for it.
        """

    def hidden_states_ready(self, hidden: Tensor) -> None:
        """All of the plan's forward passes are done, and `hidden`, [tokens, hidden size], is the LM head's input."""

    def step_finished(self, plan: StepPlan) -> None:
        """The runner has finished this plan, or has failed in it."""


class RunnerHooks:
    """What instruments may set on one model runner. Change it only between steps.

    While nothing is attached, a step pays for a few loops over an empty list.
    """

    def __init__(self) -> None:
        self.listeners: list[RunnerListener] = []
        # If set, forward passes call each op from Python instead of replaying a recorded program or a CUDA graph.
        self.enforce_eager = False
        # The spans that every rank has under Layer Split: "lend a layer" on the thread that broadcasts a layer's KV
        # cache, and "loan is late" while a forward pass waits for that broadcast.
        self.spans = Hooks()

    @contextlib.contextmanager
    def listening(self, listener: RunnerListener) -> Iterator[None]:
        self.listeners.append(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)

    @contextlib.contextmanager
    def eager(self) -> Iterator[None]:
        """Sets `enforce_eager` inside the `with` block, so that `Ops.intercept` sees every op of a forward pass."""
        previous = self.enforce_eager
        self.enforce_eager = True
        try:
            yield
        finally:
            self.enforce_eager = previous
