"""What every rank checks of its own work while the `ranks` stage runs. All of it is per call: no error carries over."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from headrace.comm.follower import RankWorker
from headrace.core.plan import Span
from headrace.core.state import Format, ReplayBuffer
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check.ops import run_and_judge
from headrace.feedback.check.precision import MARGIN, ROUNDOFF, row_errors
from headrace.feedback.check.states import name_of, state_after
from headrace.feedback.patching import replaced
from headrace.feedback.report import Place
from headrace.ops.batch import Batch, StepTables
from headrace.ops.reference.distributed import COLLECTIVES
from headrace.ranks.context_parallel import ContextParallelOps, ContextShard
from headrace.worker.rank import ParallelModelRunner

# The comparison with one rank covers these: they only move bits, or choose among near-ties.
_NOT_JUDGED = (*COLLECTIVES, "copy_blocks", "shortlist_pools", "merge_shortlists")
_EDGES = {"short_conv": 1, "previous_rows": 1, "delta_rule": 3}  # and how many activations each takes


@dataclass(frozen=True)
class Result:
    """The worst of one op's calls on one rank."""

    against: str  # "the reference", or "the whole span"
    place: Place
    error: float
    tolerance: float
    evidence: str
    calls: int = 1


class Audit:
    def __init__(self, runner: ParallelModelRunner, spare_slot: tuple[int, ...], max_tokens: int) -> None:
        self._runner, self._spare_slot = runner, spare_slot
        self._tables = StepTables(runner.pool.layout, max_tokens)
        self._results: dict[tuple[str, str | None], Result] = {}
        self._attached, self._scrutiny = contextlib.ExitStack(), contextlib.ExitStack()
        if runner.mesh.context.size > 1:
            self._split = cast(ContextParallelOps, runner.model.ops)
            self._attached.enter_context(replaced(runner, "advance_alone", self._with_a_spare(runner.advance_alone)))
            for op in _EDGES:
                self._attached.enter_context(replaced(self._split, op, self._against_the_whole(op)))

    def scrutinise(self, is_on: bool) -> None:
        """Meanwhile, passes run op by op, and each op is set against the reference at this rank's own shapes."""
        self._scrutiny.close()
        if is_on and self._runner.ops.same_tokens:
            self._scrutiny.enter_context(replaced(self._runner, "forward", self._runner.op_by_op))
            self._scrutiny.enter_context(intercept(self._runner.ops, self._against_the_reference))

    def finish(self) -> list[Result]:
        self._scrutiny.close()
        self._attached.close()
        return list(self._results.values())

    def _against_the_reference(self, call: OpCall, run: Callable[..., Any]) -> Any:
        if call.op in _NOT_JUDGED:
            return run(*call.arguments.values())
        place = call.place
        result, _, verdict = run_and_judge(call, run)
        self._note(Result("the reference", place, verdict.error, verdict.tolerance, str(verdict)))
        return result

    def _with_a_spare(self, advance: Callable[[Span], Tensor]) -> Callable[[Span], Tensor]:
        def copy_and_advance(span: Span) -> Tensor:
            self._runner.ops.copy_blocks(self._runner.pool, span.slot, self._spare_slot)
            return advance(span)

        return copy_and_advance

    def _against_the_whole(self, op: str) -> Callable[..., Tensor]:
        """Runs the op in pieces, and again on all their rows together, from a copy of the slot."""
        split = getattr(self._split, op)

        def both(*values: Any) -> Tensor:
            *settings, spec, piece = values[_EDGES[op] :]
            got: Tensor = split(*values)
            if not isinstance(piece, ContextShard):
                return got
            span, pool, group = piece.full_batch.spans[0], piece.pool, self._runner.mesh.context
            whole: Batch = self._tables.fill([replace(span, slot=self._spare_slot)], pool)
            wanted = split(
                *(self._split.all_gather_rows(x, piece) for x in values[: _EDGES[op]]), *settings, spec, whole
            )
            own = group.shard_range(whole.rows)
            errors = {op: row_errors(got, wanted[own.start : own.stop])}
            if isinstance(spec, ReplayBuffer):
                states = (state_after(pool, spec, each) for each in (span, whole.spans[0]))
                errors = {"merge_state": row_errors(*cast(tuple[Tensor, Tensor], states))} | errors
            allowed = MARGIN * ROUNDOFF[Format.FLOAT32] * math.sqrt(whole.rows + spec.entries)
            shape, line = (
                f"{whole.rows} rows in {group.size} pieces",
                getattr(ContextParallelOps, op).__code__.co_firstlineno,
            )
            for name, rows in errors.items():
                place = Place(
                    op=name, layer=name_of(spec), shape=shape, source=f"headrace/ranks/context_parallel.py:{line}"
                )
                what, error = "a row" if name == op else "a head of the merged state", float(rows.max())
                evidence = (
                    f"From the same inputs and state at position {span.start:,}, {what} is off by {error:.1e} of its "
                    f"size, where float32 allows {allowed:.1e}."
                )
                self._note(Result("the whole span", place, error, allowed, evidence))
            return got

        return both

    def _note(self, new: Result) -> None:
        new.place.rank = self._runner.mesh.rank
        old = self._results.get(key := (new.against, new.place.op))
        worst = old if old and old.error / old.tolerance >= new.error / new.tolerance else new
        self._results[key] = replace(worst, calls=1 + (old.calls if old else 0))


def begin(rank_worker: RankWorker, spare_slot: tuple[int, ...], max_tokens: int) -> None:
    rank_worker.instrument = Audit(rank_worker.runner, spare_slot, max_tokens)


def scrutinise(rank_worker: RankWorker, is_on: bool) -> None:
    rank_worker.instrument.scrutinise(is_on)


def finish(rank_worker: RankWorker) -> list[Result]:
    return cast(Audit, rank_worker.instrument).finish()
