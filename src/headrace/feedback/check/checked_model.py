"""The model that is being checked, loaded on one rank in the same way as `serve` would load it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.core.errors import LoadError
from headrace.core.plan import DEFAULT_STEP_TOKENS
from headrace.core.sizes import format_size
from headrace.core.state import Format
from headrace.core.system import available_memory
from headrace.feedback.calls import ListedCall, list_calls
from headrace.feedback.check.precision import FLOAT32_MODULE_TOLERANCE, MARGIN, ROUNDOFF
from headrace.feedback.check.texts import Texts
from headrace.feedback.target import Target
from headrace.offload.slot_sizes import slots_within
from headrace.ops.backends import can_stream_experts, can_use_host, open_host_ops
from headrace.ops.batch import single_span_batch
from headrace.ops.host_experts import ExpertHost
from headrace.ops.matrix import Matrix, Table
from headrace.ops.reference import Ops
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryBudget, MemoryContext
from headrace.service.model_shards import open_store
from headrace.service.placement import bytes_in_memory
from headrace.service.progress import progress
from headrace.text.tokenizer import Tokenizer
from headrace.weights.checkpoint import ResolvedSlice, WeightSlice
from headrace.weights.disk_rows import DiskRows
from headrace.weights.manifest import is_packed
from headrace.weights.stores import CountingStore, ProgressStore, WeightSizes
from headrace.weights.weights import Weights

MIN_LENGTH = 256  # The stages need a text of at least this many tokens.
# The text goes this many tokens past the sparse indexer's budget, so that the indexer has to choose for several rows
# at every offset within a pooled key.
TOKENS_PAST_BUDGET = 96
MAX_CHARACTERS_PER_TOKEN = 16
EXPERT_CACHE_FRACTION = 1 / 4


class SkippedError(Exception):
    """A stage cannot run with this model, machine or flags. That is no evidence of a fault."""


class LoadedTensor(NamedTuple):
    """A weight that the model holds as a plain copy of one of the checkpoint's tensors."""

    name: str
    tensor: Tensor


class LoadedMatrix(NamedTuple):
    """A weight that the model holds as a packed matrix."""

    # For each group of the matrix (for each expert, say), the checkpoint's weight slices that were stacked to make it.
    slices: list[list[ResolvedSlice]]
    matrix: Matrix
    ops: Ops | None = None  # For experts, the back end that multiplies by them, which may be the host's.


class StreamedExperts(NamedTuple):
    """One layer's experts, which the model reads from disk."""

    slices: list[list[ResolvedSlice]]  # Each expert's gate, up and down projections.
    gate_up: Matrix
    down: Matrix
    ops: Ops


class TableOnDisk(NamedTuple):
    """An embedding table whose rows the model reads from disk."""

    shard_names: list[str]
    rows: DiskRows


LoadedWeight = LoadedTensor | LoadedMatrix | StreamedExperts | TableOnDisk


@dataclass(frozen=True)
class _RecordingWeights(Weights):
    """A weight reader that also lists everything that it loads."""

    loaded: list[LoadedWeight] = field(default_factory=list)

    def floats(self, name: str) -> Tensor:
        tensor = super().floats(name)
        self.loaded.append(LoadedTensor(self.prefix + name, tensor))
        return tensor

    def table(self, name: str) -> Table:
        table = super().table(name)
        if isinstance(table, Matrix):
            self.loaded.append(LoadedMatrix([[self.resolve(name)]], table))
        else:
            self.loaded.append(LoadedTensor(self.prefix + name, table))
        return table

    def disk_rows(self, label: str, names: Sequence[str]) -> DiskRows | None:
        rows = super().disk_rows(label, names)
        if rows:
            self.loaded.append(TableOnDisk([self.prefix + name for name in names], rows))
        return rows

    def grouped(self, label: str, groups: Any, **kwargs: bool) -> Matrix:
        matrix = super().grouped(label, groups, **kwargs)
        slices = [[self.resolve(part) for part in group] for group in groups]
        self.loaded.append(LoadedMatrix(slices, matrix))
        return matrix

    def experts(
        self, experts: Sequence[tuple[WeightSlice, WeightSlice, WeightSlice]], num_shared: int
    ) -> tuple[Matrix, Matrix]:
        gate_up, down = super().experts(experts, num_shared)
        slices = [[self.resolve(part) for part in expert] for expert in experts]  # Each expert's gate, up and down.
        if gate_up.stream:
            self.loaded.append(StreamedExperts(slices, gate_up, down, self.ops))
        else:
            self.loaded.append(LoadedMatrix([expert[:2] for expert in slices], gate_up, self.ops))
            self.loaded.append(LoadedMatrix([expert[2:] for expert in slices], down, self.ops))
        return gate_up, down


