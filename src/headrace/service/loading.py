"""From a model's name to a runner that keeps within its memory."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from headrace.comm.mesh import Mesh
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.state import Format, StateLayout
from headrace.layers.kit import Kit
from headrace.models.base import Model
from headrace.models.registry import Architecture
from headrace.ops.backends import open_backend
from headrace.ops.reference import Ops
from headrace.service.budget import Budget
from headrace.weights import packed
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.folder import ModelFolder
from headrace.weights.shards import list_tensors
from headrace.weights.stores import Packer, Store, Tally
from headrace.weights.weights import Weights
from headrace.worker.runner import Runner

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOG_LINES = 10  # of progress, where there is no terminal to draw a bar on


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    layout: StateLayout
    blocks: int
    max_model_len: int
    weight_bytes: int


class Loader:
    """Everything that can be checked is checked before the slow step that would waste it."""

    def __init__(self, model: str | Path, options: Options) -> None:
        self.folder, self.options = ModelFolder.find(model), options
        self.architecture = Architecture.read(self.folder.path)
        self.ops: Ops = open_backend(options)

    def build(self, store: Store, mesh: Mesh | None = None) -> tuple[Model, StateLayout]:
        options = self.options
        dtype = Format[options.dtype.upper()]
        precision = Format.INT8 if options.quantization == "w8a8" else dtype
        cache_format = dtype if options.kv_cache_dtype == "auto" else Format[options.kv_cache_dtype.upper()]
        kit = Kit(Weights(self.architecture.schema, store, self.ops, precision, dtype), mesh or Mesh(), cache_format)
        return self.architecture.build(kit), StateLayout(kit.states)

    def measure(self, checkpoint: Checkpoint | None = None) -> tuple[int, StateLayout]:
        """The packed weights' bytes and the state's layout, without reading a weight."""
        tally = Tally(checkpoint)
        _, layout = self.build(tally)
        return tally.bytes, layout

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(list_tensors(self.folder.shards()), self.architecture.schema, self.architecture.fp8_block)

    def load(self, runtime_bytes: int = 0) -> Loaded:
        """`runtime_bytes` is memory that the process already holds and that counts against the budget."""
        budget = Budget(self.options, self.ops.device, self.architecture.config.max_position_embeddings, runtime_bytes)
        weight_bytes, layout = self.measure()
        budget.divide(weight_bytes, 0, layout)
        if copy := self._packed_copy():
            weight_bytes = copy.manifest.size
            model, layout = self.build(copy)
            with _progress("Mapping", weight_bytes) as advance:
                copy.fault_in(advance)
        else:
            checkpoint = self.checkpoint()
            weight_bytes, _ = self.measure(checkpoint)
            budget.divide(weight_bytes, 0, layout)
            with _progress("Loading", weight_bytes) as advance:
                model, layout = self.build(Packer(checkpoint, self.ops.allocate, advance))
        # Staging the model is the one way to learn its scratch, and a pool of one block is enough for that.
        scratch_bytes = Runner(model, self.ops, layout, 1, budget.longest).scratch_bytes
        blocks, max_model_len = budget.divide(weight_bytes, scratch_bytes, layout)
        log.info("%s; %s", self.ops.describe(), budget.describe(weight_bytes, scratch_bytes, layout))
        return Loaded(
            Runner(model, self.ops, layout, blocks, max_model_len), layout, blocks, max_model_len, weight_bytes
        )

    def store_packed(self, out: Path | None) -> Path:
        """Writes a packed copy: at `out`, or else where `load` will find it."""
        if packed.is_packed(self.folder.path):
            raise LoadError(f"{self.folder.path} is already a packed copy")
        out = out.expanduser().resolve() if out else self._default_place()
        checkpoint = self.checkpoint()
        size, _ = self.measure(checkpoint)
        manifest = packed.Manifest(quantization=self.options.quantization, dtype=self.options.dtype)
        with (
            _progress("Packing", size) as advance,
            packed.write_copy(self.folder.path, checkpoint, manifest, out, size, advance) as store,
        ):
            self.build(store)
        return out

    def _default_place(self) -> Path:
        return packed.default_place(self.folder, self.options.quantization, self.options.dtype)

    def _packed_copy(self) -> packed.PackedCopy | None:
        if packed.is_packed(self.folder.path):
            copy = packed.PackedCopy(self.folder.path)
            made = copy.manifest.quantization, copy.manifest.dtype
            if made != (self.options.quantization, self.options.dtype):
                raise LoadError(f"{self.folder.path} was packed with --quantization {made[0]} --dtype {made[1]}")
            return copy
        if packed.is_packed(place := self._default_place()):
            try:
                copy = packed.PackedCopy(place)
                log.info("Using the packed copy in %s", place)
                return copy
            except LoadError as error:
                log.warning("Loading the checkpoint itself: %s", error)
        return None


@contextlib.contextmanager
def _progress(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = TextColumn(verb), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, reported = bar.add_task(verb, total=total), time.monotonic()

        def advance(size: int) -> None:
            nonlocal reported
            bar.advance(task, size)
            if bar.disable and time.monotonic() - reported > SECONDS_BETWEEN_LOG_LINES:
                reported = time.monotonic()
                log.info("%s: %.0f%%", verb, bar.tasks[0].percentage)

        yield advance
