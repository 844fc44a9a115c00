"""Checks that each rank makes of its own ops while the `ranks` stage runs.

Every comparison starts from the call's own inputs, so an error in one op is not blamed on the ops after it.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from headrace.comm.worker_main import WorkerContext
from headrace.core.plan import Span
from headrace.core.state import Format, ReplayBuffer
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check.ops import UNCHECKED_OPS, run_and_judge
from headrace.feedback.check.precision import MARGIN, ROUNDOFF, row_errors
from headrace.feedback.check.states import state_after, state_name
from headrace.feedback.report import Place
from headrace.ops.batch import StepTables
from headrace.ops.reference import Ops
from headrace.ops.reference.distributed import COLLECTIVES
from headrace.ranks.context_parallel import ContextParallelOps, ContextShard
from headrace.worker.hooks import RunnerListener
from headrace.worker.rank import ParallelModelRunner

# These ops only move data, or choose among near-ties. Comparing the whole group with a single rank covers them.
_NOT_COMPARED = (*COLLECTIVES, *UNCHECKED_OPS, "shortlist_pools", "merge_shortlists")
# These ops carry state from one context-parallel rank's tokens to the next rank's. Each is listed with the number of
# activations that its arguments begin with.
_SEQUENTIAL_OPS = {"short_conv": 1, "previous_rows": 1, "delta_rule": 3}
# The two things that an op is compared with. These are the values of the `against` column of the `rank_ops` table.
AGAINST_REFERENCE = "the reference"
AGAINST_WHOLE_SPAN = "the whole span"


@dataclass(frozen=True)
class RankOpResult:
    """The largest error among one op's calls on one rank, relative to its tolerance."""

    against: str
    place: Place
    error: float
    tolerance: float
    evidence: str
    num_calls: int = 1


class RankChecker(RunnerListener):
    """Compares one rank's ops with the reference, and its context-parallel ops with the same ops run undivided."""

    def __init__(self, runner: ParallelModelRunner, spare_slot: tuple[int, ...], max_tokens: int) -> None:
        """`spare_slot` is an unused state slot, in which the undivided ops keep their state."""
        self._runner = runner
        self._spare_slot = spare_slot
        self._tables = StepTables(runner.pool.layout, max_tokens)
        self._errors: dict[tuple[str, str | None], RankOpResult] = {}
        self._context_hooks = contextlib.ExitStack()
        self._reference_hooks = contextlib.ExitStack()
        if runner.mesh.context.size > 1:
            self._context_hooks.enter_context(runner.hooks.listening(self))
            # The model's ops are a wrapper that would forward `.intercept` to the ops inside it, which are not wanted.
            self._context_hooks.enter_context(Ops.intercept(runner.model.ops, self._compare_undivided, _SEQUENTIAL_OPS))

    def set_reference_check(self, enabled: bool) -> None:
        """While enabled, forward passes run op by op, and each op is compared with the reference at its own shapes."""
        self._reference_hooks.close()
        if enabled and self._runner.ops.same_tokens:
            self._reference_hooks.enter_context(self._runner.hooks.eager())
            self._reference_hooks.enter_context(intercept(self._runner.ops, self._compare_with_reference))

    def finish(self) -> list[RankOpResult]:
        """Detaches from the runner, and returns the largest error of each op in each kind of comparison."""
        self._reference_hooks.close()
        self._context_hooks.close()
        return list(self._errors.values())

    def long_segment_started(self, segment: Span) -> None:
        """Copies the state slot, so that the undivided ops start from the same state as the divided ones."""
        self._runner.ops.copy_blocks(self._runner.pool, segment.slot, self._spare_slot)

    def _compare_with_reference(self, call: OpCall, run: Callable[..., Any]) -> Any:
        if call.op in _NOT_COMPARED:
            return run(*call.arguments.values())
        place = call.place
        result, _, verdict = run_and_judge(call, run)
        self._record(RankOpResult(AGAINST_REFERENCE, place, verdict.error, verdict.tolerance, str(verdict)))
        return result

    def _compare_undivided(self, op: str, run: Callable[..., Any], /, *arguments: Any) -> Tensor:
        """Runs an op on this rank's share of a span, and again on all ranks' rows together in the spare slot."""
        output: Tensor = run(*arguments)
        activations = arguments[: _SEQUENTIAL_OPS[op]]
        *other_arguments, spec, batch = arguments[_SEQUENTIAL_OPS[op] :]
        if not isinstance(batch, ContextShard):
            return output

        span = batch.full_batch.spans[0]
        spare_span = replace(span, slot=self._spare_slot)
        full_batch = self._tables.fill([spare_span], batch.pool)
        context_ops = cast(ContextParallelOps, self._runner.model.ops)
        gathered = [context_ops.all_gather_rows(activation, batch) for activation in activations]
        expected = run(*gathered, *other_arguments, spec, full_batch)

        group = self._runner.mesh.context
        share = group.shard_range(full_batch.rows)
        errors = {}
        if isinstance(spec, ReplayBuffer):
            merged_state = state_after(batch.pool, spec, span)
            expected_state = state_after(batch.pool, spec, spare_span)
            assert merged_state is not None and expected_state is not None
            errors["merge_state"] = row_errors(merged_state, expected_state)
        errors[op] = row_errors(output, expected[share.start : share.stop])

        tolerance = MARGIN * ROUNDOFF[Format.FLOAT32] * math.sqrt(full_batch.rows + spec.entries)
        shape = f"{full_batch.rows} rows in {group.size} shards"
        source = f"headrace/ranks/context_parallel.py:{getattr(ContextParallelOps, op).__code__.co_firstlineno}"
        for name, errors_by_row in errors.items():
            error = float(errors_by_row.max())
            what = "a row" if name == op else "a head of the merged state"
            evidence = (
                f"From the same inputs and state at position {span.start:,}, {what} is off by {error:.1e} of its "
                f"size, where float32 allows {tolerance:.1e}."
            )
            place = Place(op=name, layer=state_name(spec), shape=shape, source=source)
            self._record(RankOpResult(AGAINST_WHOLE_SPAN, place, error, tolerance, evidence))
        return output

    def _record(self, new: RankOpResult) -> None:
        """Counts the call, and keeps its error if it is the op's largest so far."""
        new.place.rank = self._runner.mesh.rank
        key = (new.against, new.place.op)
        old = self._errors.get(key)
        if old is None:
            self._errors[key] = new
            return
        worst = old if old.error / old.tolerance >= new.error / new.tolerance else new
        self._errors[key] = replace(worst, num_calls=old.num_calls + 1)


# The driver rank calls the next three functions on each follower rank.


def start_on_follower(worker: WorkerContext, spare_slot: tuple[int, ...], max_tokens: int) -> None:
    worker.store(RankChecker(worker.get(ParallelModelRunner), spare_slot, max_tokens))


def set_reference_check_on_follower(worker: WorkerContext, enabled: bool) -> None:
    worker.get(RankChecker).set_reference_check(enabled)


def finish_on_follower(worker: WorkerContext) -> list[RankOpResult]:
    return worker.pop(RankChecker).finish()
