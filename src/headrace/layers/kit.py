"""What a layer is built from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.core.errors import LoadError
from headrace.core.state import RING_TOKENS, TENTATIVE_TOKENS, Format, PerSequence, PerToken, PerWindow, Ring, StateSpec
from headrace.ops.matrix import STRIP, Matrix
from headrace.ops.reference import Ops
from headrace.ops.types import Norm
from headrace.ranks.keepers import keepers_of_heads, keepers_of_shared
from headrace.weights.weights import Part, Weights

Spec = TypeVar("Spec", PerToken, PerWindow)


@dataclass(frozen=True)
class CacheFormats:
    pages: Format
    by_name: Mapping[str, Format] = field(default_factory=dict)  # exceptions to `pages`


@dataclass(frozen=True)
class Kit:
    weights: Weights
    mesh: Mesh
    formats: CacheFormats
    drafts: bool  # whether to build the model's draft layer, if it has one
    pictures: bool  # likewise, its vision tower
    states: list[StateSpec] = field(default_factory=list)  # all that the layers built so far remember

    @property
    def ops(self) -> Ops:
        return self.weights.ops

    def at(self, prefix: str) -> "Kit":
        return replace(self, weights=self.weights.at(prefix))

    def for_tower(self) -> "Kit":
        """A tower is not quantised; docs/pictures.md has the measurement."""
        return replace(self, weights=replace(self.weights, precision=self.weights.dtype))

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.weights.floats(f"{name}.weight"), eps, self.weights.prefix + name)

    def share(self, count: int, what: str, unit: int = 1) -> range:
        """This rank's heads or channels. A layer loads only those, and adds up its output with `sum`."""
        if not all(shares := self.mesh.tensor.shares(count, unit)):
            each = f", in runs of {unit}" * (unit > 1)
            raise LoadError(f"--tensor-parallel-size {len(shares)} cannot share out this model's {count} {what}{each}")
        return shares[self.mesh.tensor.rank]

    @property
    def sum(self) -> Callable[[Tensor], Tensor]:
        ops, group = self.ops, self.mesh.tensor
        return lambda x: ops.sum_ranks(x, group) if group.size > 1 else x

    def head(self) -> Matrix:
        name = "lm_head.weight"
        return self.weights.matrix("head", Part(name, self.share(self.weights.shape(name)[0], "tokens", STRIP)))

    def paged(self, name: str, heads: range, width: int, lag: int = 0) -> PerToken:
        """For this rank's heads."""
        if self.mesh.layer_split and self.mesh.context.size == 1:
            raise LoadError(
                "--layer-split has nothing to split: each tensor rank already keeps only its own heads' cache in this "
                "model; it needs --context-parallel-size"
            )
        keepers = keepers_of_heads(self.mesh, self._count(name))
        named = self._named(name, len(heads), width)
        return self._declare(PerToken(*named, lag=lag, first_part=heads.start, keepers=keepers))

    def shared(self, name: str, width: int, *, heads: int, pool_size: int, tokens_per_entry: int, lag: int) -> PerToken:
        """For a state that all `heads` read, and that is chosen from in pools. A tensor group keeps it once."""
        keepers = keepers_of_shared(self.mesh, self._count(name), heads, pool_size)
        return self._declare(PerToken(*self._named(name, 1, width), tokens_per_entry, lag, keepers=keepers))

    def window(
        self, name: str, parts: range, width: int, reach: int, sections: int = 1, format: Format | None = None
    ) -> PerWindow:
        """For a layer that looks `reach` tokens back. It has these parts of each section."""
        format = self.formats.pages.for_windows if format is None else format
        sizes = sections * len(parts), reach + TENTATIVE_TOKENS, width, format
        return self._declare(PerWindow(self.weights.prefix + name, *sizes, sections=sections, first_part=parts.start))

    def recurrent(self, name: str, heads: range, dim: int) -> Ring:
        ring = delta_state(self.weights.prefix + name, len(heads), dim, heads.start)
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


def delta_state(name: str, heads: int, dim: int, first_head: int = 0) -> Ring:
    """A delta rule's state and its ring. Both are float32 always: live state that is rounded again and again drifts."""
    state = PerSequence(name, heads * dim // STRIP, dim, STRIP, Format.FLOAT32, first_part=first_head * dim // STRIP)
    return Ring(f"{name}.ring", heads, RING_TOKENS, 3 * dim, Format.FLOAT32, state)


def channels(units: range, width: int) -> range:
    """The channels of some heads, or of other units that are `width` wide."""
    return range(units.start * width, units.stop * width)
