"""Gated DeltaNet: the delta rule with one decay a head, and shared keys. Ranks split it by key heads."""

import torch
from torch import Tensor

from headrace.layers.build_context import BuildContext, channels
from headrace.ops.batch import Batch
from headrace.ops.types import Decay
from headrace.weights.weights import WeightSlice


class GatedDeltaNet:
    def __init__(self, kit: BuildContext, *, heads: int, key_heads: int, dim: int, eps: float) -> None:
        self.ops, self.sum, weights = kit.ops, kit.all_reduce, kit.weights
        own, sharing = kit.share(key_heads, "linear-attention key heads"), heads // key_heads
        own_heads = channels(own, sharing)
        wide = channels(own_heads, dim)

        # The checkpoint has all queries, all keys and all values. The op takes the values in `sharing` sections.
        order = [*own, *(key_heads + key for key in own)]
        order += [2 * key_heads + key * sharing + section for section in range(sharing) for key in own]
        rows = [range(head * dim, (head + 1) * dim) for head in order]
        parts = [WeightSlice("in_proj_qkv.weight", each) for each in rows]
        self.project = weights.matrix("project", *parts, WeightSlice("in_proj_z.weight", wide))
        self.widths = [len(order) * dim, len(wide)]
        taps = weights.floats("conv1d.weight")
        self.taps = torch.cat([taps[each.start : each.stop, 0] for each in rows]).T.contiguous()
        self.rates = weights.matrix("rates", *(WeightSlice(f"in_proj_{x}.weight", own_heads) for x in "ab"), exact=True)
        log_rate, bias = (weights.floats(name)[own_heads.start : own_heads.stop] for name in ("A_log", "dt_bias"))
        self.decay = Decay(log_rate, bias, None)
        self.norm = kit.norm("norm", eps)
        self.out = weights.matrix("out", WeightSlice("out_proj.weight", columns=wide))

        self.window = kit.window("window", own, dim, reach=len(self.taps) - 1, sections=2 + sharing)
        self.state = kit.recurrent("state", own_heads, dim)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        forget, beta = self.ops.linear(x, self.rates).chunk(2, 1)
        qkv, gate = self.ops.linear(x, self.project).split(self.widths, 1)
        qkv = self.ops.short_conv(qkv, self.taps, self.window, batch)
        y = self.ops.delta_rule(qkv, forget, beta, self.decay, self.state, batch)
        return self.sum(self.ops.linear(self.ops.gated_norm(y, gate, self.norm, True), self.out))
