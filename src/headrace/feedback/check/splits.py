"""The `splits` stage: tests batch invariance.

A split is one way in which serving may divide a sequence's work: chunked prefill, decoding, batching with other
requests, speculative decoding, or resuming from a cache. Each is compared with the same text prefilled whole and alone.
"""

import gc
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.core.errors import EngineError
from headrace.core.plan import Span, StepPlan
from headrace.core.state import REPLAY_BUFFER_TOKENS, PerToken
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check.case import row_outputs
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.precision import row_errors
from headrace.feedback.check.replay import ReplayRequest, ReplayRunner
from headrace.feedback.report import Finding, Place, Report
from headrace.ops.native.ops import NativeOps
from headrace.scheduler.config import SchedulerConfig
from headrace.worker.hooks import RunnerListener

log = logging.getLogger(__name__)

# This many tokens are decoded, which fills the replay buffers and a pooled indexer key several times over.
DECODE_TOKENS = 30
# The cached prefix ends about this many tokens before the text does: inside a page, and inside a pooled indexer key.
UNCACHED_TOKENS = 59
CHUNK_TOKENS = 91

Digest = Callable[[Tensor], Tensor]  # Reduces each row of an op's output to one integer: [rows, width] -> [rows].


@dataclass(frozen=True)
class Split:
    name: str  # This completes the phrase "a text that is run ...".
    run: Callable[[ReplayRunner], None]
    # Confirms after the run that the engine really did what the split is meant to test, such as hitting the cache.
    was_exercised: Callable[[ReplayRunner], bool] = lambda runner: True


