"""Gated MLPs, dense and as routed experts. Ranks split both by width."""

import math
from collections.abc import Sequence

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.types import Router
from headrace.weights.weights import WeightSlice


class Mlp:
    def __init__(self, kit: BuildContext, limit: float = math.inf) -> None:
        self.ops, self.sum, self.limit = kit.ops, kit.all_reduce, limit
        gate, up, down = _parts("", _own_width(kit, kit.weights.shape("gate_proj.weight")[0]))
        self.gate_up = kit.weights.matrix("gate_up", gate, up, gated=True, narrow=True)
        self.down = kit.weights.matrix("down", down, narrow=True)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.sum(self.ops.linear(self.ops.swiglu(x, self.gate_up, self.limit), self.down))


class Experts:
    """The shared MLP is cut into experts of the routed width that every token takes, so one op runs them all."""

    def __init__(
        self,
        kit: BuildContext,
        router: Router,
        shared: str,
        *,
        gates: Sequence[str] = ("gate.weight",),
        limit: float = math.inf,
    ) -> None:
        self.ops, self.sum, self.router, self.limit, weights = kit.ops, kit.all_reduce, router, limit, kit.weights
        self.gate = weights.matrix("gate", *gates, exact=True)
        width = weights.shape("experts.0.gate_proj.weight")[0]
        own = _own_width(kit, width)
        experts = [_parts(f"experts.{index}.", own) for index in range(len(self.router.bias))]
        for start in range(0, router.shared * width, width):
            experts.append(_parts(f"{shared}.", range(start + own.start, start + own.stop)))
        self.gate_up, self.down = weights.experts(experts)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        routing = self.ops.route(self.ops.linear(x, self.gate), self.router)
        return self.sum(self.ops.experts(x, routing, self.gate_up, self.down, self.limit))


def _own_width(kit: BuildContext, width: int) -> range:
    """In runs as wide as W8A8's rotation, where there are enough of those to go round."""
    fitting = (unit for unit in (64, 32) if width % unit == 0 and width >= unit * kit.mesh.tensor.size)
    return kit.share(width, "MLP channels", next(fitting, STRIP))


def _parts(prefix: str, width: range) -> tuple[WeightSlice, WeightSlice, WeightSlice]:
    gate, up = (WeightSlice(f"{prefix}{name}_proj.weight", rows=width) for name in ("gate", "up"))
    return gate, up, WeightSlice(f"{prefix}down_proj.weight", columns=width)
