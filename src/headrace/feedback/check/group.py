"""The ranks that the flags call for, as real processes, and a text played on them step by step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from headrace.core.plan import PromptLogprobsRequest, Span, StepPlan
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.patching import replaced
from headrace.service.loading import Loader
from headrace.service.starting import start
from headrace.worker.driver import DriverModelRunner
from headrace.worker.runner import ModelRunner


@contextlib.contextmanager
def started(subject: CheckedModel, tokens: int) -> Iterator[DriverModelRunner]:
    """With room for a text of this length."""
    options = subject.target.with_settings(dict(max_model_len=tokens, cache_dir=None)).options
    leader = cast(DriverModelRunner, start(Loader(subject.loader.folder, options)).runner)
    with contextlib.closing(leader.rank_executor):
        yield leader


def span_of(runner: ModelRunner, tokens: list[int], step: range) -> Span:
    layout, own = runner.pool.layout, tuple(tokens[step.start : step.stop])
    slot, pages = tuple(range(layout.slot_blocks)), range(layout.slot_blocks, layout.blocks_for(len(tokens) - 1))
    scoring = PromptLogprobsRequest(0, (tokens[step.stop],), 0) if len(step) == 1 else None
    return Span(step.start, own, slot, tuple(pages), scoring=scoring)


def play(
    runner: ModelRunner, tokens: list[int], steps: Iterable[range], before: Callable[[range], None] = lambda step: None
) -> dict[str, Tensor]:
    """The outputs, and for steps of one token the log-probability of the next."""
    outputs, scores, advance = [], [], runner.advance

    def keep(plan: StepPlan) -> Tensor:
        outputs.append((hidden := advance(plan)).to("cpu", copy=True))
        return hidden

    with replaced(runner, "advance", keep):
        for step in steps:
            before(step)
            scores += [each.logprob for each in runner.run(StepPlan((span_of(runner, tokens, step),)))[0].scored]
    return {"output": torch.cat(outputs), "log-probabilities": torch.tensor([scores])}
