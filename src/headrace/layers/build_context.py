"""What a layer is built from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.core.errors import LoadError
from headrace.core.state import (
    MAX_UNCOMMITTED_TOKENS,
    REPLAY_BUFFER_TOKENS,
    Format,
    PerSequence,
    PerToken,
    PerWindow,
    ReplayBuffer,
    StateSpec,
)
from headrace.ops.matrix import STRIP, Matrix
from headrace.ops.reference import Ops
from headrace.ops.types import Norm
from headrace.ranks.kv_owners import owners_of_per_head_cache, owners_of_shared_cache
from headrace.weights.weights import Weights, WeightSlice

Spec = TypeVar("Spec", PerToken, PerWindow)


@dataclass(frozen=True)
class CacheFormats:
    pages: Format
    by_name: Mapping[str, Format] = field(default_factory=dict)  # exceptions to `pages`


@dataclass(frozen=True)
class BuildContext:
    weights: Weights
    mesh: Mesh
    formats: CacheFormats
    drafts: bool  # whether to build the model's draft layer, if it has one
    images: bool  # likewise, its vision tower
    states: list[StateSpec] = field(default_factory=list)  # all that the layers built so far remember

    @property
    def ops(self) -> Ops:
        return self.weights.ops

    def at(self, prefix: str) -> "BuildContext":
        return replace(self, weights=self.weights.at(prefix))

    def for_tower(self) -> "BuildContext":
        """A tower is not quantised; docs/pictures.md has the measurement."""
        return replace(self, weights=replace(self.weights, precision=self.weights.dtype))

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.weights.floats(f"{name}.weight"), eps, self.weights.prefix + name)

    def share(self, count: int, what: str, unit: int = 1) -> range:
        """This rank's heads or channels. A layer loads only those, and adds up its output with `sum`."""
        if not all(shares := self.mesh.tensor.shard_ranges(count, unit)):
            each = f", in runs of {unit}" * (unit > 1)
            raise LoadError(f"--tensor-parallel-size {len(shares)} cannot share out this model's {count} {what}{each}")
        return shares[self.mesh.tensor.rank]

    @property
    def all_reduce(self) -> Callable[[Tensor], Tensor]:
        ops, group = self.ops, self.mesh.tensor
        return lambda x: ops.sum_ranks(x, group) if group.size > 1 else x

    def head(self) -> Matrix:
        name = "lm_head.weight"
        return self.weights.matrix("head", WeightSlice(name, self.share(self.weights.shape(name)[0], "tokens", STRIP)))

    def paged(self, name: str, heads: range, width: int, lag: int = 0) -> PerToken:
        """For this rank's heads."""
        if self.mesh.layer_split and self.mesh.context.size == 1:
            raise LoadError(
                "--layer-split has nothing to split: each tensor rank already keeps only its own heads' cache in this "
                "model; it needs --context-parallel-size"
            )
        keepers = owners_of_per_head_cache(self.mesh, self._count(name))
        named = self._named(name, len(heads), width)
        return self._declare(PerToken(*named, lag=lag, first_part=heads.start, keepers=keepers))

    def shared(self, name: str, width: int, *, heads: int, pool_size: int, tokens_per_entry: int, lag: int) -> PerToken:
        """For a state that all `heads` read, and that is chosen from in pools. A tensor group keeps it once."""
        keepers = owners_of_shared_cache(self.mesh, self._count(name), heads, pool_size)
        return self._declare(PerToken(*self._named(name, 1, width), tokens_per_entry, lag, keepers=keepers))

    def window(
        self, name: str, parts: range, width: int, reach: int, sections: int = 1, format: Format | None = None
    ) -> PerWindow:
        """For a layer that looks `reach` tokens back. It has these parts of each section."""
        format = self.formats.pages.for_windows if format is None else format
        sizes = sections * len(parts), reach + MAX_UNCOMMITTED_TOKENS, width, format
        return self._declare(PerWindow(self.weights.prefix + name, *sizes, sections=sections, first_part=parts.start))

    def recurrent(self, name: str, heads: range, dim: int) -> ReplayBuffer:
        ring = delta_rule_buffer(self.weights.prefix + name, len(heads), dim, heads.start)
        self.states.extend([ring.state, ring])
        return ring

    def _named(self, name: str, parts: int, width: int) -> tuple[str, int, int, Format]:
        name = self.weights.prefix + name
        return name, parts, width, self.formats.by_name.get(name, self.formats.pages)

    def _count(self, kind: str) -> int:
        return sum(isinstance(spec, PerToken) and spec.kind == kind for spec in self.states)

    def _declare(self, spec: Spec) -> Spec:
        self.states.append(spec)
        return spec


def delta_rule_buffer(name: str, heads: int, dim: int, first_head: int = 0) -> ReplayBuffer:
    """A delta rule's state and its ring. Both are float32 always: live state that is rounded again and again drifts."""
    state = PerSequence(name, heads * dim // STRIP, dim, STRIP, Format.FLOAT32, first_part=first_head * dim // STRIP)
    return ReplayBuffer(f"{name}.ring", heads, REPLAY_BUFFER_TOKENS, 3 * dim, Format.FLOAT32, state)


def channels(units: range, width: int) -> range:
    """The channels of some heads, or of other units that are `width` wide."""
    return range(units.start * width, units.stop * width)
