"""Grouped-query attention (GQA) with rotary positions. Tensor parallelism splits it by KV heads."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.core.sizes import ceil_div
from headrace.layers.build_context import BuildContext, head_channels, nth_range
from headrace.layers.rotary import RotaryEmbedding
from headrace.ops.batch import Batch
from headrace.ops.types import Activation, Norm, Selection
from headrace.weights.checkpoint import WeightSlice

# Takes the layer's input, and returns the tokens that each query attends to.
SelectTopK = Callable[[Tensor, Batch], Selection]


class Attention:
    """Causal attention over a paged KV cache.

    `q_norm` and `k_norm` are applied to each head before RoPE. With `output_gate`, as in Qwen3.5, q_proj also gives a
    gate whose sigmoid multiplies the attention's output. `lag` is 1 in an MTP layer, as `PerToken` explains.
    `scaling` multiplies the scores, and is 1 / sqrt(head_dim) by default. With `select_topk`, attention is sparse.
    """

    def __init__(
        self,
        ctx: BuildContext,
        rotary_emb: RotaryEmbedding,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        scaling: float | None = None,
        qkv_bias: bool = False,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        output_gate: bool = False,
        select_topk: SelectTopK | None = None,
        lag: int = 0,
    ) -> None:
        self.ops = ctx.ops
        self.all_reduce = ctx.all_reduce
        self.rotary_emb = rotary_emb
        self.head_dim = head_dim
        self.scaling = head_dim**-0.5 if scaling is None else scaling
        self.q_norm = q_norm
        self.k_norm = k_norm
        self.output_gate = output_gate
        self.select_topk = select_topk

        heads, kv_heads = _shard_heads(ctx, num_heads, num_kv_heads)
        q_channels = head_channels(heads, head_dim)
        kv_channels = head_channels(kv_heads, head_dim)
        if output_gate:
            # The checkpoint has each head's query and then its gate. Here, all the queries come before all the gates.
            q_rows = [nth_range(2 * head, head_dim) for head in heads]
            q_rows += [nth_range(2 * head + 1, head_dim) for head in heads]
        else:
            q_rows = [q_channels]
        self.qkv_proj = ctx.weights.matrix(
            "qkv",
            *(WeightSlice("q_proj.weight", rows) for rows in q_rows),
            WeightSlice("k_proj.weight", kv_channels),
            WeightSlice("v_proj.weight", kv_channels),
        )
        gate_size = len(q_channels) if output_gate else 0
        self.split_sizes = [len(q_channels), gate_size, len(kv_channels), len(kv_channels)]
        self.qkv_bias: Tensor | None = None
        if qkv_bias:
            q_bias = ctx.weights.floats("q_proj.bias")[q_channels.start : q_channels.stop]
            k_bias = ctx.weights.floats("k_proj.bias")[kv_channels.start : kv_channels.stop]
            v_bias = ctx.weights.floats("v_proj.bias")[kv_channels.start : kv_channels.stop]
            self.qkv_bias = torch.cat([q_bias, k_bias, v_bias])
        self.o_proj = ctx.weights.matrix("out", WeightSlice("o_proj.weight", columns=q_channels))

        self.k_cache = ctx.per_head_cache("keys", kv_heads, head_dim, lag)
        self.v_cache = ctx.per_head_cache("values", kv_heads, head_dim, lag)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Maps [tokens, hidden] to [tokens, hidden]."""
        selection = self.select_topk(x, batch) if self.select_topk else None
        q, gate = self.write_cache(x, batch)
        if self.q_norm:
            q = self.ops.rms_norm(q, self.q_norm)
        self.ops.rotate(q, self.rotary_emb.cos_sin, self.head_dim)
        y = self.ops.attention(q, self.k_cache, self.v_cache, self.scaling, selection, batch)
        if self.output_gate:
            y = self.ops.sigmoid_gate(y, gate)
        return self.all_reduce(self.ops.linear(y, self.o_proj))

    def write_cache(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Writes the tokens' keys and values to the KV cache.

        Returns their queries and output gates, [tokens, heads * head_dim], which come from the same matrix product.
        """
        qkv = self.ops.linear(x, self.qkv_proj)
        if self.qkv_bias is not None:
            qkv = self.ops.activate(qkv, self.qkv_bias, Activation.NONE)
        q, gate, k, v = torch.split(qkv, self.split_sizes, 1)
        if self.k_norm:
            k = self.ops.rms_norm(k, self.k_norm)
        self.ops.rotate(k, self.rotary_emb.cos_sin, self.head_dim)
        self.ops.store_entries(k, self.k_cache, batch)
        self.ops.store_entries(v, self.v_cache, batch)
        return q, gate


def _shard_heads(ctx: BuildContext, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
    """Returns this rank's query heads and its KV heads.

    With more ranks than KV heads, each KV head is replicated on several ranks, which divide its query heads.
    """
    tp_size = ctx.mesh.tensor.size
    can_replicate = tp_size % num_kv_heads == 0 and num_heads % tp_size == 0
    num_replicas = tp_size // num_kv_heads if can_replicate else 1
    replicas = ctx.shard(num_kv_heads * num_replicas, "key heads")
    heads_per_replica = num_heads // num_kv_heads // num_replicas
    heads = range(replicas.start * heads_per_replica, replicas.stop * heads_per_replica)
    kv_heads = range(replicas.start // num_replicas, ceil_div(replicas.stop, num_replicas))
    return heads, kv_heads
