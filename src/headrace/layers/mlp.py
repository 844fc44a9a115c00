"""SwiGLU MLPs, dense and as a mixture of experts (MoE). Tensor parallelism splits the intermediate channels of both."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.ops.batch import Batch
from headrace.ops.host_experts import HostExperts
from headrace.ops.matrix import STRIP
from headrace.ops.types import Router, Routing
from headrace.weights.checkpoint import WeightSlice


class MLP:
    """Computes down_proj(silu(gate_proj(x)) * up_proj(x)), with both projections clamped at `swiglu_limit`."""

    def __init__(self, ctx: BuildContext, swiglu_limit: float = math.inf) -> None:
        self.ops = ctx.ops
        self.all_reduce = ctx.all_reduce
        self.swiglu_limit = swiglu_limit
        intermediate_size = ctx.weights.shape("gate_proj.weight")[0]
        gate, up, down = _mlp_slices("", _shard_channels(ctx, intermediate_size, "down_proj.weight"))
        self.gate_up_proj = ctx.weights.matrix("gate_up", gate, up, gated=True, allow_int4=True)
        self.down_proj = ctx.weights.matrix("down", down, allow_int4=True)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Maps [tokens, hidden] to [tokens, hidden]."""
        y = self.ops.swiglu(x, self.gate_up_proj, self.swiglu_limit)  # [tokens, intermediate]
        return self.all_reduce(self.ops.linear(y, self.down_proj))


class FusedMoE:
    """Routed experts and a shared expert, which one op runs together.

    For that, the shared expert is cut into experts of the routed size, which every token is sent to. `gate_names` are
    the matrices whose rows give the router's logits. If the device has no room for the routed experts, the two matrices
    are the host's, and `host_experts` takes the place of the op.
    """

    def __init__(
        self,
        ctx: BuildContext,
        router: Router,
        *,
        shared_expert_name: str = "",
        gate_names: Sequence[str] = ("gate.weight",),
        swiglu_limit: float = math.inf,
    ) -> None:
        self.ops = ctx.ops
        self.all_reduce = ctx.all_reduce
        self.router = router
        self.swiglu_limit = swiglu_limit
        self.gate = ctx.weights.matrix("gate", *gate_names, float32=True)

        num_routed_experts = len(router.bias)
        intermediate_size = ctx.weights.shape("experts.0.gate_proj.weight")[0]
        channels = _shard_channels(ctx, intermediate_size, "experts.0.down_proj.weight")
        experts = [_mlp_slices(f"experts.{index}.", channels) for index in range(num_routed_experts)]
        for index in range(router.shared):
            offset = index * intermediate_size
            shared_channels = range(offset + channels.start, offset + channels.stop)
            experts.append(_mlp_slices(f"{shared_expert_name}.", shared_channels))
        host = ctx.expert_host
        self.host_experts: HostExperts | None = None
        if host and ctx.weights.module_name in host.layer_names:
            self.gate_up_proj, self.down_proj = replace(ctx.weights, ops=host.ops).experts(experts, router.shared)
            self.host_experts = HostExperts(ctx.ops, host, self.gate_up_proj, self.down_proj, router.shared)
        else:
            self.gate_up_proj, self.down_proj = ctx.weights.experts(experts, router.shared)
        self.next_moe: FusedMoE | None = None  # `link_look_ahead` sets this if that layer's experts come from disk.

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Maps [tokens, hidden] to [tokens, hidden]."""
        routing = self._route(x)
        if self.next_moe:
            # The residual stream changes little in one layer, so the next router does well on this input.
            routing = replace(routing, predicted=self.next_moe._route(x).experts)
        if self.host_experts:
            y = self.host_experts(x, routing, self.swiglu_limit)
        else:
            y = self.ops.experts(x, routing, self.gate_up_proj, self.down_proj, self.swiglu_limit)
        return self.all_reduce(y)

    def _route(self, x: Tensor) -> Routing:
        return self.ops.route(self.ops.linear(x, self.gate), self.router)


def softmax_router(ctx: BuildContext, num_experts: int, top_k: int, num_shared: int = 0) -> Router:
    """Returns a router that picks the experts with the highest logits, and weights them by a softmax over those."""
    bias = torch.zeros(num_experts, device=ctx.ops.device)
    return Router(bias, chosen=top_k, shared=num_shared, normalized=True, scale=1.0, softmax=True)


def link_look_ahead(mlps: Iterable[object]) -> None:
    """Lets each MoE layer among a model's MLPs predict the experts of the next, if both stream theirs from disk."""
    moe_layers = [mlp for mlp in mlps if isinstance(mlp, FusedMoE)]
    for layer, next_layer in pairwise(moe_layers):
        if layer.gate_up_proj.stream and next_layer.gate_up_proj.stream:
            layer.next_moe = next_layer


def _shard_channels(ctx: BuildContext, intermediate_size: int, down_name: str) -> range:
    """Returns this rank's intermediate channels.

    W8A8 rotates up to 64 columns together, and fewer spread outliers less well. So a rank gets a multiple of 64 or of
    32 channels, if there are enough for every rank. In a GGUF file, it gets whole quantisation blocks.
    """
    for unit in (max(64, ctx.weights.block_size(down_name)), 32):
        if intermediate_size % unit == 0 and intermediate_size >= unit * ctx.mesh.tensor.size:
            return ctx.shard(intermediate_size, "MLP channels", unit)
    return ctx.shard(intermediate_size, "MLP channels", STRIP)


def _mlp_slices(prefix: str, channels: range) -> tuple[WeightSlice, WeightSlice, WeightSlice]:
    """Returns the slices of gate_proj, up_proj and down_proj that belong to these intermediate channels."""
    return (
        WeightSlice(f"{prefix}gate_proj.weight", rows=channels),
        WeightSlice(f"{prefix}up_proj.weight", rows=channels),
        WeightSlice(f"{prefix}down_proj.weight", columns=channels),
    )
