"""Sparse multi-head latent attention (MLA) without positions, and the indexer that chooses what it reads."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.layers.build_context import BuildContext, channels
from headrace.ops.batch import Batch
from headrace.ops.types import Selection
from headrace.weights.weights import WeightSlice

INDEXER_NORM_EPS = 1e-6  # fixed by the architecture, and not the configuration's rms_norm_eps

Select = Callable[[Tensor, Tensor, Batch], Selection]


class Indexer:
    """Keeps one key for each pool of tokens, and gives every query its best pools."""

    def __init__(self, kit: BuildContext, *, tokens: int, lag: int = 0) -> None:
        self.ops, weights = kit.ops, kit.weights
        self.gate_bias = weights.floats("index_kpool_compress_ape")
        pool_size, dim = self.gate_bias.shape
        self.budget = tokens // pool_size
        self.keys = weights.matrix("keys", "wk.weight", "index_kpool_compress_gate", "weights_proj.weight", exact=True)
        self.widths = [2 * dim, self.keys.shape.rows - 2 * dim]
        self.queries = weights.matrix("queries", "wq_b.weight")
        self.norm, self.norm_bias = kit.norm("k_norm", INDEXER_NORM_EPS), weights.floats("k_norm.bias")
        self.window = kit.window("window", range(2), dim, reach=pool_size - 1)
        self.pooled = kit.shared("pooled", dim, heads=0, pool_size=pool_size, tokens_per_entry=pool_size, lag=lag)

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Caches the rows' keys. Returns their heads' weights, which the same product gives."""
        key_and_gate, head_weights = torch.split(self.ops.linear(x, self.keys), self.widths, 1)
        self.ops.pool_keys(key_and_gate, self.norm, self.norm_bias, self.gate_bias, self.window, self.pooled, batch)
        return head_weights

    def __call__(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Selection:
        head_weights = self.store(x, batch)
        # The architecture also scales the scores by positive constants, which cannot change their order.
        q = self.ops.linear(query_latent, self.queries)
        self._selection = self.ops.select_pools(q, head_weights, self.pooled, self.budget, batch)
        return self._selection

    def reuse(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Selection:
        """This step's selection, for a later layer that has no indexer of its own."""
        return self._selection


class LatentAttention:
    """In absorbed form: queries are taken into the latent's space and outputs out of it, so only it is cached."""

    def __init__(
        self, kit: BuildContext, select: Select, *, heads: int, key_dim: int, value_dim: int, pool_size: int, eps: float,
        lag: int = 0,
    ) -> None:  # fmt: skip
        self.ops, self.sum, self.select, self.scale, weights = (
            kit.ops,
            kit.all_reduce,
            select,
            key_dim**-0.5,
            kit.weights,
        )
        own = kit.share(heads, "attention heads")
        self.down = weights.matrix("down", "q_a_proj.weight", "kv_a_proj_with_mqa.weight")
        self.query_norm, self.latent_norm = kit.norm("q_a_layernorm", eps), kit.norm("kv_a_layernorm", eps)
        self.widths = [len(self.query_norm.weight), len(self.latent_norm.weight)]
        self.queries = weights.matrix("queries", WeightSlice("q_b_proj.weight", channels(own, key_dim)))
        rows = [channels(range(head, head + 1), key_dim + value_dim) for head in own]  # key rows, then value rows
        self.absorb = weights.grouped(
            "absorb", [[WeightSlice("kv_b_proj.weight", r[:key_dim], transposed=True)] for r in rows]
        )
        self.expand = weights.grouped("expand", [[WeightSlice("kv_b_proj.weight", r[key_dim:])] for r in rows])
        self.out = weights.matrix("out", WeightSlice("o_proj.weight", columns=channels(own, value_dim)))
        self.latents = kit.shared(
            "latents", self.widths[1], heads=heads, pool_size=pool_size, tokens_per_entry=1, lag=lag
        )

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Caches the rows' latents. Returns those of their queries, which the same product gives."""
        query_latent, latent = torch.split(self.ops.linear(x, self.down), self.widths, 1)
        self.ops.store_entries(self.ops.rms_norm(latent, self.latent_norm), self.latents, batch)
        return query_latent

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        query_latent = self.ops.rms_norm(self.store(x, batch), self.query_norm)
        selection = self.select(x, query_latent, batch)
        q = self.ops.linear(self.ops.linear(query_latent, self.queries), self.absorb)  # [rows, heads * latent]
        y = self.ops.attention(q, self.latents, self.latents, self.scale, selection, batch)
        return self.sum(self.ops.linear(self.ops.linear(y, self.expand), self.out))
