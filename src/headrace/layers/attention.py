"""Grouped-query attention with rotary positions. Ranks split it by key heads."""

from torch import Tensor

from headrace.layers.kit import Kit, channels
from headrace.ops.batch import Batch
from headrace.weights.weights import Part


class Attention:
    def __init__(self, kit: Kit, *, heads: int, key_heads: int, dim: int) -> None:
        self.ops, self.sum, self.scale = kit.ops, kit.sum, dim**-0.5
        own = kit.share(key_heads, "key heads")
        q, kv = channels(own, heads // key_heads * dim), channels(own, dim)
        self.widths = [len(q), len(kv), len(kv)]
        parts = Part("q_proj.weight", q), Part("k_proj.weight", kv), Part("v_proj.weight", kv)
        self.qkv = kit.weights.matrix("qkv", *parts)
        self.out = kit.weights.matrix("out", Part("o_proj.weight", columns=q))
        self.keys = kit.paged("keys", own, dim)
        self.values = kit.paged("values", own, dim)

    def __call__(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.ops.linear(x, self.qkv).split(self.widths, 1)
        self.ops.rotate(q, angles)
        self.ops.rotate(k, angles)
        self.ops.store_entries(k, self.keys, batch)
        self.ops.store_entries(v, self.values, batch)
        y = self.ops.attention(q, self.keys, self.values, self.scale, None, batch)
        return self.sum(self.ops.linear(y, self.out))