def splits_of(checked: CheckedModel) -> Iterator[Split]:
    """Yields the baseline, and then each split that can occur with the model's options."""
    options = checked.target.options
    length = len(checked.tokens)
    prefilled = ReplayRequest(0, length - 1, length)
    decoded = ReplayRequest(0, length - DECODE_TOKENS, length)
    cached_length = (length - UNCACHED_TOKENS) | 1  # It is made odd, so that it falls on no boundary.
    cache_filler = ReplayRequest(0, cached_length - 7, cached_length + 1)
    default = SchedulerConfig(checked.step_tokens)
    commit_at_once = replace(default, replay_tokens=0)
    with_replay = replace(default, replay_tokens=REPLAY_BUFFER_TOKENS)
    # Every chunk reads most streamed experts, so such a model gets only two.
    chunk_tokens = (length // 2 + 1) | 1 if checked.streams_experts else CHUNK_TOKENS

    def together(
        config: SchedulerConfig, *requests: ReplayRequest, speculate: bool = False
    ) -> Callable[[ReplayRunner], None]:
        return lambda runner: runner.run_requests(runner.new_engine(config, speculate=speculate), *requests)

    def from_prefix_cache(runner: ReplayRunner) -> None:
        engine = runner.new_engine(with_replay, prefix_cache=True)
        runner.run_requests(engine, cache_filler)
        runner.run_requests(engine, prefilled)

    def from_disk_cache(runner: ReplayRunner) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for request in (cache_filler, prefilled):
                # Each request gets a new engine, so the second one can find its prefix only on disk.
                engine = runner.new_engine(default, prefix_cache=True, cache_dir=Path(folder))
                runner.run_requests(engine, request)

    def hit_the_cache(runner: ReplayRunner) -> bool:
        return runner.num_cached_tokens >= cached_length

    def rejected_some_drafts(runner: ReplayRunner) -> bool:
        return 0 < runner.num_rejections < runner.num_draft_tokens

    yield Split("whole", together(commit_at_once, prefilled))
    yield Split("in chunks", together(replace(commit_at_once, max_num_batched_tokens=chunk_tokens), prefilled))
    yield Split("decoded", together(commit_at_once, decoded))
    yield Split("in a crowd", together(commit_at_once, decoded, ReplayRequest(1, 9, 40), ReplayRequest(2, 70, 90)))
    if checked.layout.replay_buffers:
        yield Split("replayed", together(with_replay, decoded))
    if options.speculate != "off":
        yield Split("drafted", together(commit_at_once, decoded, speculate=True), rejected_some_drafts)
    if options.prefix_cache:
        yield Split("cached", from_prefix_cache, hit_the_cache)
        yield Split("from disk", from_disk_cache, hit_the_cache)
    if isinstance(checked.ops, NativeOps):
        runtime = checked.ops.runtime
        threads = checked.ops.threads + 1

        def on_more_threads(runner: ReplayRunner) -> None:
            with runtime.using_threads(threads):
                runner.run_requests(runner.new_engine(commit_at_once), decoded)

        yield Split(f"on {threads} threads", on_more_threads)


def check_splits(checked: CheckedModel, report: Report) -> str:
    baseline, *splits = splits_of(checked)
    expected = _run_split(checked, baseline)
    if not expected["output"].isfinite().all():
        report.findings.append(_not_finite_finding(checked, baseline))
        return "the model's output is not finite"

    is_exact = checked.ops.same_tokens
    tolerance = 0.0 if is_exact else checked.tolerance
    table = report.tables["splits"] = []
    num_equal = 0
    for split in splits:
        actual = _run_split(checked, split)
        errors_by_row = {name: row_errors(actual[name], values) for name, values in expected.items()}
        # On a back end that does not promise the same bits, a flipped near-tie may move any single row a long way, so
        # the median row is compared.
        errors = {
            name: float(rows.max() if is_exact else rows.median()) for name, rows in errors_by_row.items() if len(rows)
        }
        wrong_parts = [name for name, error in errors.items() if error > tolerance]
        table.append(
            dict(split=split.name, error=max(errors.values()), tolerance=tolerance, wrong_parts=len(wrong_parts))
        )
        if wrong_parts:
            part = wrong_parts[0]
            report.findings.append(_split_finding(checked, baseline, split, part, errors_by_row[part], tolerance))
        else:
            num_equal += 1
    how_closely = "bit for bit" if is_exact else f"within {tolerance:.0e}"
    return f"{num_equal} of {len(splits)} equal the whole {how_closely}, outputs and state"


def _run_split(checked: CheckedModel, split: Split) -> dict[str, Tensor]:
    """Returns every state at the end of the text, by its name, and then the hidden states as "output"."""
    gc.collect()  # An earlier runner is in a reference cycle, and a large model's block pool takes gigabytes.
    if checked.streams_experts:
        log.info("Running the text %s", split.name)
    runner = _new_runner(checked)
    split.run(runner)
    if not split.was_exercised(runner):
        raise EngineError(f"the engine did not run the text {split.name} when it was set up to")
    return runner.final_states | {"output": runner.hidden_states[0]}


def _new_runner(checked: CheckedModel) -> ReplayRunner:
    """The first text is the one that is compared. The other two only share its batches."""
    tokens = checked.tokens
    return ReplayRunner(checked, [tokens, tokens[100:200], tokens[::-1][:100]])


class _OpDigests(RunnerListener):
    """Records a digest of what each op call of the forward pass computes at each position of the first text."""

    def __init__(self, checked: CheckedModel, runner: ReplayRunner, digest: Digest) -> None:
        self._runner = runner
        self._digest = digest
        self.table = torch.zeros(len(checked.calls), len(checked.tokens), dtype=torch.int64)  # [calls, positions]
        self._spans: tuple[Span, ...] = ()
        # An index past the table means that no forward pass of the model is running.
        self._call_index = len(self.table)

    def step_started(self, plan: StepPlan) -> None:
        self._spans = plan.spans

    def forward_started(self, drafting: bool) -> None:
        self._call_index = len(self.table) if drafting else 0

    def handle_call(self, call: OpCall, run: Callable[..., Any]) -> Any:
        result = run(*call.arguments.values())
        outputs = row_outputs(call, result) if self._call_index < len(self.table) else {}
        if outputs:
            digests = torch.stack([self._digest(rows) for rows in outputs.values()]).sum(0)
            by_span = digests.split([len(span.tokens) for span in self._spans])
            for span, span_digests in zip(self._spans, by_span, strict=True):
                if self._runner.text_index(span) == 0:
                    self.table[self._call_index, span.start : span.end] = span_digests
        self._call_index += 1
        return result


def _op_digests(checked: CheckedModel, split: Split, digest: Digest) -> Tensor:
    """Runs a split again, op by op, and returns a digest of each call's output at each position: [calls, positions]."""
    runner = _new_runner(checked)
    digests = _OpDigests(checked, runner, digest)
    with runner.hooks.eager(), runner.hooks.listening(digests), intercept(checked.ops, digests.handle_call):
        split.run(runner)
    return digests.table


def _hash_bits(rows: Tensor) -> Tensor:
    """Hashes each row's bits with an integer sum, which is exact and so cannot itself depend on the batch."""
    return (rows.contiguous().view(torch.int32).long() * torch.arange(1, rows.shape[1] + 1)).sum(1)


def _count_not_finite(rows: Tensor) -> Tensor:
    return (~rows.isfinite()).sum(1)


def _first_flagged(flags: Tensor) -> tuple[int, int] | None:
    """Returns the first call with a non-zero entry in `flags`, [calls, positions], and its first such position.

    No other call can have caused that call's fault.
    """
    flagged = flags.nonzero()
    if len(flagged) == 0:
        return None
    return int(flagged[0, 0]), int(flagged[0, 1])


def _split_finding(
    checked: CheckedModel, baseline: Split, split: Split, part: str, errors: Tensor, tolerance: float
) -> Finding:
    """Describes a split whose first wrong part is `part`: a state's name, or "output". `errors` has each row's."""
    wrong_rows = (errors > tolerance).nonzero()[:, 0]
    evidence = (
        f"{part} is the first thing to differ: in {len(wrong_rows)} of {len(errors)} rows, by up to {errors.max():.1e}"
    )
    spec = next((spec for spec in checked.layout.specs if spec.name == part), None)
    if spec is None:
        evidence += f", from position {int(wrong_rows[0])}."
    elif isinstance(spec, PerToken):
        evidence += f", from position {int(wrong_rows[0]) * spec.tokens_per_entry}."
    else:
        evidence += "."  # The rows of a recurrent state are not positions.

    calls = [listed.call for listed in checked.calls]
    first_use = next((index for index, call in enumerate(calls) if _uses_state(call, part)), None)
    place = Place() if first_use is None else Place(layer=part, source=calls[first_use].source)
    if tolerance == 0:
        differs = _op_digests(checked, baseline, _hash_bits) != _op_digests(checked, split, _hash_bits)
        first_difference = _first_flagged(differs)
        if first_difference:
            index, position = first_difference
            call = calls[index]
            evidence += f" The first op to give other bits is {call.op} in {call.layer}, at position {position}."
            # An op that runs after the wrong state's first use may only have read it, and so is not blamed.
            if first_use is None or index <= first_use:
                place = _place_of(call)
    return Finding(
        severity="alarm",
        kind="split",
        title=f"A text that is run {split.name} differs from the same text run whole",
        place=place,
        evidence=evidence,
        limits="It does not show which run is right, nor whether an op or the code that moves its state is at fault.",
        next=checked.target.command("check", "--only", "splits"),
    )


def _not_finite_finding(checked: CheckedModel, baseline: Split) -> Finding:
    index, position = _first_flagged(_op_digests(checked, baseline, _count_not_finite)) or (-1, 0)
    call = checked.calls[index].call
    return Finding(
        severity="alarm",
        kind="not finite",
        title=f"{call.op} gives values that are not finite",
        place=_place_of(call),
        evidence=f"It is the first op of the pass to do so, from position {position}.",
        limits="It may have been given them by a weight, or by state that nothing wrote.",
        next=checked.target.command("check", "--op", call.op),
    )


def _uses_state(call: OpCall, name: str) -> bool:
    """A recurrent state is passed to its op as its replay buffer, whose name ends in ".ring"."""
    return any(name in (spec.name, spec.name.removesuffix(".ring")) for spec in call.states)


def _place_of(call: OpCall) -> Place:
    return Place(op=call.op, layer=call.layer, shape=call.shape, source=call.source)
