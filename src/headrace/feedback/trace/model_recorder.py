"""Records the ops of a model, or of one pipeline stage, on all of its ranks, and measures their machine."""

import contextlib
from dataclasses import replace
from pathlib import Path

from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.core.errors import RankError
from headrace.feedback.machine import measure_machine, measure_peaks
from headrace.feedback.trace.capture import Capture, RankCapture
from headrace.feedback.trace.rank_recorder import RankRecorder, attach_on_follower, detach_on_follower
from headrace.ops.native.ops import NativeOps
from headrace.worker.runner import ModelRunner


class ModelRecorder:
    """Records from when it is made until `detach`. Do both between steps, on the thread that runs the steps."""

    def __init__(self, runner: ModelRunner, rank_executor: MultiprocExecutor | None) -> None:
        self._runner = runner
        self._rank_executor = rank_executor
        self._follower_captures: list[RankCapture] = []
        # The peaks are measured before and after the trace, so that one slow moment of the machine does not lower them.
        self._peaks_before = measure_peaks(runner.ops)
        self.driver = RankRecorder(runner)
        if rank_executor:
            rank_executor.call_followers(attach_on_follower)
        self._scheduled_before = _scheduled_times()
        self.is_recording = True

    @property
    def num_passes(self) -> int:
        return len(self.driver.passes)

    def count_op_calls(self) -> int:
        """Returns how many all the ranks have recorded so far. Any thread may call this."""
        return self.driver.num_op_calls * (self._rank_executor.mesh.size if self._rank_executor else 1)

    def detach(self) -> None:
        """Stops recording, collects the follower ranks' captures, and measures the machine's roofline."""
        if not self.is_recording:
            return
        self.is_recording = False
        self._core_share = _core_share(self._scheduled_before, _scheduled_times())
        self.driver.detach()
        if self._rank_executor:
            with contextlib.suppress(RankError):  # If a rank has died, the driver's capture is still worth having.
                self._follower_captures = self._rank_executor.call_followers(detach_on_follower)
        model = self._runner.model
        weights = list(self.driver.weights.values())
        if model.stage.is_last:
            weights.insert(0, model.lm_head.data)
        machine = measure_machine(self._runner.ops, weights)
        peaks = {name: max(peak, self._peaks_before[name]) for name, peak in machine.operations_per_second.items()}
        self._machine = replace(machine, operations_per_second=peaks)

    def capture(self, start: int, end: int) -> Capture:
        """After `detach`, any thread may call this."""
        return Capture.model_construct(
            **vars(self.driver.capture(end)),
            start=start,
            end=end,
            backend=self._runner.ops.describe(),
            is_native=isinstance(self._runner.ops, NativeOps),
            machine=self._machine,
            core_share=self._core_share,
            followers=self._follower_captures,
        )


def _scheduled_times() -> tuple[int, int]:
    """Returns the nanoseconds for which this thread has run, and has waited for a core. Only Linux counts them."""
    try:
        running, waiting, _ = Path("/proc/thread-self/schedstat").read_text().split()
    except OSError:
        return 0, 0
    return int(running), int(waiting)


def _core_share(before: tuple[int, int], after: tuple[int, int]) -> float:
    running = after[0] - before[0]
    waiting = after[1] - before[1]
    return running / (running + waiting) if running else 1.0
