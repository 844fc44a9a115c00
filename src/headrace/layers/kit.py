"""What a layer is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from headrace.comm.mesh import Mesh
from headrace.core.state import RING_TOKENS, TENTATIVE_TOKENS, Format, PerSequence, PerToken, PerWindow, Ring, StateSpec
from headrace.ops.matrix import STRIP
from headrace.ops.reference import Ops
from headrace.ops.types import Norm
from headrace.weights.weights import Weights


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

    def paged(self, name: str, parts: int, width: int, tokens_per_entry: int = 1, lag: int = 0) -> PerToken:
        name = self.weights.prefix + name
        spec = PerToken(name, parts, width, self.formats.by_name.get(name, self.formats.pages), tokens_per_entry, lag)
        self.states.append(spec)
        return spec

    def window(self, name: str, parts: int, width: int, reach: int) -> PerWindow:
        """For a layer that looks `reach` tokens back."""
        spec = PerWindow(
            self.weights.prefix + name, parts, reach + TENTATIVE_TOKENS, width, self.formats.pages.for_windows
        )
        self.states.append(spec)
        return spec

    def recurrent(self, name: str, heads: int, dim: int) -> Ring:
        ring = delta_state(self.weights.prefix + name, heads, dim)
        self.states.extend([ring.state, ring])
        return ring


def delta_state(name: str, heads: int, dim: int) -> Ring:
    """A delta rule's state and its ring. Both are float32 always: live state that is rounded again and again drifts."""
    state = PerSequence(name, heads * dim // STRIP, dim, STRIP, Format.FLOAT32)
    return Ring(f"{name}.ring", heads, RING_TOKENS, 3 * dim, Format.FLOAT32, state)


def channels(units: range, width: int) -> range:
    """The channels of some heads, or of other units that are `width` wide."""
    return range(units.start * width, units.stop * width)
