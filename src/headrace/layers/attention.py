"""Grouped-query attention with rotary positions. Ranks split it by key heads."""

import torch
from torch import Tensor

from headrace.core.sizes import ceil_div
from headrace.layers.build_context import BuildContext, channels
from headrace.layers.rotary import Rotary
from headrace.ops.batch import Batch
from headrace.ops.types import Activation, Norm
from headrace.weights.weights import WeightSlice


class Attention:
    def __init__(
        self, kit: BuildContext, rotary: Rotary, *, heads: int, key_heads: int, dim: int, biased: bool = False,
        norms: tuple[Norm, Norm] | None = None, gated: bool = False, lag: int = 0,
    ) -> None:  # fmt: skip
        """`norms` are of each query and each key. If `gated`, q_proj has each head's query and then its gate."""
        self.ops, self.sum, self.rotary, self.dim, self.norms = kit.ops, kit.all_reduce, rotary, dim, norms
        own_heads, own = _own_heads(kit, heads, key_heads)
        q, kv = channels(own_heads, dim), channels(own, dim)
        queries = [range(n * dim, (n + 1) * dim) for n in channels(own_heads, 2)] if gated else [q]
        parts = [WeightSlice("q_proj.weight", rows) for rows in queries[::2] + queries[1::2]]
        self.qkv = kit.weights.matrix("qkv", *parts, WeightSlice("k_proj.weight", kv), WeightSlice("v_proj.weight", kv))
        self.widths, self.gated = [len(q), len(q) * gated, len(kv), len(kv)], gated
        biases = (kit.weights.floats(f"{x}_proj.bias")[r.start : r.stop] for x, r in dict(q=q, k=kv, v=kv).items())
        self.bias = torch.cat(list(biases)) if biased else None
        self.out = kit.weights.matrix("out", WeightSlice("o_proj.weight", columns=q))
        self.keys = kit.paged("keys", own, dim, lag)
        self.values = kit.paged("values", own, dim, lag)

    def store(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Caches the rows' keys and values. Returns their queries and gates, which the same product gives."""
        x = self.ops.linear(x, self.qkv)
        x = x if self.bias is None else self.ops.activate(x, self.bias, Activation.NONE)
        q, gate, k, v = torch.split(x, self.widths, 1)
        k = self.ops.rms_norm(k, self.norms[1]) if self.norms else k
        self.ops.rotate(k, self.rotary.angles, self.dim)
        self.ops.store_entries(k, self.keys, batch)
        self.ops.store_entries(v, self.values, batch)
        return q, gate

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, gate = self.store(x, batch)
        q = self.ops.rms_norm(q, self.norms[0]) if self.norms else q
        self.ops.rotate(q, self.rotary.angles, self.dim)
        y = self.ops.attention(q, self.keys, self.values, self.dim**-0.5, None, batch)
        return self.sum(self.ops.linear(self.ops.sigmoid_gate(y, gate) if self.gated else y, self.out))


def _own_heads(kit: BuildContext, heads: int, key_heads: int) -> tuple[range, range]:
    """This rank's heads, and its key heads. With more ranks than those, several hold each and share out its readers."""
    ranks = kit.mesh.tensor.size
    copies = ranks // key_heads if ranks % key_heads == 0 and heads % ranks == 0 else 1
    units = kit.share(key_heads * copies, "key heads")
    return channels(units, heads // key_heads // copies), range(units.start // copies, ceil_div(units.stop, copies))
