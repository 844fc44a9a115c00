"""Collects the outputs and the errors of a Python batch, and shows its progress."""

import logging
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from headrace.core.errors import EngineError, HeadraceError, RequestError
from headrace.service.job_runner import JobError, JobEvent
from headrace.text.output import Output

log = logging.getLogger(__name__)

MAX_NAMED_ERRORS = 3
# The time left is estimated from this much of the past. On a slow machine, whole minutes pass between two replies.
SPEED_ESTIMATE_SECONDS = 3600


class BatchError(HeadraceError):
    """Some prompts of a batch have failed, and all the others have finished.

    It is also a RequestError if every failure was one, and otherwise an EngineError.
    """

    outputs: list[Output | None]  # One for each prompt, in order. A prompt that has failed has None.
    errors: dict[int, JobError]  # The error of each prompt that has failed, by its index, in order.


class BatchRequestError(BatchError, RequestError):
    """Its `param` and `code` are those of the first invalid prompt."""


class BatchEngineError(BatchError, EngineError):
    pass


class BatchResults:
    """As a context manager it shows a progress bar, if `show_progress` is set and standard error is a terminal."""

    def __init__(self, size: int, show_progress: bool) -> None:
        self._outputs = [Output() for _ in range(size)]
        self._errors: dict[int, JobError] = {}
        self._num_tokens = 0
        self._started_at = time.monotonic()
        console = Console(stderr=True)
        self._bar = Progress(
            TextColumn("Generating"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}"),
            console=console,
            refresh_per_second=2,  # Each refresh takes the GIL from the engine.
            speed_estimate_period=SPEED_ESTIMATE_SECONDS,
            redirect_stdout=False,
            disable=not (show_progress and console.is_terminal),
        )
        self._task = self._bar.add_task("", total=size)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:  # Some versions of rich print an empty line when a disabled bar stops.
            self._bar.stop()

    def add(self, event: JobEvent) -> None:
        index, delta = event
        if isinstance(delta, Output):
            self._outputs[index].extend(delta)
            self._num_tokens += len(delta.token_ids)
            has_ended = delta.finish_reason is not None
        else:
            # A traceback's frames would keep all the prompts of this one's group in memory, with their images.
            delta.__cause__ = None
            delta.__context__ = None
            self._errors[index] = delta.with_traceback(None)
            has_ended = True
            if len(self._errors) <= MAX_NAMED_ERRORS and len(self._outputs) > 1:
                # The batch may run for hours yet, so its owner is told now.
                log.warning("Prompt %d failed: %s. The batch goes on, and will end with a BatchError", index, delta)
        if not self._bar.disable:
            self._bar.update(self._task, advance=int(has_ended), description=self._describe())

    def outputs(self) -> list[Output]:
        """Returns every prompt's output, or raises a BatchError that holds those that there are."""
        if not self._errors:
            return self._outputs
        errors = dict(sorted(self._errors.items()))
        message = _describe_errors(errors, len(self._outputs))
        invalid = [each for each in errors.values() if isinstance(each, RequestError)]
        error: BatchError
        if len(invalid) == len(errors):
            error = BatchRequestError(message, invalid[0].param, invalid[0].code)
        else:
            error = BatchEngineError(message)
        error.outputs = [None if index in errors else output for index, output in enumerate(self._outputs)]
        error.errors = errors
        raise error

    def _describe(self) -> str:
        text = f"{self._num_tokens / (time.monotonic() - self._started_at):,.1f} tokens/s"
        if self._errors:
            text += f", {len(self._errors):,} failed"
        return text


def _describe_errors(errors: dict[int, JobError], size: int) -> str:
    lines = [f"{len(errors):,} of {size:,} prompts failed."]
    if len(errors) < size:
        lines[0] += " The others have finished: catch BatchError, and read its `outputs`."
    lines += [f"  prompt {index}: {errors[index]}" for index in list(errors)[:MAX_NAMED_ERRORS]]
    if len(errors) > MAX_NAMED_ERRORS:
        lines.append(f"  and {len(errors) - MAX_NAMED_ERRORS:,} more, which its `errors` lists")
    return "\n".join(lines)
