"""The functions that a pipeline's driver calls in a stage's process to start it, in the order of those calls."""

import gc
import os
import time
from dataclasses import dataclass
from functools import partial

import torch

from headrace.comm.channel import Address
from headrace.comm.worker_main import WorkerContext
from headrace.core.errors import LoadError, RankError
from headrace.core.hooks import Hooks
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.core.stage import PipelineStage
from headrace.core.state import PAGE_TOKENS, Format, StateLayout
from headrace.layers.build_context import CacheFormats
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.ops.memory import reserve
from headrace.pipeline.stage_server import StageServer
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryBudget, MemoryContext
from headrace.service.model_files import find_model
from headrace.service.placement import Placement
from headrace.service.starting import ModelStarter

# A stage's speed is that of this product. With so many rows, it depends on both memory bandwidth and arithmetic.
PROBE_ROWS = 16
PROBE_COLUMNS = 4096
MAX_PROBE_BYTES = 256 << 20
PROBE_REPEATS = 5


@dataclass(frozen=True)
class StageSetup:
    model: str
    revision: str | None
    options: Options
    share_bytes: int
    cache_formats: CacheFormats
    is_across_machines: bool


@dataclass(frozen=True)
class StageInfo:
    weights_identity: str
    arithmetic: str
    memory_bytes: int  # What each rank has, beyond what Python and the libraries hold.


@dataclass(frozen=True)
class LoadedStage:
    address: Address
    layout: StateLayout  # The stage's state as a single rank would hold it.
    rank_sizes: list[tuple[int, float]]  # For each rank, its bytes of weights, and of KV cache for a token.
    host_arithmetic: str


def open_model(worker: WorkerContext, setup: StageSetup) -> StageInfo:
    folder = find_model(setup.model, setup.revision)
    loader = Loader(folder, setup.options, load_vision_tower=False, cache_formats=setup.cache_formats)
    if loader.cpus[0]:
        os.sched_setaffinity(0, loader.cpus[0])  # This thread loads and runs the first of the stage's ranks.
    memory = MemoryContext(owns_process=True, share_bytes=setup.share_bytes)
    context_length = loader.architecture.config.max_position_embeddings
    budget = MemoryBudget.for_device(loader.ops.device, loader.options, context_length, memory)
    for value in (loader, memory, budget):
        worker.store(value)
    return StageInfo(loader.weights_identity(setup.is_across_machines), loader.arithmetic, budget.remaining_after(0))


def measure_speed(worker: WorkerContext) -> float:
    """Returns the weights a second that all the stage's ranks together multiply by."""
    loader = worker.get(Loader)
    ops = loader.ops
    num_bytes = min(MAX_PROBE_BYTES, worker.get(MemoryBudget).remaining_after(0) // 4)
    shape = MatrixShape(
        1, max(1, num_bytes // PROBE_COLUMNS // 64) * 64, PROBE_COLUMNS, Format.INT8, Format.INT8, False
    )
    matrix = ops.place(Matrix.from_buffer(reserve(shape.bytes).zero_(), shape))
    x = torch.randn(PROBE_ROWS, PROBE_COLUMNS, device=ops.device)
    seconds = []
    for _ in range(PROBE_REPEATS):
        started_at = time.perf_counter()
        ops.linear(x, matrix)[0, 0].item()  # Reading a value waits for the device.
        seconds.append(time.perf_counter() - started_at)
    return loader.options.ranks * shape.rows * shape.columns / min(seconds)


def take_layers(worker: WorkerContext, stage: PipelineStage) -> None:
    """Raises an error if they cannot fit."""
    worker.store(ModelStarter(worker.get(Loader).for_stage(stage), worker.get(MemoryContext), Hooks()))


def propose_placement(worker: WorkerContext, max_num_batched_tokens: int | None) -> Placement:
    """Returns how this stage would use its memory, with steps of this size or of the size that suits it best."""
    return worker.get(ModelStarter).place(max_num_batched_tokens)


def load(worker: WorkerContext, placement: Placement, secret: bytes, host: str) -> LoadedStage:
    """Loads the weights, and starts to listen. A replacement gets the placement of the process that it replaces."""
    starter = worker.pop(ModelStarter)
    needed_bytes = placement.total_bytes
    if needed_bytes > starter.budget.total:
        raise LoadError(f"it needs {format_size(needed_bytes)}, and has only {format_size(starter.budget.total)} now")
    loaded = starter.load(placement)
    if loaded.rank_executor:
        loaded.rank_executor.register_failure_callback(lambda cause: worker.submit(partial(_stop, cause)))
    server = StageServer(loaded.runner, worker.submit, secret, host)
    for value in (starter.loader, loaded, loaded.runner, server):
        worker.store(value)
    gc.freeze()  # Each full collection would otherwise stall the pipeline while it walks torch's objects.
    page_bytes_per_token = [layout.page_bytes / PAGE_TOKENS for layout in loaded.rank_layouts]
    rank_sizes = list(zip(loaded.weight_bytes, page_bytes_per_token, strict=True))
    return LoadedStage(server.address, loaded.whole_layout, rank_sizes, starter.loader.host_arithmetic)


def ping(worker: WorkerContext) -> None:
    """Does nothing. That it returns shows that the process is alive."""


def _stop(cause: str) -> None:
    raise RankError(cause)
