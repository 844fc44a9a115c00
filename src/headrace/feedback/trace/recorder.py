"""Records a running service. It attaches between two steps and leaves nothing behind."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from headrace.core.costs import Extent, Formula
from headrace.core.plan import StepPlan, StepResult
from headrace.feedback.calls import Call, Listed, intercept, list_calls
from headrace.feedback.machine import measure_machine, synchronize
from headrace.feedback.patching import replaced
from headrace.feedback.report import Place
from headrace.feedback.trace.capture import ENGINE, MOST_OPS, Capture, Exchange, Interval, OpRun, Pass, Site, now
from headrace.feedback.trace.watcher import Watcher
from headrace.ops import costs
from headrace.ops.batch import Batch
from headrace.ops.native.library import END, START, THREADS, WORK, Records
from headrace.ops.native.ops import NativeOps
from headrace.service.service import Service

GIL_WAIT = 100_000  # a return from native code that takes longer than this had to wait for the GIL

Result = TypeVar("Result")


class Recorder:
    """Make it, and `detach` it, on the engine's thread. While it records, it does little but append."""

    def __init__(self, service: Service, seconds: float) -> None:
        self._service, self._runner, self._ops = service, service.runner, service.runner.ops
        self._sites: list[Site] = []
        self._site_of: dict[tuple[str, str, str], int] = {}
        self._weights: dict[str, Tensor] = {}
        self._intervals: list[Interval] = []
        self._passes: list[Pass] = []
        self._launches: list[tuple[list[int], int, int, Records]] = []  # sites, pass, rows, and their kernels' records
        self._runs: list[OpRun] = []  # of ops that launched no kernel
        self.exchanges: list[Exchange] = []
        self._within, self._ops_seen = -1, 0
        self._heard: list[Records] = []

        probe, model = self._runner.probe(), self._runner.model
        passes = {False: model, True: model.draft} if isinstance(self._ops, NativeOps) else {}
        self._programs = {
            drafting: [self._add_site(each) for each in list_calls(self._ops, partial(forward, probe))]
            for drafting, forward in passes.items()
            if forward
        }
        self._attached = contextlib.ExitStack()
        self._attach()
        self._start = self._end = now()
        self._idle_since = None if service.engine.busy else self._start
        self._deadline, self.is_recording = self._start + round(seconds * 1e9), True
        self._watcher = Watcher(threading.current_thread(), self._keep_within_limits)

    def detach(self) -> None:
        if self.is_recording:
            self._wake(end := now())
            self.is_recording, self._end = False, end
            self._attached.close()
            self._watcher.stop()
            self._machine = measure_machine(self._ops, [self._runner.model.head.data, *self._weights.values()])

    def capture(self) -> Capture:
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
        return Capture.model_construct(
            start=self._start,
            end=self._end,
            backend=self._ops.describe(),
            threads=self._ops.threads if isinstance(self._ops, NativeOps) else 1,
            machine=self._machine,
            sites=self._sites,
            intervals=[interval for interval in self._intervals if interval.end <= self._end],
            passes=self._passes,
            ops=runs,
            exchanges=[exchange._replace(sent=list(exchange.sent)) for exchange in self.exchanges],
            ticks=[tick for tick in self._watcher.ticks if tick.resumed <= self._end],
        )

    def _attach(self) -> None:
        service, engine = self._service, self._service.engine
        patches: list[tuple[object, str, Callable[..., Any]]] = [
            *((engine, name, partial(self._outermost, name)) for name in ("step", "add", "abort", "tidy")),
            (engine.scheduler, "schedule", partial(self._timed, "schedule")),
            (self._runner, "run", self._run),
            (self._runner, "forward", self._forward),
            (service, "start", partial(self._timed, "submit")),
            *((service.prompts, name, partial(self._timed, "tokenise")) for name in ("chat", "raw")),
        ]
        if disk := engine.scheduler.cache.disk:
            patches += [(disk.files, name, partial(self._disk, name)) for name in ("read", "write")]
        for owner, name, wrapper in patches:
            self._attached.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))
        self._attached.enter_context(intercept(self._ops, self._op))
        if isinstance(self._ops, NativeOps):
            self._attached.enter_context(replaced(self._ops.runtime, "listener", self._hear))

    def _keep_within_limits(self) -> None:
        if self._deadline and self._service.alive and (now() > self._deadline or self._ops_seen > MOST_OPS):
            self._deadline = 0
            self._service.thread.between_steps(self.detach)

    def _timed(self, name: str, work: Callable[..., Result], *values: Any, **named: Any) -> Result:
        start = now()
        try:
            return work(*values, **named)
        finally:
            self._intervals.append(Interval(name, self._watcher.name_of(threading.current_thread()), start, now()))

    def _outermost(self, name: str, work: Callable[..., Any], *values: Any) -> Any:
        self._wake(now())
        result = self._timed(name, work, *values)
        self._idle_since = None if self._service.engine.busy else now()
        return result

    def _wake(self, time: int) -> None:
        if self._idle_since:
            self._intervals.append(Interval("no requests", ENGINE, self._idle_since, time))

    def _disk(self, name: str, work: Callable[..., Any], *values: Any) -> Any:
        has_streams = any(sequence.is_streaming for sequence in self._service.engine.scheduler.running)
        return self._timed(f"disk {name}" + " beside streams" * has_streams, work, *values)

    def _run(self, run: Callable[[StepPlan], StepResult], plan: StepPlan) -> StepResult:
        start, self._within = now(), len(self._passes)
        try:
            return self._timed("draft" if plan.drafting else "run", run, plan)
        finally:
            prompt_rows = sum(len(span.tokens) for span in plan.spans if len(span.draws) < len(span.tokens))
            self._passes.append(Pass(start, now(), plan.drafting, [*map(Extent.of, plan.spans)], prompt_rows))
            self._within = -1

    def _forward(self, forward: Callable[[Batch, bool], Tensor], batch: Batch, drafting: bool) -> Tensor:
        hidden = forward(batch, drafting)
        if self._heard:  # a recorded program ran, and no op was called
            self._note_launch(self._programs[drafting], batch.rows)
        return hidden

    def _hear(self, records: Records) -> None:
        if (returned := now()) - (finished := int(records[-1, END])) > GIL_WAIT:
            self._intervals.append(Interval("waiting for the GIL", ENGINE, finished, returned))
        self._heard.append(records)

    def _op(self, call: Call, run: Callable[..., Any]) -> Any:
        start, result = now(), run(*call.arguments.values())
        synchronize(self._ops)
        end = now()
        if (site := self._site_of.get((call.op, call.layer, call.source))) is None:
            formula: Formula = costs.formula(call.op, call.arguments, result)
            site = self._add_site(Listed(call, formula, result is not None, sum(map(len, self._heard))))
        if self._heard:
            self._intervals.append(Interval("call", ENGINE, start, end, site))
            self._note_launch([site], call.rows)
        else:
            self._runs.append(OpRun(site, self._within, call.rows, start, end, 0, [end - start]))
            self._ops_seen += 1
        return result

    def _note_launch(self, sites: list[int], rows: int) -> None:
        records = self._heard[0] if len(self._heard) == 1 else np.concatenate(self._heard)
        self._launches.append((sites, self._within, rows, records))
        self._heard, self._ops_seen = [], self._ops_seen + len(sites)

    def _add_site(self, listed: Listed) -> int:
        call = listed.call
        place = Place(op=call.op, layer=call.layer or None, shape=call.shape or None, source=call.source)
        self._site_of[call.op, call.layer, call.source] = len(self._sites)
        self._sites.append(Site(place, listed.formula, listed.kernels))
        self._weights |= {matrix.name: matrix.data for matrix in call.matrices.values() if matrix.name != "head"}
        return len(self._sites) - 1
