"""The multi-token prediction (MTP) layer, which proposes draft tokens for speculative decoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.gated_residual import GatedResidual, GatedResidualLayer
from headrace.layers.rotary import RotaryEmbedding
from headrace.ops.batch import Batch
from headrace.ops.matrix import Table, table_width
from headrace.ops.types import Norm
from headrace.weights.checkpoint import WeightSlice

# The methods of the layer's attention that write its caches. Each takes the attention's input.
CacheWriters = Sequence[Callable[[Tensor, Batch], object]]


class MTPLayer(ABC):
    """Predicts token t + 1 from token t and the target model's hidden state at position t - 1.

    Position 0 has no earlier hidden state, so this layer's caches lag by one position. A window in the state slot
    carries the target model's last hidden state, which is `hidden_width` wide, from one step to the next.
    """

    def __init__(
        self,
        ctx: BuildContext,
        embed_tokens: Table,
        enorm: Norm,
        hidden_width: int,
        cache_writers: CacheWriters,
        rotary_emb: RotaryEmbedding | None,
    ) -> None:
        self.ops = ctx.ops
        self.embed_tokens = embed_tokens
        self.enorm = enorm
        self.cache_writers = cache_writers
        self.rotary_emb = rotary_emb
        self.hidden_window = ctx.wide_window("outputs", hidden_width, lookback=1)

    def __call__(self, batch: Batch) -> Tensor:
        """Runs one draft pass, with one token for each sequence. Returns the input of lm_head, [tokens, hidden].

        The next draft pass reads this one's hidden state in place of the target model's, until `update_caches`
        overwrites it.
        """
        if self.rotary_emb:
            self.rotary_emb.update(batch)
        hidden, head_input = self._forward(*self._inputs(None, batch), batch)
        self.ops.remember(hidden, self.hidden_window, batch)
        return head_input

    def update_caches(self, hidden: Tensor, batch: Batch) -> None:
        """Writes this layer's caches for the tokens that the target model has just computed.

        `hidden` is that model's hidden state. The caches depend only on this layer's input, so its attention and its
        MLP need not run.
        """
        x = self._attention_input(*self._inputs(hidden, batch))
        for write_cache in self.cache_writers:
            write_cache(x, batch)
        self.ops.remember(hidden, self.hidden_window, batch)

    def _inputs(self, hidden: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each token's normed embedding, and the hidden state at the position before it."""
        embedding = self.ops.rms_norm(self.ops.embed(self.embed_tokens, batch), self.enorm)
        return embedding, self.ops.previous_rows(hidden, self.hidden_window, batch)

    @abstractmethod
    def _attention_input(self, embedding: Tensor, previous: Tensor) -> Tensor: ...

    @abstractmethod
    def _forward(self, embedding: Tensor, previous: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns this layer's hidden state, and the input of lm_head."""


class PreNormMTPLayer(MTPLayer):
    """An MTP layer with one residual stream. Its hidden state is the input of lm_head.

    `eh_proj_name` names the [hidden, 2 * hidden] matrix that merges the two inputs.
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
        cache_writers: CacheWriters,
        rotary_emb: RotaryEmbedding | None = None,
    ) -> None:
        hidden_size = table_width(embed_tokens)
        super().__init__(ctx, embed_tokens, enorm, hidden_size, cache_writers, rotary_emb)
        self.hnorm = hnorm
        self.mtp_block = mtp_block
        self.norm = norm
        # eh_proj([e, h]) is computed as e_proj(e) + h_proj(h), so that the inputs need not be concatenated.
        e_columns = range(hidden_size)
        h_columns = range(hidden_size, 2 * hidden_size)
        self.e_proj = ctx.weights.matrix("from_token", WeightSlice(eh_proj_name, columns=e_columns))
        self.h_proj = ctx.weights.matrix("from_hidden", WeightSlice(eh_proj_name, columns=h_columns))

    def _attention_input(self, embedding: Tensor, previous: Tensor) -> Tensor:
        _, x = self._merge(embedding, previous)
        return x

    def _forward(self, embedding: Tensor, previous: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        residual, x = self._merge(embedding, previous)
        hidden = self.mtp_block(residual, x, self.norm, batch)
        return hidden, hidden

    def _merge(self, embedding: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the decoder layer's residual, and the same after its input norm. Both are [tokens, hidden]."""
        previous = self.ops.rms_norm(previous, self.hnorm)
        residual = self.ops.linear(embedding, self.e_proj)
        update = self.ops.linear(previous, self.h_proj)
        return residual, self.ops.add_rms_norm(residual, update, self.mtp_block.input_layernorm)


class GatedResidualMTPLayer(MTPLayer):
    """An MTP layer with gated residual streams. Its hidden state is all the streams, before the final mixer."""

    def __init__(
        self,
        ctx: BuildContext,
        *,
        embed_tokens: Table,
        enorm: Norm,
        hnorm: Norm,
        mtp_block: GatedResidualLayer,
        mixer: GatedResidual,
        cache_writers: CacheWriters,
        rotary_emb: RotaryEmbedding,
    ) -> None:
        super().__init__(ctx, embed_tokens, enorm, len(hnorm.weight), cache_writers, rotary_emb)
        self.hnorm = hnorm
        self.mtp_block = mtp_block
        self.mixer = mixer
        self.e_proj = ctx.weights.matrix("from_token", "fc_embedding.weight")
        # Every stream is multiplied by the same matrix, and a grouped product has a copy of it for each.
        self.h_proj = ctx.weights.grouped("from_hidden", [["fc_hidden.weight"]] * mixer.num_streams)

    def _attention_input(self, embedding: Tensor, previous: Tensor) -> Tensor:
        x, _ = self.mtp_block.attn_hyper_connection.read(self._merge(embedding, previous))
        return x

    def _forward(self, embedding: Tensor, previous: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        streams = self._merge(embedding, previous)
        self.mtp_block(streams, batch)
        head_input, _ = self.mixer.read(streams)
        return streams, head_input

    def _merge(self, embedding: Tensor, previous: Tensor) -> Tensor:
        """Returns the decoder layer's streams, [tokens, streams * hidden].

        As in transformers and llama.cpp, each stream is normed by itself. vLLM and SGLang norm them together.
        """
        previous = self.ops.grouped_rms_norm(previous, self.hnorm, self.mixer.num_streams)
        streams = self.ops.linear(previous, self.h_proj)
        self.ops.add_to_streams(streams, self.ops.linear(embedding, self.e_proj), None)
        return streams