class CheckedModel:
    """A loaded model with its back end, its tokenizer and the texts to check it on."""

    def __init__(self, target: Target, texts: Texts, length: int | None = None, may_stream: bool = False) -> None:
        """`length` is the number of tokens in `tokens`. By default it is chosen to suit the model.

        With `may_stream`, experts that do not fit go from a GPU to the CPU, and from there to disk, as for `serve`.
        """
        self.target = target
        self.texts = texts
        self._length = length
        self.loader = Loader(target.name, target.options.on_one_rank)
        self.ops = self.loader.ops
        self.tokenizer = Tokenizer(self.loader.folder.path)

        tally = CountingStore(self.loader.weight_store())
        self.loader.build(tally)
        sizes = tally.sizes
        self.expert_host = self._open_expert_host(sizes, may_stream)
        cpu_sizes = sizes.on_host(0) if self.expert_host else sizes
        num_slots = self._expert_slots(cpu_sizes) if may_stream else None
        self.streams_experts = num_slots is not None
        weight_bytes = bytes_in_memory(cpu_sizes, num_slots)
        if (self.expert_host or self.ops.device.type == "cpu") and weight_bytes > available_memory():
            free = format_size(available_memory())
            raise LoadError(f"its weights need {format_size(weight_bytes)}, and {free} is free")
        store, _ = open_store(self.loader, Mesh(), sizes, num_slots)
        if target.options.kv_cache_dtype == "mixed":
            self.loader.calibrate_cache_formats(max_weight_bytes=0 if self.expert_host else weight_bytes)
        self.loaded_weights: list[LoadedWeight] = []  # In the order in which they were loaded.
        reader = partial(_RecordingWeights, loaded=self.loaded_weights)
        with progress("Loading", bytes_in_memory(sizes, 0 if self.streams_experts else None)) as advance:
            self.model, self.layout = self.loader.build(
                ProgressStore(store, advance), reader=reader, expert_host=self.expert_host
            )

    def _open_expert_host(self, sizes: WeightSizes, may_offload: bool) -> ExpertHost | None:
        """If a model does not fit its GPU, the CPU gets every routed expert, which leaves the stages the most room.

        No step sends them to the device, because the stages need every pass to make the same op calls.
        """
        options = self.loader.options
        if not can_use_host(self.ops, options):
            return None
        context_length = self.loader.architecture.config.max_position_embeddings
        memory = MemoryBudget.for_device(self.ops.device, options, context_length, MemoryContext()).total
        if sizes.total_bytes <= memory:
            return None
        least_bytes = sizes.device_bytes(0) if may_offload else sizes.total_bytes
        if least_bytes > memory:
            raise LoadError(f"its weights need {format_size(least_bytes)}, and the device has {format_size(memory)}")
        layer_names = frozenset(layer.name for layer in sizes.moe_layers)
        return ExpertHost(open_host_ops(self.ops, options.threads or 1), layer_names, min_upload_tokens=None)

    def _expert_slots(self, sizes: WeightSizes) -> int | None:
        """The expert cache gets only a part of the spare memory, because the stages need room for several runs."""
        options = self.target.without_pipeline.options
        limit = options.host_memory if self.expert_host else options.memory
        memory = min(limit or available_memory(), available_memory())
        if sizes.total_bytes <= memory or not sizes.can_stream or not can_stream_experts(self.ops.host_ops or self.ops):
            return None
        spare_bytes = max(0, memory - bytes_in_memory(sizes, 0))
        return slots_within(sizes.moe_layers, int(EXPERT_CACHE_FRACTION * spare_bytes))

    @property
    def step_tokens(self) -> int:
        """The size of the largest step. Every step reads most streamed experts, so one takes the whole text."""
        return max(DEFAULT_STEP_TOKENS, len(self.tokens)) if self.streams_experts else DEFAULT_STEP_TOKENS

    @cached_property
    def calls(self) -> list[ListedCall]:
        """The op calls of one forward pass, in order."""
        return list_calls(self.ops, lambda: self.model(single_span_batch(self.layout, (0,), self.ops.device)))

    @property
    def max_model_len(self) -> int:
        return self.target.options.max_model_len or self.loader.architecture.config.max_position_embeddings

    @cached_property
    def tokens(self) -> list[int]:
        """A text that is long enough to fill a step of 512, and to make sparse attention leave tokens out."""
        budget = max(listed.formula.least_entries * listed.formula.tokens_per_entry for listed in self.calls)
        default_length = max(DEFAULT_STEP_TOKENS + MIN_LENGTH, budget + TOKENS_PAST_BUDGET)
        length = min(self.max_model_len, self._length or default_length)
        if length < MIN_LENGTH:
            raise LoadError(f"a check needs a context of at least {MIN_LENGTH} tokens, not {length}")
        first_text = next(iter(self.texts.values()))[0]
        return list(islice(cycle(self.encode(first_text, length)), length))

    @property
    def tolerance(self) -> float:
        """The relative error allowed between two right runs of the whole model that do not promise the same bits."""
        formats = {matrix.shape.precision for listed in self.calls for matrix in listed.call.matrices.values()}
        formats |= {spec.format for spec in self.layout.specs}
        if formats == {Format.FLOAT32}:
            return FLOAT32_MODULE_TOLERANCE
        # Once two runs have rounded one value differently, all later layers round independently in the two runs.
        return 2 * MARGIN * max(ROUNDOFF[number_format] for number_format in formats)

    def encode(self, text: str, max_tokens: int) -> list[int]:
        """Returns the first tokens of a text, without tokenizing much more of it than that."""
        return self.tokenizer.encode(text[: MAX_CHARACTERS_PER_TOKEN * max_tokens], add_special_tokens=True)[
            :max_tokens
        ]

    @property
    def is_gguf(self) -> bool:
        """A GGUF file's checkpoint is the gguf package's dequantised values. The original weights are not known."""
        return self.loader.folder.gguf is not None

    def require_checkpoint(self) -> None:
        """Skips the running stage unless the model's original weights are there."""
        if is_packed(self.loader.folder.path):
            raise SkippedError("a packed copy has no original weights to compare with; check its source")

    @cached_property
    def float32_model(self) -> "CheckedModel":
        """The same model on the same back end with nothing quantised or rounded. That may be this very object."""
        self.require_checkpoint()
        if self.expert_host:
            raise SkippedError("it needs the whole model on the device, in float32")
        target = self.target.with_settings(dict(quantization="none", dtype="float32", kv_cache_dtype="float32"))
        if target == self.target:
            return self
        try:
            return CheckedModel(target, self.texts, len(self.tokens))
        except LoadError as error:
            raise SkippedError(f"the model does not load in float32: {error}") from error
