"""Records a pipeline: the driver's spans in this process, and each stage's ops in the stage's own."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future

from headrace.comm.worker_main import WorkerContext
from headrace.core.costs import Machine
from headrace.core.errors import EngineError, HeadraceError
from headrace.feedback.trace.capture import Capture, ModelPass, StageCapture, now
from headrace.feedback.trace.model_recorder import ModelRecorder
from headrace.feedback.trace.span_recorder import SpanRecorder
from headrace.service.stage_group import RunningStage
from headrace.service.starting import LoadedModel

COUNT_INTERVAL_NANOSECONDS = 250_000_000  # The stages are asked this often how much they have recorded.
NUM_CLOCK_READINGS = 3


class PipelineRecorder:
    """Records from when it is made until `detach`. Do both on the engine's thread.

    The stages are called one at a time, so that those on one machine do not measure its peaks against each other.
    """

    num_passes = 0  # The driver runs none itself.

    def __init__(self, stages: Sequence[RunningStage], num_layers: int) -> None:
        self.driver = SpanRecorder()
        self._stages = list(stages)  # A process that replaces one of these later has no recorder.
        self._num_layers = num_layers
        self._counts: list[Future[int]] = []
        self._counted_at = now()
        self._num_op_calls = 0
        self._clock_offsets = []
        for stage in self._stages:
            try:
                self._clock_offsets.append(_measure_clock_offset(stage))
                stage.process.worker.call(_attach).result()
            except HeadraceError as error:
                self.detach()
                raise EngineError(f"stage {stage.layers.index} cannot be traced now: {error}") from error

    def count_op_calls(self) -> int:
        """Returns how many the stages had recorded a moment ago. It does not wait for them."""
        if now() - self._counted_at > COUNT_INTERVAL_NANOSECONDS and all(count.done() for count in self._counts):
            self._num_op_calls = sum(count.result() for count in self._counts if not count.exception())
            self._counts = [stage.process.worker.call(_count_op_calls, in_background=True) for stage in self._stages]
            self._counted_at = now()
        return self._num_op_calls

    def detach(self) -> None:
        for stage in self._stages:
            with contextlib.suppress(HeadraceError):
                stage.process.worker.call(_detach).result()

    def capture(self, start: int, end: int) -> Capture:
        """Collects the stages' captures. After `detach`, any thread may call this, but only once."""
        calls = [
            stage.process.worker.call(_take_capture, start + offset, end + offset, in_background=True)
            for stage, offset in zip(self._stages, self._clock_offsets, strict=True)
        ]
        captures = []
        lost_stages = []
        for stage, offset, call in zip(self._stages, self._clock_offsets, calls, strict=True):
            if call.exception():
                lost_stages.append(stage.layers.index)
                continue
            layers = stage.layers.layers(self._num_layers)
            captures.append(
                StageCapture.model_construct(
                    **vars(call.result()),
                    index=stage.layers.index,
                    host=stage.process.host,
                    first_layer=layers[0],
                    last_layer=layers[-1],
                    clock_offset=offset,
                )
            )
        last_passes = [] if len(self._stages) - 1 in lost_stages else captures[-1].passes
        for capture in captures:
            capture.passes = _with_prompt_rows(capture.passes, last_passes)
        return Capture.model_construct(
            sites=[],
            intervals=self.driver.intervals_until(end),
            passes=[],
            ops=[],
            start=start,
            end=end,
            backend="",
            machine=Machine(0, 0, {}),
            stages=captures,
            lost_stages=lost_stages,
        )


def _measure_clock_offset(stage: RunningStage) -> int:
    """Returns 0 if the stage's clock may be the driver's own. Otherwise it is right to within half a round trip."""
    readings = []
    for _ in range(NUM_CLOCK_READINGS):
        sent = now()
        stage_time = stage.process.worker.call(_read_clock, in_background=True).result()
        readings.append((now() - sent, stage_time - sent))
    round_trip, ahead = min(readings)
    return 0 if 0 <= ahead <= round_trip else ahead - round_trip // 2


def _with_prompt_rows(passes: list[ModelPass], last_stage_passes: list[ModelPass]) -> list[ModelPass]:
    """Only the last stage is told which spans sample, so only it can tell a prompt's chunk from a step with drafts.

    In a pass that it has not recorded, every span of several tokens counts as a chunk.
    """
    known = {tuple(each.extents): each.prompt_rows for each in last_stage_passes if not each.drafting}
    corrected = []
    for model_pass in passes:
        guess = sum(extent.rows for extent in model_pass.extents if extent.rows > 1)
        corrected.append(model_pass._replace(prompt_rows=known.get(tuple(model_pass.extents), guess)))
    return corrected


# The driver calls the remaining functions in each stage's process.


def _read_clock(worker: WorkerContext) -> int:
    return now()


def _attach(worker: WorkerContext) -> None:
    loaded = worker.get(LoadedModel)
    worker.store(ModelRecorder(loaded.runner, loaded.rank_executor))


def _count_op_calls(worker: WorkerContext) -> int:
    return worker.get(ModelRecorder).count_op_calls()


def _detach(worker: WorkerContext) -> None:
    with contextlib.suppress(LookupError):  # If attaching has failed at one stage, the later ones have no recorder.
        worker.get(ModelRecorder).detach()


def _take_capture(worker: WorkerContext, start: int, end: int) -> Capture:
    """The capture is longer than the driver's if batches were in flight at its start or its end."""
    recorder = worker.pop(ModelRecorder)
    intervals = recorder.driver.intervals
    start = min([start, *(interval.start for interval in intervals)])
    end = max([end, *(interval.end for interval in intervals)])
    return recorder.capture(start, end)
