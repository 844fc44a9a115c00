"""The multi-token prediction (MTP) layer, which proposes draft tokens for speculative decoding."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.rotary import RotaryEmbedding
from headrace.ops.batch import Batch
from headrace.ops.matrix import Table, table_width
from headrace.ops.types import Norm
from headrace.weights.checkpoint import WeightSlice

# A part of a state must lie within one block, so the saved hidden state is cut into parts no wider than this.
MAX_PART_WIDTH = 512


class MTPLayer:
    """Predicts token t + 1 from token t and the target model's hidden state at position t - 1.

    Position 0 has no earlier hidden state, so this layer's caches lag by one position. A window in the state slot
    carries the target model's last hidden state from one step to the next.

    `eh_proj_name` names the [hidden, 2 * hidden] matrix that merges the two inputs. `cache_writers` are the methods of
    `mtp_block`'s attention that write its caches.
    """

    def __init__(
        self,
        ctx: BuildContext,
        *,
        embed_tokens: Table,
        enorm: Norm,
        hnorm: Norm,
        eh_proj_name: str,
        mtp_block: DecoderLayer,
        norm: Norm,
        cache_writers: Sequence[Callable[[Tensor, Batch], object]],
        rotary_emb: RotaryEmbedding | None = None,
    ) -> None:
        self.ops = ctx.ops
        self.embed_tokens = embed_tokens
        self.enorm = enorm
        self.hnorm = hnorm
        self.mtp_block = mtp_block
        self.norm = norm
        self.cache_writers = cache_writers
        self.rotary_emb = rotary_emb

        # eh_proj([e, h]) is computed as e_proj(e) + h_proj(h), so that the inputs need not be concatenated.
        hidden_size = table_width(embed_tokens)
        e_columns = range(hidden_size)
        h_columns = range(hidden_size, 2 * hidden_size)
        self.e_proj = ctx.weights.matrix("from_token", WeightSlice(eh_proj_name, columns=e_columns))
        self.h_proj = ctx.weights.matrix("from_hidden", WeightSlice(eh_proj_name, columns=h_columns))
        part_width = math.gcd(hidden_size, MAX_PART_WIDTH)
        self.hidden_window = ctx.window("outputs", range(hidden_size // part_width), part_width, lookback=1)

    def __call__(self, batch: Batch) -> Tensor:
        """Runs one draft pass, with one token for each sequence. Returns the input of lm_head, [tokens, hidden].

        The next draft pass reads this output in place of the target model's, until `update_caches` overwrites it.
        """
        if self.rotary_emb:
            self.rotary_emb.update(batch)
        residual, x = self._merge_inputs(None, batch)
        hidden = self.mtp_block(residual, x, self.norm, batch)
        self.ops.remember(hidden, self.hidden_window, batch)
        return hidden

    def update_caches(self, hidden: Tensor, batch: Batch) -> None:
        """Writes this layer's caches for the tokens that the target model has just computed.

        `hidden` is that model's output, [tokens, hidden]. The caches depend only on this layer's input, so its
        attention and its MLP need not run.
        """
        _, x = self._merge_inputs(hidden, batch)
        for write_cache in self.cache_writers:
            write_cache(x, batch)
        self.ops.remember(hidden, self.hidden_window, batch)

    def _merge_inputs(self, hidden: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the decoder layer's residual, and the same after its input norm. Both are [tokens, hidden]."""
        e = self.ops.rms_norm(self.ops.embed(self.embed_tokens, batch), self.enorm)
        h = self.ops.rms_norm(self.ops.previous_rows(hidden, self.hidden_window, batch), self.hnorm)
        residual = self.ops.linear(e, self.e_proj)
        update = self.ops.linear(h, self.h_proj)
        x = self.ops.add_rms_norm(residual, update, self.mtp_block.input_layernorm)
        return residual, x
