"""Starts the ranks that the flags ask for as real processes, and runs a known text on a model runner step by step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import cast

import torch
from torch import Tensor

from headrace.core.hooks import Hooks
from headrace.core.plan import DEFAULT_STEP_LIMITS, PromptLogprobsRequest, Span, StepPlan
from headrace.feedback.check.checked_model import CheckedModel
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryContext
from headrace.service.starting import load_model
from headrace.worker.driver import DriverModelRunner
from headrace.worker.hooks import RunnerListener
from headrace.worker.runner import ModelRunner


@contextlib.contextmanager
def start_ranks(checked: CheckedModel, max_model_len: int) -> Iterator[DriverModelRunner]:
    """Loads the model on all of its ranks, without a pipeline, and yields the driver rank's runner."""
    settings = dict(max_model_len=max_model_len, cache_dir=None) | asdict(DEFAULT_STEP_LIMITS)
    options = checked.target.without_pipeline.with_settings(settings).options
    loaded = load_model(Loader(checked.loader.folder, options), MemoryContext(), Hooks())
    driver = cast(DriverModelRunner, loaded.runner)
    with contextlib.closing(driver.rank_executor):
        yield driver


def span_of(runner: ModelRunner, tokens: list[int], step: range) -> Span:
    """Returns the span for these positions of a text that occupies the first blocks of the runner's pool.

    A span of one token also asks for the log-probability of the text's next token.
    """
    layout = runner.pool.layout
    slot = tuple(range(layout.slot_blocks))
    pages = tuple(range(layout.slot_blocks, layout.blocks_for(len(tokens) - 1)))
    scoring = PromptLogprobsRequest(0, (tokens[step.stop],), 0) if len(step) == 1 else None
    return Span(step.start, tuple(tokens[step.start : step.stop]), slot, pages, scoring=scoring)


def run_steps(
    runner: ModelRunner, tokens: list[int], steps: Iterable[range], before_step: Callable[[range], None] | None = None
) -> dict[str, Tensor]:
    """Runs a text in these steps, each a range of positions.

    Returns the hidden states as "output", [tokens, hidden size], and as "log-probabilities", [1, decode steps], that of
    the next token after each step of one token.
    """
    collector = _HiddenStateCollector()
    logprobs = []
    with runner.hooks.listening(collector):
        for step in steps:
            if before_step:
                before_step(step)
            (result,) = runner.run(StepPlan((span_of(runner, tokens, step),)))
            logprobs += [scored.logprob for scored in result.scored]
    return {"output": torch.cat(collector.hidden_states), "log-probabilities": torch.tensor([logprobs])}


class _HiddenStateCollector(RunnerListener):
    def __init__(self) -> None:
        self.hidden_states: list[Tensor] = []

    def hidden_states_ready(self, hidden: Tensor) -> None:
        self.hidden_states.append(hidden.to("cpu", copy=True))
