"""Kimi delta attention (KDA): a gated delta rule after a short convolution. Tensor parallelism splits it by heads."""

import torch
from torch import Tensor

from headrace.layers.build_context import BuildContext, head_channels
from headrace.ops.batch import Batch
from headrace.ops.types import Decay
from headrace.weights.checkpoint import WeightSlice


class KimiDeltaAttention:
    """Linear attention whose recurrent state decays at a separate rate for each key channel."""

    def __init__(self, ctx: BuildContext, *, num_heads: int, head_dim: int, lower_bound: float, eps: float) -> None:
        self.ops = ctx.ops
        self.all_reduce = ctx.all_reduce
        weights = ctx.weights
        heads = ctx.shard(num_heads, "linear-attention heads")
        channels = head_channels(heads, head_dim)

        self.qkv_proj = weights.matrix("qkv", *(WeightSlice(f"{x}_proj.weight", channels) for x in "qkv"))
        conv_weights = [weights.floats(f"{x}_conv1d.weight")[channels.start : channels.stop, 0] for x in "qkv"]
        self.conv_weight = torch.cat(conv_weights).T.contiguous()  # [kernel size, 3 * heads * head_dim]

        # The forget gate (f) and the output gate (g) are low-rank: their a_proj goes down to head_dim values, and their
        # b_proj goes back up. `b_proj.weight` is unrelated to those. It gives beta, the delta rule's step size.
        self.gates_a_proj = weights.matrix(
            "gates_down", "f_a_proj.weight", "g_a_proj.weight", WeightSlice("b_proj.weight", heads), float32=True
        )
        self.gates_b_proj = weights.grouped(
            "gates_up", [[WeightSlice(f"{x}_b_proj.weight", channels)] for x in "fg"], float32=True
        )
        self.gate_split_sizes = [2 * head_dim, len(heads)]
        self.decay = Decay(
            log_rate=weights.floats("A_log")[heads.start : heads.stop],
            bias=weights.floats("dt_bias")[channels.start : channels.stop],
            lower_bound=lower_bound,
        )
        self.o_norm = ctx.norm("o_norm", eps)
        self.o_proj = weights.matrix("out", WeightSlice("o_proj.weight", columns=channels))

        self.conv_state = ctx.window("window", heads, head_dim, lookback=len(self.conv_weight) - 1, sections=3)
        self.recurrent_state = ctx.recurrent_state("state", heads, head_dim)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Maps [tokens, hidden] to [tokens, hidden]."""
        low_rank, beta = self.ops.linear(x, self.gates_a_proj).split(self.gate_split_sizes, 1)  # beta: [tokens, heads]
        forget, gate = self.ops.linear(low_rank, self.gates_b_proj).chunk(2, 1)  # [tokens, heads * head_dim] each
        qkv = self.ops.linear(x, self.qkv_proj)  # [tokens, 3 * heads * head_dim]
        qkv = self.ops.short_conv(qkv, self.conv_weight, self.conv_state, batch)
        y = self.ops.delta_rule(qkv, forget, beta, self.decay, self.recurrent_state, batch)
        y = self.ops.gated_norm(y, gate, self.o_norm)  # [tokens, heads * head_dim]
        return self.all_reduce(self.ops.linear(y, self.o_proj))
