"""The multi-token prediction (MTP) layer: from the trunk's output at t - 1 and token t, it predicts token t + 1."""

import math

from torch import Tensor

from headrace.layers.kit import Kit
from headrace.layers.latent_attention import Indexer
from headrace.models.glm5_next.config import GlmConfig
from headrace.models.glm5_next.sublayers import experts, latent_attention
from headrace.ops.batch import Batch
from headrace.weights.weights import Part

WIDEST_PART = 512


class DraftLayer:
    """It has no row for position 0, so its caches lag by one. The trunk's outputs reach it through a window."""

    def __init__(self, c: GlmConfig, kit: Kit, embedding: Tensor) -> None:
        self.ops, self.embedding, hidden, eps = kit.ops, embedding, c.hidden_size, c.rms_norm_eps
        self.token_norm, self.hidden_norm = kit.norm("enorm", eps), kit.norm("hnorm", eps)
        self.from_token = kit.weights.matrix("from_token", Part("eh_proj.weight", columns=range(hidden)))
        self.from_hidden = kit.weights.matrix("from_hidden", Part("eh_proj.weight", columns=range(hidden, 2 * hidden)))
        self.attention_norm = kit.norm("input_layernorm", eps)
        self.indexer = Indexer(kit.at("self_attn.indexer"), tokens=c.index_topk, lag=1)
        self.attention = latent_attention(c, kit.at("self_attn"), self.indexer, lag=1)
        self.mlp_norm, self.mlp = kit.norm("post_attention_layernorm", eps), experts(c, kit.at("mlp"))
        self.norm = kit.norm("shared_head.norm", eps)
        width = math.gcd(hidden, WIDEST_PART)
        self.outputs = kit.window("outputs", range(hidden // width), width, reach=1)

    def follow(self, hidden: Tensor, batch: Batch) -> None:
        """Keeps its caches level with the trunk. They depend only on its input, so most of the layer need not run."""
        _, x = self._input(hidden, batch)
        self.attention.store(x, batch)
        self.indexer.store(x, batch)
        self.ops.remember(hidden, self.outputs, batch)

    def __call__(self, batch: Batch) -> Tensor:
        """One token a span. Its output stands in for the trunk's in the next pass, until `follow` overwrites it."""
        residual, x = self._input(None, batch)
        x = self.ops.add_rms_norm(residual, self.attention(x, batch), self.mlp_norm)
        hidden = self.ops.add_rms_norm(residual, self.mlp(x, batch), self.norm)
        self.ops.remember(hidden, self.outputs, batch)
        return hidden

    def _input(self, hidden: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The residual, and its norm."""
        token = self.ops.rms_norm(self.ops.embed(self.embedding, batch), self.token_norm)
        previous = self.ops.rms_norm(self.ops.previous_rows(hidden, self.outputs, batch), self.hidden_norm)
        residual = self.ops.linear(token, self.from_token)
        return residual, self.ops.add_rms_norm(
            residual, self.ops.linear(previous, self.from_hidden), self.attention_norm
        )
