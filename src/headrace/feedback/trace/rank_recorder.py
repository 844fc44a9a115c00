"""Records the passes and op calls of one rank, through the hooks of its model runner, its ops and its thread pool."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.comm.worker_main import WorkerContext
from headrace.core.costs import Extent
from headrace.core.plan import StepPlan
from headrace.feedback.calls import ListedCall, OpCall, intercept, list_calls
from headrace.feedback.machine import synchronize
from headrace.feedback.report import Place
from headrace.feedback.trace.capture import ENGINE, NO_PASS, CallSite, Interval, ModelPass, OpRun, RankCapture, now
from headrace.feedback.trace.span_recorder import SpanRecorder
from headrace.ops import costs
from headrace.ops.batch import Batch
from headrace.ops.native.library import END, START, THREADS, WAIT, WORK, KernelRecords
from headrace.ops.native.ops import NativeOps
from headrace.worker.hooks import RunnerListener
from headrace.worker.runner import ModelRunner

# If Python resumes later than this many nanoseconds after the last kernel has ended, it had to wait for the GIL.
GIL_WAIT_NANOSECONDS = 100_000


class _NativeLaunch(NamedTuple):
    """The raw kernel timings of one op call, or of a whole recorded forward pass. They are decoded after the trace."""

    sites: list[int]  # The call site of each op that ran, in order.
    pass_index: int
    rows: int
    records: KernelRecords


class RankRecorder(SpanRecorder, RunnerListener):
    """Records from when it is made until `detach`. Do both between steps, on the thread that runs the steps.

    To disturb the timings as little as it can, it does little more than append to lists while it records.
    """

    def __init__(self, runner: ModelRunner, rank: int = 0) -> None:
        super().__init__()
        self._runner = runner
        self._ops = runner.ops
        self._rank = rank
        self.passes: list[ModelPass] = []
        self.num_op_calls = 0
        self.weights: dict[str, Tensor] = {}  # The matrices of the ops seen so far, apart from the LM head, by name.
        self._sites: list[CallSite] = []
        self._site_indices: dict[tuple[str, str, str], int] = {}  # By op, layer and source line.
        self._native_launches: list[_NativeLaunch] = []
        self._python_timed_ops: list[OpRun] = []  # Calls that launched no native kernel are timed from Python.
        self._unassigned_records: list[KernelRecords] = []  # Kernel timings that are not yet matched with their ops.
        self._pass_index = NO_PASS
        self._pass_start = 0
        # A recorded forward pass calls no ops as it runs, so its call sites are listed in advance, in kernel order.
        self._model_sites: list[int] = []
        self._draft_sites: list[int] = []

        self._hooks = contextlib.ExitStack()
        if isinstance(self._ops, NativeOps):
            batch = runner.dummy_batch()
            self._model_sites = self._list_sites(partial(runner.model, batch))
            if runner.model.draft:
                self._draft_sites = self._list_sites(partial(runner.model.draft, batch))
            self._hooks.enter_context(self._ops.runtime.listening(self._kernels_finished))
        else:
            # A CUDA graph would hide its ops, and cannot be captured while they are being timed.
            self._hooks.enter_context(runner.hooks.eager())
        self._hooks.enter_context(runner.hooks.listening(self))
        self._hooks.enter_context(intercept(self._ops, self._time_op))
        if isinstance(self._ops.host_ops, NativeOps):
            self._hooks.enter_context(self._ops.host_ops.runtime.listening(self._kernels_finished))
            self._hooks.enter_context(intercept(self._ops.host_ops, self._time_op))
        runner.hooks.spans.listener = self

    def detach(self) -> None:
        self._runner.hooks.spans.listener = None
        self._hooks.close()

    def capture(self, end: int) -> RankCapture:
        """Returns what was recorded up to the time `end`. After `detach`, any thread may call this."""
        ops = list(self._python_timed_ops)
        for launch in self._native_launches:
            ops += self._decode(launch)
        intervals = self.intervals_until(end)
        return RankCapture.model_construct(sites=self._sites, intervals=intervals, passes=self.passes, ops=ops)

    def step_started(self, plan: StepPlan) -> None:
        self._pass_index = len(self.passes)
        self._pass_start = now()

    def step_finished(self, plan: StepPlan) -> None:
        end = now()
        self.intervals.append(Interval("draft" if plan.drafting else "run", ENGINE, self._pass_start, end))
        # A decoding span samples from every one of its rows, so any other span is a chunk of a prompt.
        prompt_rows = sum(len(span.tokens) for span in plan.spans if len(span.draws) < len(span.tokens))
        extents = [Extent.of(span) for span in plan.spans]
        self.passes.append(ModelPass(self._pass_start, end, plan.drafting, extents, prompt_rows))
        self._pass_index = NO_PASS

    def forward_finished(self, batch: Batch, drafting: bool, hidden: Tensor) -> None:
        if self._unassigned_records:  # No op call has claimed these kernels, so a recorded program ran them.
            self._add_native_launch(self._draft_sites if drafting else self._model_sites, batch.rows)

    def _kernels_finished(self, records: KernelRecords) -> None:
        resumed = now()
        finished = int(records[-1, END])
        if resumed - finished > GIL_WAIT_NANOSECONDS:
            self.intervals.append(Interval("waiting for the GIL", ENGINE, finished, resumed))
        self._unassigned_records.append(records)

    def _time_op(self, call: OpCall, run: Callable[..., Any]) -> Any:
        start = now()
        result = run(*call.arguments.values())
        synchronize(self._ops)
        end = now()
        site = self._site_indices.get((call.op, call.layer, call.source))
        if site is None:
            formula = costs.formula(call.op, call.arguments, result)
            num_kernels = sum(len(records) for records in self._unassigned_records)
            site = self._add_site(ListedCall(call, formula, returns_value=result is not None, num_kernels=num_kernels))
        if self._unassigned_records:
            self.intervals.append(Interval("call", ENGINE, start, end, site))
            self._add_native_launch([site], call.rows)
        else:
            self._python_timed_ops.append(OpRun(site, self._pass_index, call.rows, start, end, 0, busy=[end - start]))
            self.num_op_calls += 1
        return result

    def _add_native_launch(self, sites: list[int], rows: int) -> None:
        """Assigns the kernel timings that have arrived since the previous launch to these call sites."""
        unassigned = self._unassigned_records
        records = unassigned[0] if len(unassigned) == 1 else np.concatenate(unassigned)
        self._native_launches.append(_NativeLaunch(sites, self._pass_index, rows, records))
        self._unassigned_records = []
        self.num_op_calls += len(sites)

    def _decode(self, launch: _NativeLaunch) -> list[OpRun]:
        """Divides a launch's kernels among its ops, and adds up the work and the threads' busy times for each op."""
        if len(launch.sites) == 1:
            kernel_counts = [len(launch.records)]
        else:
            kernel_counts = [self._sites[site].num_kernels for site in launch.sites]
        last_kernels = np.cumsum(kernel_counts) - 1
        first_kernels = last_kernels + 1 - kernel_counts
        starts = launch.records[first_kernels, START].tolist()
        ends = launch.records[last_kernels, END].tolist()
        work = np.add.reduceat(launch.records[:, WORK], first_kernels).tolist()
        busy = np.add.reduceat(launch.records[:, THREADS:], first_kernels).tolist()
        waits = np.add.reduceat(launch.records[:, WAIT], first_kernels).tolist()
        return [
            OpRun(site, launch.pass_index, launch.rows, *columns)
            for site, *columns in zip(launch.sites, starts, ends, work, busy, waits, strict=True)
        ]

    def _list_sites(self, forward: Callable[[], object]) -> list[int]:
        return [self._add_site(listed) for listed in list_calls(self._ops, forward)]

    def _add_site(self, listed: ListedCall) -> int:
        call = listed.call
        place = Place(
            op=call.op, layer=call.layer or None, shape=call.shape or None, rank=self._rank, source=call.source
        )
        index = len(self._sites)
        self._sites.append(CallSite(place, listed.formula, listed.num_kernels, is_gguf=bool(call.gguf_types)))
        self._site_indices[call.op, call.layer, call.source] = index
        if call.op == "experts" and self._ops.host_ops:
            return index  # These may be the host's, or on the device only for this call.
        resident = [matrix for matrix in call.matrices.values() if not matrix.stream]
        self.weights |= {matrix.name: matrix.data for matrix in resident if matrix.name != "head"}
        return index


# The driver rank calls the next two functions on each follower rank.


def attach_on_follower(worker: WorkerContext) -> None:
    worker.store(RankRecorder(worker.get(ModelRunner), worker.get(Mesh).rank))


def detach_on_follower(worker: WorkerContext) -> RankCapture:
    recorder = worker.pop(RankRecorder)
    recorder.detach()
    return recorder.capture(now())
