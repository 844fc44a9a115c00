"""Gated DeltaNet: a gated delta rule after a short convolution. Tensor parallelism splits it by key heads."""

import torch
from torch import Tensor

from headrace.layers.build_context import BuildContext, head_channels, nth_range
from headrace.ops.batch import Batch
from headrace.ops.types import Decay
from headrace.weights.checkpoint import WeightSlice


class GatedDeltaNet:
    """Linear attention with one decay rate for each value head. Several value heads may share a query and a key.

    Its output is multiplied by SiLU(z) with `silu_gate`, and otherwise by sigmoid(z). With `interleaved`, the
    checkpoint has the input projections as Qwen3-Next's does.
    """

    def __init__(
        self,
        ctx: BuildContext,
        *,
        num_v_heads: int,
        num_k_heads: int,
        head_dim: int,
        eps: float,
        silu_gate: bool,
        interleaved: bool = False,
    ) -> None:
        self.silu_gate = silu_gate
        self.ops = ctx.ops
        self.all_reduce = ctx.all_reduce
        weights = ctx.weights
        group_size = num_v_heads // num_k_heads
        k_heads = ctx.shard(num_k_heads, "linear-attention key heads")
        v_heads = range(k_heads.start * group_size, k_heads.stop * group_size)
        v_channels = head_channels(v_heads, head_dim)

        # The checkpoint has all queries, then all keys, then all values. The op takes the values in `group_size`
        # sections: every key head's first value head, then every key head's second, and so on.
        qkv_heads = list(k_heads)
        qkv_heads += [num_k_heads + k_head for k_head in k_heads]
        for section in range(group_size):
            qkv_heads += [2 * num_k_heads + k_head * group_size + section for k_head in k_heads]
        qkv_rows = [nth_range(head, head_dim) for head in qkv_heads]

        if interleaved:
            qkvz_slices, ab_slices = _interleaved_slices(k_heads, group_size, head_dim)
        else:
            qkvz_slices = [WeightSlice("in_proj_qkv.weight", rows) for rows in qkv_rows]
            qkvz_slices.append(WeightSlice("in_proj_z.weight", v_channels))
            ab_slices = [WeightSlice("in_proj_a.weight", v_heads), WeightSlice("in_proj_b.weight", v_heads)]
        self.in_proj_qkvz = weights.matrix("project", *qkvz_slices)
        self.split_sizes = [len(qkv_heads) * head_dim, len(v_channels)]
        stored_conv = weights.floats("conv1d.weight")
        conv_weights = [stored_conv[rows.start : rows.stop, 0] for rows in qkv_rows]
        self.conv_weight = torch.cat(conv_weights).T.contiguous()  # [kernel size, channels of q, k and v]
        self.in_proj_ab = weights.matrix("rates", *ab_slices, float32=True)
        self.decay = Decay(
            log_rate=weights.floats("A_log")[v_heads.start : v_heads.stop],
            bias=weights.floats("dt_bias")[v_heads.start : v_heads.stop],
            lower_bound=None,
        )
        self.norm = ctx.norm("norm", eps)
        self.out_proj = weights.matrix("out", WeightSlice("out_proj.weight", columns=v_channels))

        lookback = len(self.conv_weight) - 1
        self.conv_state = ctx.window("window", k_heads, head_dim, lookback=lookback, sections=2 + group_size)
        self.recurrent_state = ctx.recurrent_state("state", v_heads, head_dim)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Maps [tokens, hidden] to [tokens, hidden]."""
        forget, beta = self.ops.linear(x, self.in_proj_ab).chunk(2, 1)  # [tokens, v_heads] each
        qkv, z = self.ops.linear(x, self.in_proj_qkvz).split(self.split_sizes, 1)  # z: [tokens, v_heads * head_dim]
        qkv = self.ops.short_conv(qkv, self.conv_weight, self.conv_state, batch)
        y = self.ops.delta_rule(qkv, forget, beta, self.decay, self.recurrent_state, batch)
        y = self.ops.gated_norm(y, z, self.norm, self.silu_gate)  # [tokens, v_heads * head_dim]
        return self.all_reduce(self.ops.linear(y, self.out_proj))


def _interleaved_slices(k_heads: range, group_size: int, head_dim: int) -> tuple[list[WeightSlice], list[WeightSlice]]:
    """Returns the slices of q, k, v and z, and those of a and b, in the order that the ops take.

    For each key head in turn, in_proj_qkvz has its query, its key, its value heads, and then their output gates.
    Likewise, in_proj_ba has the b of each of those value heads, and then their a.
    """
    num_qkv_heads = 2 + group_size
    first_heads = [k_head * (num_qkv_heads + group_size) for k_head in k_heads]
    heads = [first + section for section in range(num_qkv_heads) for first in first_heads]
    heads += [first + num_qkv_heads + gate for first in first_heads for gate in range(group_size)]
    a_rows = [nth_range(2 * k_head + 1, group_size) for k_head in k_heads]
    b_rows = [nth_range(2 * k_head, group_size) for k_head in k_heads]
    return (
        [WeightSlice("in_proj_qkvz.weight", nth_range(head, head_dim)) for head in heads],
        [WeightSlice("in_proj_ba.weight", rows) for rows in a_rows + b_rows],
    )
