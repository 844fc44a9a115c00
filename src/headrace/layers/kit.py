"""What a layer is built from."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

from headrace.comm.mesh import Mesh
from headrace.core.state import Format, StateSpec
from headrace.ops.reference import Ops
from headrace.ops.types import Norm
from headrace.weights.weights import Weights

Spec = TypeVar("Spec", bound=StateSpec)


@dataclass(frozen=True)
class Kit:
    weights: Weights
    mesh: Mesh
    cache_format: Format
    states: list[StateSpec] = field(default_factory=list)  # all that the layers built so far remember

    @property
    def ops(self) -> Ops:
        return self.weights.ops

    def at(self, prefix: str) -> "Kit":
        return replace(self, weights=self.weights.at(prefix))

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.weights.floats(f"{name}.weight"), eps)

    def remember(self, spec: Spec) -> Spec:
        """Declares a piece of state, under this layer's prefix."""
        spec = replace(spec, name=self.weights.prefix + spec.name)
        self.states.append(spec)
        return spec


def channels(units: range, width: int) -> range:
    """The channels of some heads, or of other units that are `width` wide."""
    return range(units.start * width, units.stop * width)
