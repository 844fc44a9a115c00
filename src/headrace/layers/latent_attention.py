"""Sparse multi-head latent attention (MLA) without rotary positions, and the indexer that selects what it reads."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.layers.build_context import BuildContext, head_channels, nth_range
from headrace.ops.batch import Batch
from headrace.ops.types import Selection
from headrace.weights.checkpoint import WeightSlice

INDEXER_NORM_EPS = 1e-6  # The architecture fixes this. It is not the configuration's rms_norm_eps.

# Takes the layer's input and its query latents, and returns the tokens that each query attends to.
SelectTopK = Callable[[Tensor, Tensor, Batch], Selection]


class Indexer:
    """Selects the top `topk_tokens` tokens for each query, in runs of `pool_size` consecutive tokens.

    It pools the keys of each run into one, caches that, and scores the query against the pooled keys.
    """

    def __init__(self, ctx: BuildContext, *, topk_tokens: int, lag: int = 0) -> None:
        self.ops = ctx.ops
        weights = ctx.weights
        self.gate_bias = weights.floats("index_kpool_compress_ape")
        pool_size, head_dim = self.gate_bias.shape
        self.topk_pools = topk_tokens // pool_size
        # One product gives a token's key, the gate that weights it within its run, and a weight for each query head.
        self.wk_gate_weights_proj = weights.matrix(
            "keys", "wk.weight", "index_kpool_compress_gate", "weights_proj.weight", float32=True
        )
        num_heads = self.wk_gate_weights_proj.shape.rows - 2 * head_dim
        self.split_sizes = [2 * head_dim, num_heads]
        self.wq_b = weights.matrix("queries", "wq_b.weight")
        self.k_norm = ctx.norm("k_norm", INDEXER_NORM_EPS)
        self.k_norm_bias = weights.floats("k_norm.bias")

        # The window holds the keys and gates of a run that is not yet complete.
        self.window = ctx.window("window", range(2), head_dim, lookback=pool_size - 1)
        self.k_cache = ctx.shared_cache(
            "pooled", head_dim, num_heads=0, pool_size=pool_size, tokens_per_entry=pool_size, lag=lag
        )

    def __call__(self, x: Tensor, q_latent: Tensor, batch: Batch) -> Selection:
        """`x` is [tokens, hidden], and `q_latent` is [tokens, q_lora_rank]."""
        head_weights = self.write_cache(x, batch)
        q = self.ops.linear(q_latent, self.wq_b)  # [tokens, heads * head_dim]
        # The architecture also scales the scores by positive constants, which cannot change their order.
        self._selection = self.ops.select_pools(q, head_weights, self.k_cache, self.topk_pools, batch)
        return self._selection

    def write_cache(self, x: Tensor, batch: Batch) -> Tensor:
        """Caches the pooled keys of the runs that these tokens complete. Returns head weights, [tokens, heads]."""
        k_and_gate, head_weights = torch.split(self.ops.linear(x, self.wk_gate_weights_proj), self.split_sizes, 1)
        self.ops.pool_keys(k_and_gate, self.k_norm, self.k_norm_bias, self.gate_bias, self.window, self.k_cache, batch)
        return head_weights

    def reuse_selection(self, x: Tensor, q_latent: Tensor, batch: Batch) -> Selection:
        """Returns what this indexer selected in this forward pass, for a later layer that has no indexer of its own."""
        return self._selection


class MLAAttention:
    """MLA in its absorbed form, which caches one latent for each token instead of keys and values.

    kv_b_proj is split in two for each head. W_UK takes the query into the latents' space, where attention runs, and
    W_UV takes the result out of it.
    """

    def __init__(
        self,
        ctx: BuildContext,
        select_topk: SelectTopK,
        *,
        num_heads: int,
        qk_head_dim: int,
        v_head_dim: int,
        pool_size: int,
        eps: float,
        lag: int = 0,
    ) -> None:
        self.ops = ctx.ops
        self.all_reduce = ctx.all_reduce
        self.select_topk = select_topk
        self.scaling = qk_head_dim**-0.5
        weights = ctx.weights
        heads = ctx.shard(num_heads, "attention heads")

        self.fused_qkv_a_proj = weights.matrix("down", "q_a_proj.weight", "kv_a_proj_with_mqa.weight")
        self.q_a_layernorm = ctx.norm("q_a_layernorm", eps)
        self.kv_a_layernorm = ctx.norm("kv_a_layernorm", eps)
        q_lora_rank = len(self.q_a_layernorm.weight)
        kv_lora_rank = len(self.kv_a_layernorm.weight)
        self.split_sizes = [q_lora_rank, kv_lora_rank]
        self.q_b_proj = weights.matrix("queries", WeightSlice("q_b_proj.weight", head_channels(heads, qk_head_dim)))

        # For each head, kv_b_proj has the rows of its key and then those of its value.
        head_rows = [nth_range(head, qk_head_dim + v_head_dim) for head in heads]
        key_slices = [[WeightSlice("kv_b_proj.weight", rows[:qk_head_dim], transposed=True)] for rows in head_rows]
        value_slices = [[WeightSlice("kv_b_proj.weight", rows[qk_head_dim:])] for rows in head_rows]
        self.w_uk = weights.grouped("absorb", key_slices)  # [heads, kv_lora_rank, qk_head_dim]
        self.w_uv = weights.grouped("expand", value_slices)  # [heads, v_head_dim, kv_lora_rank]
        self.o_proj = weights.matrix("out", WeightSlice("o_proj.weight", columns=head_channels(heads, v_head_dim)))

        self.kv_cache = ctx.shared_cache(
            "latents", kv_lora_rank, num_heads=num_heads, pool_size=pool_size, tokens_per_entry=1, lag=lag
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Maps [tokens, hidden] to [tokens, hidden]."""
        q_latent = self.ops.rms_norm(self.write_cache(x, batch), self.q_a_layernorm)  # [tokens, q_lora_rank]
        selection = self.select_topk(x, q_latent, batch)
        q = self.ops.linear(q_latent, self.q_b_proj)  # [tokens, heads * qk_head_dim]
        q = self.ops.linear(q, self.w_uk)  # [tokens, heads * kv_lora_rank]
        y = self.ops.attention(q, self.kv_cache, self.kv_cache, self.scaling, selection, batch)
        y = self.ops.linear(y, self.w_uv)  # [tokens, heads * v_head_dim]
        return self.all_reduce(self.ops.linear(y, self.o_proj))

    def write_cache(self, x: Tensor, batch: Batch) -> Tensor:
        """Caches the tokens' KV latents. Returns their query latents, which come from the same matrix product."""
        q_latent, kv_latent = torch.split(self.ops.linear(x, self.fused_qkv_a_proj), self.split_sizes, 1)
        self.ops.store_entries(self.ops.rms_norm(kv_latent, self.kv_a_layernorm), self.kv_cache, batch)
        return q_latent
