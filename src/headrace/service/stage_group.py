"""Starts a pipeline's stages, has them agree on their sizes, and replaces those that die."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, as_completed, wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from headrace.comm.channel import Address
from headrace.core.errors import HeadraceError, LoadError
from headrace.core.options import Options
from headrace.core.stage import PipelineStage
from headrace.ops.native.library import MAX_ISA_VARIABLE
from headrace.pipeline.executor import UnlikeStageError
from headrace.pipeline.launcher import StageLauncher, StageProcess
from headrace.pipeline.partition import StageCapacity
from headrace.service import stage_worker
from headrace.service.loading import Loader
from headrace.service.placement import Placement
from headrace.service.stage_sizes import agree_on_placements, divide_layers
from headrace.service.stage_worker import LoadedStage, StageInfo, StageSetup

log = logging.getLogger(__name__)

HANG_TIMEOUT_SECONDS = 30
PING_TIMEOUT_SECONDS = 15

Result = TypeVar("Result")


@dataclass(frozen=True)
class RunningStage:
    layers: PipelineStage
    placement: Placement
    process: StageProcess
    loaded: LoadedStage


class StageGroup:
    """The `Stages` of a `PipelineExecutor`."""

    def __init__(self, loader: Loader, options: Options, launcher: StageLauncher, max_image_tokens: int) -> None:
        """Returns once every stage has loaded. `loader` is the driver's, and `options` are as the user gave them."""
        self.secret = secrets.token_bytes(32)
        self._loader = loader
        self._options = options
        self._launcher = launcher
        self._processes: dict[int, StageProcess] = {}  # By stage. It includes those that have yet to load.
        self._lock = threading.Lock()
        self._is_closed = False
        try:
            self.stages = self._start(max_image_tokens)
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> list[Address]:
        return [stage.loaded.address for stage in self.stages]

    def call_stages(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Has every stage call `function(worker_context, *arguments)` between two of its steps."""
        return self._results(self._call_each(function, lambda _: arguments))

    def replace_dead(self) -> None:
        pings = [stage.process.worker.call(stage_worker.ping, in_background=True) for stage in self.stages]
        wait(pings, PING_TIMEOUT_SECONDS)
        for index, ping in enumerate(pings):
            if not ping.done() or ping.exception():
                log.warning("Replacing stage %d: %s", index, ping.exception() if ping.done() else "it does not answer")
                self.stages[index] = self._replace(self.stages[index])

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes.values():
            process.worker.kill()

    def _start(self, max_image_tokens: int) -> list[RunningStage]:
        indices = range(self._options.pipeline_parallel_size)
        launches = [self._launch_in_background(index) for index in indices]
        for launch in as_completed(launches):
            launch.result()
        processes = [launch.result() for launch in launches]
        infos = self._results(self._call_each(stage_worker.open_model, lambda index: [self._setup(processes[index])]))
        self._first_info = infos[0]
        for index, info in enumerate(infos):
            self._check_same_bits(index, info)
        self._check_driver()

        speeds = self._measure_speeds()
        capacities = [StageCapacity(info.memory_bytes, speed) for info, speed in zip(infos, speeds, strict=True)]
        layers = divide_layers(self._loader, capacities)
        self._results(self._call_each(stage_worker.take_layers, lambda index: [layers[index]]))
        placements = agree_on_placements(self._propose_placements, max_image_tokens)
        for stage, process, speed in zip(layers, processes, speeds, strict=True):
            self._report(stage, process, speed / max(speeds))
        calls = self._call_each(
            stage_worker.load, lambda index: [placements[index], self.secret, processes[index].host]
        )
        loaded = self._results(calls)
        self._loader.host_arithmetic = "".join(stage.host_arithmetic for stage in loaded)
        for process in processes:
            process.worker.detect_hangs(HANG_TIMEOUT_SECONDS)
        return [RunningStage(*parts) for parts in zip(layers, placements, processes, loaded, strict=True)]

    def _replace(self, stage: RunningStage) -> RunningStage:
        index = stage.layers.index
        stage.process.worker.kill()
        process = self._launch(index)
        worker = process.worker
        try:
            self._check_same_bits(index, worker.call(stage_worker.open_model, self._setup(process)).result())
            worker.call(stage_worker.take_layers, stage.layers).result()
            loaded = worker.call(stage_worker.load, stage.placement, self.secret, process.host).result()
            if loaded.host_arithmetic != stage.loaded.host_arithmetic:
                raise UnlikeStageError(
                    f"stage {index} on {process.host} runs its experts on a CPU whose bits differ from those of the "
                    "stage that it replaces"
                )
        except BaseException:
            worker.kill()
            raise
        worker.detect_hangs(HANG_TIMEOUT_SECONDS)
        return replace(stage, process=process, loaded=loaded)

    def _launch_in_background(self, index: int) -> Future[StageProcess]:
        """Ray may take minutes to find a node. A daemon thread lets Ctrl-C, or another stage's error, end that wait."""
        launch: Future[StageProcess] = Future()

        def run() -> None:
            try:
                launch.set_result(self._launch(index))
            except Exception as error:
                launch.set_exception(error)

        threading.Thread(target=run, name="headrace-launch", daemon=True).start()
        return launch

    def _launch(self, index: int) -> StageProcess:
        if self._is_closed:
            raise LoadError("the pipeline has been stopped")
        process = self._launcher.start(index)
        with self._lock:
            if not self._is_closed:
                self._processes[index] = process
                return process
        process.worker.kill()
        raise LoadError("the pipeline has been stopped")

    def _setup(self, process: StageProcess) -> StageSetup:
        options = self._options
        changes = dict(pipeline_parallel_size=1, device=process.device, threads=options.threads or process.threads)
        folder = self._loader.folder
        return StageSetup(
            folder.location,
            folder.commit,
            options.model_copy(update=changes),
            process.share_bytes,
            self._loader.cache_formats,
            self._launcher.may_span_machines,
        )

    def _check_same_bits(self, index: int, info: StageInfo) -> None:
        first = self._first_info
        name = f"stage {index} on {self._processes[index].host}"
        if info.weights_identity != first.weights_identity:
            raise UnlikeStageError(f"{name} has other weights or another config.json than stage 0 started with")
        if info.arithmetic != first.arithmetic:
            raise UnlikeStageError(_describe_unlike_kernels(name, info.arithmetic, first.arithmetic))

    def _check_driver(self) -> None:
        """The driver has the vision tower, and names the disk cache's files after its own copy of the weights."""
        loader = self._loader
        first = self._first_info
        if loader.weights_identity(self._launcher.may_span_machines) != first.weights_identity:
            raise UnlikeStageError("this machine has other weights or another config.json than the stages")
        if self._options.device == "cpu" and loader.arithmetic != first.arithmetic:
            raise UnlikeStageError(_describe_unlike_kernels("this machine", loader.arithmetic, first.arithmetic))
        loader.arithmetic = first.arithmetic

    def _measure_speeds(self) -> list[float]:
        """Stages on one machine count as equally fast, so that noise does not unbalance them."""
        processes = [self._processes[index] for index in range(len(self._processes))]
        one_of_each_host = {process.host: process for process in processes}
        if len(one_of_each_host) == 1:
            return [1.0] * len(processes)
        speeds = {
            host: each.worker.call(stage_worker.measure_speed).result() for host, each in one_of_each_host.items()
        }
        return [speeds[process.host] for process in processes]

    def _propose_placements(self, num_tokens: int | None) -> list[Placement]:
        return self._results(self._call_each(stage_worker.propose_placement, lambda _: [num_tokens]))

    def _report(self, stage: PipelineStage, process: StageProcess, relative_speed: float) -> None:
        layers = stage.layers(self._loader.architecture.config.num_hidden_layers)
        speed = f", which has {relative_speed:.0%} of the fastest stage's speed" if relative_speed < 1 else ""
        log.info("Stage %d has layers %d to %d, on %s%s", stage.index, layers[0], layers[-1], process.host, speed)

    def _call_each(
        self, function: Callable[..., Result], arguments_of: Callable[[int], Iterable[Any]]
    ) -> list[Future[Result]]:
        indices = range(len(self._processes))
        return [self._processes[index].worker.call(function, *arguments_of(index)) for index in indices]

    def _results(self, calls: list[Future[Result]]) -> list[Result]:
        """Raises as soon as any call fails, since the others may be loading for minutes."""
        finished, _ = wait(calls, return_when="FIRST_EXCEPTION")
        for index, call in enumerate(calls):
            error = call.exception() if call in finished else None
            if isinstance(error, HeadraceError):
                raise LoadError(f"stage {index} on {self._processes[index].host}: {error}") from error
        return [call.result() for call in calls]


def _describe_unlike_kernels(name: str, arithmetic: str, expected: str) -> str:
    return (
        f"{name} computes with {arithmetic}, and stage 0 with {expected}, whose bits differ; set {MAX_ISA_VARIABLE} to "
        "an instruction set that every machine has, such as avx2"
    )
