"""The per-layer embedding (PLE), which adds what a table knows about the last few tokens to every residual stream."""

import numpy as np
import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.state import Format
from headrace.layers.build_context import BuildContext
from headrace.layers.ngram_table import NGramHash, NGramTable
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.types import Norm


class NGramEmbedding:
    """Looks up each token's n-grams. The sequence's last token ids are a window, so they are cached with its state.

    A window is indexed by position, so the next step overwrites the ids of rejected drafts before anything reads them.
    """

    def __init__(self, ctx: BuildContext, *, shard_names: list[str], eos_token_id: int) -> None:
        self.ops = ctx.ops
        weights = ctx.weights
        ngram_hash = NGramHash(
            multipliers=weights.integers("layer_multipliers"),
            sizes=weights.integers("ngram_heads_vocab_sizes"),
            offsets=weights.integers("ngram_heads_offsets"),
            eos_token_id=eos_token_id,
        )
        name = f"{weights.prefix}ngram_embedding"
        rows = weights.disk_rows("ngram_embedding", shard_names)
        if rows:
            _check_ranges(name, ngram_hash, sum(weights.shape(shard)[0] for shard in shard_names))
        width = len(ngram_hash.sizes) * weights.shape(shard_names[0])[1]
        self.table = NGramTable(name, width, ngram_hash, rows)
        lookback = len(ngram_hash.multipliers) - 1
        self.token_window = ctx.window("tokens", range(1), STRIP, lookback=lookback, format=Format.FLOAT32)

    def prefetch(self, batch: Batch) -> None:
        """Starts to read the batch's rows. Call it at the start of a forward pass."""
        self._history = self.ops.token_history(self.token_window, batch)
        self.ops.prefetch_embeddings(self._history, self.table)

    def __call__(self) -> Tensor:
        """Waits for the rows, and returns each token's side by side: [tokens, heads * head_dim]."""
        return self.ops.look_up_embeddings(self._history, self.table)


class PerLayerEmbedding:
    """Projects a token's n-gram embedding to one value, and to a key for each stream.

    Each stream takes as much of the value as it matches its key. A dilated convolution of the result is added too.
    """

    def __init__(
        self,
        ctx: BuildContext,
        embedding: NGramEmbedding,
        *,
        norm_key: Norm,
        norm_query: Norm,
        norm_conv: Norm,
        num_streams: int,
        dilation: int,
    ) -> None:
        self.ops = ctx.ops
        self.embedding = embedding
        self.norm_key = norm_key
        self.norm_query = norm_query
        self.norm_conv = norm_conv
        self.num_streams = num_streams
        self.key_value_proj = ctx.weights.matrix("key_value", "key_proj.weight", "value_proj.weight")
        width = len(norm_key.weight)
        self.split_sizes = [width, width // num_streams]

        # A dilated convolution is a longer one with zeros between its taps.
        taps = ctx.weights.floats("conv1d.weight")[:, 0].T
        lookback = (len(taps) - 1) * dilation
        self.conv_weight = taps.new_zeros(lookback + 1, width)
        self.conv_weight[::dilation] = taps
        self.conv_state = ctx.wide_window("window", width, lookback=lookback)

    def __call__(self, streams: Tensor, batch: Batch) -> None:
        """Updates `streams`, [tokens, streams * hidden], in place."""
        queries = self.ops.grouped_rms_norm(streams, self.norm_query, self.num_streams)
        keys, value = torch.split(self.ops.linear(self.embedding(), self.key_value_proj), self.split_sizes, 1)
        keys = self.ops.grouped_rms_norm(keys, self.norm_key, self.num_streams)
        gated = self.ops.gate_by_similarity(queries, keys, value)  # [tokens, streams * hidden]
        self.ops.add_to_streams(streams, gated, None)
        normed = self.ops.grouped_rms_norm(gated, self.norm_conv, self.num_streams)
        self.ops.add_to_streams(streams, self.ops.short_conv(normed, self.conv_weight, self.conv_state, batch), None)


def _check_ranges(name: str, ngram_hash: NGramHash, num_rows: int) -> None:
    sizes = ngram_hash.sizes
    offsets = ngram_hash.offsets
    if not np.all((sizes > 0) & (offsets >= 0) & (offsets <= num_rows - sizes)):
        raise LoadError(f"the heads' offsets and sizes do not lie within the {num_rows:,} rows of {name}")
