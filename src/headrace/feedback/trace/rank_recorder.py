"""Records the passes and ops of one rank. It attaches between two steps and leaves nothing behind."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from headrace.comm.follower import RankWorker
from headrace.core.costs import Extent, Formula
from headrace.core.plan import StepPlan, StepResult
from headrace.feedback.calls import ListedCall, OpCall, intercept, list_calls
from headrace.feedback.machine import synchronize
from headrace.feedback.patching import replaced
from headrace.feedback.report import Place
from headrace.feedback.trace.capture import ENGINE, Interval, OpRun, Pass, RankCapture, Site, now
from headrace.ops import costs
from headrace.ops.batch import Batch
from headrace.ops.native.library import END, START, THREADS, WORK, KernelRecords
from headrace.ops.native.ops import NativeOps
from headrace.ranks.layer_split import LayerSplitPool
from headrace.worker.runner import ModelRunner

GIL_WAIT = 100_000  # a return from native code that takes longer than this had to wait for the GIL

Result = TypeVar("Result")


class RankRecorder:
    """Make it, and close `attached`, on the thread that runs the steps. While it records, it does little but append."""

    def __init__(self, runner: ModelRunner, rank: int = 0) -> None:
        self._runner, self._ops, self._rank, self._thread = runner, runner.ops, rank, threading.current_thread()
        self._sites: list[Site] = []
        self._site_of: dict[tuple[str, str, str], int] = {}
        self.weights: dict[str, Tensor] = {}
        self.intervals: list[Interval] = []
        self._passes: list[Pass] = []
        self._launches: list[
            tuple[list[int], int, int, KernelRecords]
        ] = []  # sites, pass, rows, and their kernels' records
        self._runs: list[OpRun] = []  # of ops that launched no kernel
        self._within, self.ops_seen = -1, 0
        self._heard: list[KernelRecords] = []

        probe, model = runner.dummy_batch(), runner.model
        passes = {False: model, True: model.draft} if isinstance(self._ops, NativeOps) else {}
        self._programs = {
            drafting: [self._add_site(each) for each in list_calls(self._ops, partial(forward, probe))]
            for drafting, forward in passes.items()
            if forward
        }
        self.attached = contextlib.ExitStack()
        self.wrap(runner, "run", self._run)
        self.wrap(runner, "forward", self._forward)
        if isinstance(runner.pool, LayerSplitPool):
            self.wrap(runner.pool, "broadcast", partial(self.timed, "lend a layer"))
            self.wrap(runner.pool, "await_loan", partial(self.timed, "loan is late"))
        self.attached.enter_context(intercept(self._ops, self._op))
        if isinstance(self._ops, NativeOps):
            self.attached.enter_context(replaced(self._ops.runtime, "listener", self._hear))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` takes the real method first."""
        self.attached.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))

    def timed(self, name: str, work: Callable[..., Result], *values: Any, **named: Any) -> Result:
        start = now()
        try:
            return work(*values, **named)
        finally:
            self.intervals.append(Interval(name, self.name_of(threading.current_thread()), start, now()))

    def name_of(self, thread: threading.Thread) -> str:
        return ENGINE if thread is self._thread else thread.name

    def own_capture(self, end: int) -> RankCapture:
        """Once it is detached, on any thread."""
        runs = list(self._runs)
        for sites, within, rows, records in self._launches:
            counts = [self._sites[site].kernels for site in sites] if len(sites) > 1 else [len(records)]
            ends = np.cumsum(counts)
            sums = np.add.reduceat(records[:, WORK:], ends - counts).tolist()
            times = records[ends - counts, START].tolist(), records[ends - 1, END].tolist()
            runs += [
                OpRun(site, within, rows, start, end, own[0], own[THREADS - WORK :])
                for site, start, end, own in zip(sites, *times, sums, strict=True)
            ]
        intervals = [interval for interval in self.intervals if interval.end <= end]
        return RankCapture.model_construct(sites=self._sites, intervals=intervals, passes=self._passes, ops=runs)

    def _run(self, run: Callable[[StepPlan], StepResult], plan: StepPlan) -> StepResult:
        start, self._within = now(), len(self._passes)
        try:
            return self.timed("draft" if plan.drafting else "run", run, plan)
        finally:
            prompt_rows = sum(len(span.tokens) for span in plan.spans if len(span.draws) < len(span.tokens))
            self._passes.append(Pass(start, now(), plan.drafting, [*map(Extent.of, plan.spans)], prompt_rows))
            self._within = -1

    def _forward(self, forward: Callable[[Batch, bool], Tensor], batch: Batch, drafting: bool) -> Tensor:
        if not self._programs:  # a graph would hide its ops, and cannot be captured while they are timed
            return self._runner.op_by_op(batch, drafting)
        hidden = forward(batch, drafting)
        if self._heard:  # a recorded program ran, and no op was called
            self._note_launch(self._programs[drafting], batch.rows)
        return hidden

    def _hear(self, records: KernelRecords) -> None:
        if (returned := now()) - (finished := int(records[-1, END])) > GIL_WAIT:
            self.intervals.append(Interval("waiting for the GIL", ENGINE, finished, returned))
        self._heard.append(records)

    def _op(self, call: OpCall, run: Callable[..., Any]) -> Any:
        start, result = now(), run(*call.arguments.values())
        synchronize(self._ops)
        end = now()
        if (site := self._site_of.get((call.op, call.layer, call.source))) is None:
            formula: Formula = costs.formula(call.op, call.arguments, result)
            site = self._add_site(ListedCall(call, formula, result is not None, sum(map(len, self._heard))))
        if self._heard:
            self.intervals.append(Interval("call", ENGINE, start, end, site))
            self._note_launch([site], call.rows)
        else:
            self._runs.append(OpRun(site, self._within, call.rows, start, end, 0, [end - start]))
            self.ops_seen += 1
        return result

    def _note_launch(self, sites: list[int], rows: int) -> None:
        records = self._heard[0] if len(self._heard) == 1 else np.concatenate(self._heard)
        self._launches.append((sites, self._within, rows, records))
        self._heard, self.ops_seen = [], self.ops_seen + len(sites)

    def _add_site(self, listed: ListedCall) -> int:
        call = listed.call
        place = Place(
            op=call.op, layer=call.layer or None, shape=call.shape or None, rank=self._rank, source=call.source
        )
        self._site_of[call.op, call.layer, call.source] = len(self._sites)
        self._sites.append(Site(place, listed.formula, listed.num_kernels))
        self.weights |= {matrix.name: matrix.data for matrix in call.matrices.values() if matrix.name != "head"}
        return len(self._sites) - 1


def attach(rank_worker: RankWorker) -> None:
    rank_worker.instrument = RankRecorder(rank_worker.runner, rank_worker.mesh.rank)


def detach(rank_worker: RankWorker) -> RankCapture:
    recorder: RankRecorder = rank_worker.instrument
    recorder.attached.close()
    rank_worker.instrument = None
    return recorder.own_capture(now())
