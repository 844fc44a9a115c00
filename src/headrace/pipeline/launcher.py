"""Where a pipeline's stages run. `cluster/stage_launcher.py` has the launcher for several machines."""

from dataclasses import dataclass
from typing import Protocol

import torch

from headrace.comm.numa import cpus_for_rank, pinned
from headrace.comm.worker_process import Worker, WorkerProcess
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.core.system import available_memory, usable_threads


@dataclass(frozen=True)
class StageProcess:
    """A stage's new process, and what each of its ranks may use unless --threads and --memory say otherwise."""

    worker: Worker
    pid: int
    host: str  # The address at which the other stages and the driver reach it.
    device: str
    threads: int
    share_bytes: int


class StageLauncher(Protocol):
    may_span_machines: bool

    def prepare(self, options: Options, driver_bytes: int) -> None:
        """Chooses the stages' machines and resources. The driver will take `driver_bytes` more of its own machine."""

    def start(self, index: int) -> StageProcess:
        """Starts one stage's process, at first or as a replacement. Several threads may call this at once."""


class LocalLauncher:
    """Gives every stage an equal share of this machine."""

    may_span_machines = False

    def prepare(self, options: Options, driver_bytes: int) -> None:
        self._options = options
        num_ranks = options.pipeline_parallel_size * options.ranks
        self._threads = max(1, usable_threads() // num_ranks)
        self._share_bytes = (available_memory() - driver_bytes) // num_ranks
        if options.device == "cpu" and options.memory and options.memory > self._share_bytes:
            raise LoadError(
                f"--memory is {format_size(options.memory)}, but only {format_size(self._share_bytes)} is free for "
                f"each of {num_ranks} ranks"
            )

    def start(self, index: int) -> StageProcess:
        options = self._options
        with pinned(cpus_for_rank(index, options.pipeline_parallel_size)):
            worker = WorkerProcess(f"stage {index}")
        return StageProcess(worker, worker.pid, "127.0.0.1", self._device(index), self._threads, self._share_bytes)

    def _device(self, index: int) -> str:
        """Each stage's ranks take the accelerators after those of the stage before it."""
        name = self._options.device
        if index == 0 or name == "cpu":
            return name
        try:
            first = torch.device(name)
        except RuntimeError:
            return name  # The stage says what is wrong with it.
        return f"{first.type}:{(first.index or 0) + index * self._options.ranks}"
