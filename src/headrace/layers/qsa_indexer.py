"""The indexer of Qwen sparse attention (QSA), which selects the tokens that grouped-query attention reads."""

import torch
from torch import Tensor

from headrace.core.state import Format
from headrace.layers.build_context import BuildContext
from headrace.layers.rotary import RotaryEmbedding
from headrace.ops.batch import Batch
from headrace.ops.types import Norm, Selection
from headrace.weights.checkpoint import WeightSlice


class QSAIndexer:
    """Selects the top `topk_tokens` tokens for each query, in runs of `pool_size` consecutive tokens.

    A run's key is the mean of its tokens' keys, normed and then rotated to the position of its first token. Its score
    is the sum over the query's heads of ReLU(query . key).
    """

    def __init__(
        self,
        ctx: BuildContext,
        rotary_emb: RotaryEmbedding,
        *,
        q_norm: Norm,
        k_norm: Norm,
        topk_tokens: int,
        pool_size: int,
        lag: int = 0,
    ) -> None:
        self.ops = ctx.ops
        self.rotary_emb = rotary_emb
        self.q_norm = q_norm
        self.k_norm = k_norm
        self.topk_pools = topk_tokens // pool_size
        self.head_dim = len(k_norm.weight)
        q_size = ctx.weights.shape("index_qk_proj.weight")[0] - self.head_dim
        self.split_sizes = [q_size, self.head_dim]
        # These are two slices, because a GGUF file stores them as two tensors.
        self.qk_proj = ctx.weights.matrix(
            "queries_keys",
            WeightSlice("index_qk_proj.weight", range(q_size)),
            WeightSlice("index_qk_proj.weight", range(q_size, q_size + self.head_dim)),
        )
        self.head_weights = torch.ones(q_size // self.head_dim, device=ctx.ops.device)

        # The windows hold the keys and the rotary angles of a run that is not yet complete.
        self.key_window = ctx.window("window", range(1), self.head_dim, lookback=pool_size - 1)
        self.angle_window = ctx.window(
            "angles", range(1), rotary_emb.rotary_dim, lookback=pool_size - 1, format=Format.FLOAT32
        )
        self.k_cache = ctx.shared_cache(
            "pooled", self.head_dim, num_heads=0, pool_size=pool_size, tokens_per_entry=pool_size, lag=lag
        )

    def __call__(self, x: Tensor, batch: Batch) -> Selection:
        """`x` is [tokens, hidden]."""
        q = self.ops.rms_norm(self.write_cache(x, batch), self.q_norm)
        self.ops.rotate(q, self.rotary_emb.cos_sin, self.head_dim)
        # Every row has the same weights. The architecture also scales the scores, which cannot change their order.
        head_weights = self.head_weights.as_strided((len(q), len(self.head_weights)), (0, 1))
        return self.ops.select_pools(q, head_weights, self.k_cache, self.topk_pools, batch)

    def write_cache(self, x: Tensor, batch: Batch) -> Tensor:
        """Caches the keys of the runs that these tokens complete. Returns the queries, [tokens, heads * head_dim]."""
        q, k = torch.split(self.ops.linear(x, self.qk_proj), self.split_sizes, 1)
        windows = self.key_window, self.angle_window
        self.ops.pool_mean_keys(k, self.rotary_emb.cos_sin, self.k_norm, *windows, self.k_cache, batch)
        return q
