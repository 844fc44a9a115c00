"""The model under check, built as `serve` would build it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.plan import MAX_NUM_BATCHED_TOKENS
from headrace.core.sizes import format_size
from headrace.core.state import Format
from headrace.core.system import available_memory
from headrace.feedback.calls import ListedCall, list_calls
from headrace.feedback.check.precision import HALF_THE_DIGITS, MARGIN, ROUNDOFF
from headrace.feedback.check.texts import Texts
from headrace.feedback.target import Target
from headrace.ops.batch import single_span_batch
from headrace.ops.matrix import Matrix
from headrace.service.loading import Loader
from headrace.service.progress import progress
from headrace.text.tokenizer import Tokenizer
from headrace.weights.manifest import is_packed
from headrace.weights.stores import CountingStore, ProgressStore
from headrace.weights.weights import ResolvedSlice, Weights, WeightSlice

LEAST_LENGTH = 256
PAST_THE_BUDGET = 96  # tokens, so that several rows in each place of a pool have to choose

Made = tuple[str, Tensor] | tuple[list[list[ResolvedSlice]], Matrix]


class SkippedError(Exception):
    """A stage cannot run here, which says nothing against the model."""


@dataclass(frozen=True)
class Noted(Weights):
    """Also notes what was made from which of the checkpoint's tensors."""

    made: list[Made] = field(default_factory=list)

    def floats(self, name: str) -> Tensor:
        self.made.append((self.prefix + name, values := super().floats(name)))
        return values

    def table(self, name: str) -> Tensor:
        self.made.append((self.prefix + name, values := super().table(name)))
        return values

    def grouped(self, label: str, groups: Any, **kind: bool) -> Matrix:
        matrix = super().grouped(label, groups, **kind)
        self.made.append(([[self.resolve(part) for part in group] for group in groups], matrix))
        return matrix

    def experts(self, experts: Sequence[tuple[WeightSlice, WeightSlice, WeightSlice]]) -> tuple[Matrix, Matrix]:
        gate_up, down = super().experts(experts)
        blocks = [[self.resolve(part) for part in parts] for parts in experts]
        self.made.append(([expert[:2] for expert in blocks], gate_up))
        self.made.append(([expert[2:] for expert in blocks], down))
        return gate_up, down


class CheckedModel:
    def __init__(self, target: Target, texts: Texts, length: int | None = None) -> None:
        self.target, self.texts, self._length = target, texts, length
        self.loader = loader = Loader(target.name, target.options.on_one_rank)
        self.ops, self.tokenizer = loader.ops, Tokenizer(loader.folder.path)
        self.made: list[Made] = []
        loader.build(tally := CountingStore(loader.weight_store()))
        if self.ops.device.type == "cpu" and tally.bytes > available_memory():
            raise LoadError(
                f"its weights need {format_size(tally.bytes)}, and {format_size(available_memory())} is free"
            )
        if target.options.kv_cache_dtype == "mixed":
            loader.calibrate_cache_formats()
        with progress("Loading", tally.bytes) as advance:
            store = ProgressStore(loader.weight_store(), advance)
            self.model, self.layout = loader.build(store, reader=partial(Noted, made=self.made))

    @cached_property
    def calls(self) -> list[ListedCall]:
        """Those of one forward pass, in order."""
        return list_calls(self.ops, lambda: self.model(single_span_batch(self.layout, (0,), self.ops.device)))

    @property
    def context(self) -> int:
        return self.target.options.max_model_len or self.loader.architecture.config.max_position_embeddings

    @cached_property
    def tokens(self) -> list[int]:
        """A text long enough for a step of the largest size, and for sparse attention to have to choose."""
        budgets = (each.formula.least_entries * each.formula.tokens_per_entry for each in self.calls)
        length = min(
            self.context, self._length or max(MAX_NUM_BATCHED_TOKENS + LEAST_LENGTH, max(budgets) + PAST_THE_BUDGET)
        )
        if length < LEAST_LENGTH:
            raise LoadError(f"a check needs a context of at least {LEAST_LENGTH} tokens, not {length}")
        return list(islice(cycle(self.encode(next(iter(self.texts.values()))[0], length)), length))

    @property
    def tolerance(self) -> float:
        """Between two right runs that do not have the same bits."""
        formats = {matrix.shape.precision for each in self.calls for matrix in each.call.matrices.values()}
        coarsest = max(ROUNDOFF[format] for format in formats | {spec.format for spec in self.layout.specs})
        # Once two runs round one value differently, the layers above round independently of each other.
        return HALF_THE_DIGITS if coarsest == ROUNDOFF[Format.FLOAT32] else 2 * MARGIN * coarsest

    def encode(self, text: str, most: int) -> list[int]:
        return self.tokenizer.encode(text[: 16 * most], add_special_tokens=True)[:most]

    def need_checkpoint(self) -> None:
        if is_packed(self.loader.folder.path):
            raise SkippedError("a packed copy has no original weights to compare with; check its source")

    @cached_property
    def twin(self) -> "CheckedModel":
        """The same model on the same back end, with nothing rounded."""
        self.need_checkpoint()
        exact = dict(quantization="none", dtype="float32", kv_cache_dtype="float32")
        target = self.target.with_settings(exact)
        if target == self.target:
            return self
        try:
            return CheckedModel(target, self.texts, len(self.tokens))
        except LoadError as error:
            raise SkippedError(f"the model does not load in float32: {error}") from error
