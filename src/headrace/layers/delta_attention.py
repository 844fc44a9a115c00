"""Kimi delta attention (KDA): a gated delta rule behind a short convolution. Ranks split it by heads."""

import torch
from torch import Tensor

from headrace.layers.build_context import BuildContext, channels
from headrace.ops.batch import Batch
from headrace.ops.types import Decay
from headrace.weights.weights import WeightSlice


class DeltaAttention:
    def __init__(self, kit: BuildContext, *, heads: int, dim: int, lower_bound: float, eps: float) -> None:
        self.ops, self.sum, weights = kit.ops, kit.all_reduce, kit.weights
        own = kit.share(heads, "linear-attention heads")
        wide = channels(own, dim)
        own_heads, own_channels = slice(own.start, own.stop), slice(wide.start, wide.stop)

        self.qkv = weights.matrix("qkv", *(WeightSlice(f"{x}_proj.weight", wide) for x in "qkv"))
        taps = torch.cat([weights.floats(f"{x}_conv1d.weight")[own_channels, 0] for x in "qkv"])
        self.taps = taps.T.contiguous()
        # The forget and output gates are low-rank: `gates_down` goes to dim values each, `gates_up` back out.
        down = "f_a_proj.weight", "g_a_proj.weight", WeightSlice("b_proj.weight", own)
        self.gates_down = weights.matrix("gates_down", *down, exact=True)
        self.gates_up = weights.grouped(
            "gates_up", [[WeightSlice(f"{x}_b_proj.weight", wide)] for x in "fg"], exact=True
        )
        self.gate_widths = [2 * dim, len(own)]
        self.decay = Decay(weights.floats("A_log")[own_heads], weights.floats("dt_bias")[own_channels], lower_bound)
        self.norm = kit.norm("o_norm", eps)
        self.out = weights.matrix("out", WeightSlice("o_proj.weight", columns=wide))

        self.window = kit.window("window", own, dim, reach=len(self.taps) - 1, sections=3)
        self.state = kit.recurrent("state", own, dim)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        low_rank, beta = self.ops.linear(x, self.gates_down).split(self.gate_widths, 1)
        forget, gate = self.ops.linear(low_rank, self.gates_up).chunk(2, 1)
        qkv = self.ops.short_conv(self.ops.linear(x, self.qkv), self.taps, self.window, batch)
        y = self.ops.delta_rule(qkv, forget, beta, self.decay, self.state, batch)
        return self.sum(self.ops.linear(self.ops.gated_norm(y, gate, self.norm), self.out))
