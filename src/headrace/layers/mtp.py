"""The multi-token prediction (MTP) layer: from the trunk's output at t - 1 and token t, it predicts token t + 1."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.rotary import Rotary
from headrace.ops.batch import Batch
from headrace.ops.types import Norm
from headrace.weights.weights import WeightSlice

WIDEST_PART = 512


class MTPLayer:
    """It has no row for position 0, so its caches lag by one. The trunk's outputs reach it through a window."""

    def __init__(
        self, kit: BuildContext, embedding: Tensor, join: str, norms: Sequence[Norm], block: DecoderLayer,
        stores: Sequence[Callable[[Tensor, Batch], object]], rotary: Rotary | None = None,
    ) -> None:  # fmt: skip
        """`norms` are of the token, the trunk's output and its own. `stores` write the block's caches."""
        self.ops, self.embedding, self.block, self.stores, self.rotary = kit.ops, embedding, block, stores, rotary
        self.token_norm, self.hidden_norm, self.norm = norms
        hidden = embedding.shape[1]
        self.from_token = kit.weights.matrix("from_token", WeightSlice(join, columns=range(hidden)))
        self.from_hidden = kit.weights.matrix("from_hidden", WeightSlice(join, columns=range(hidden, 2 * hidden)))
        width = math.gcd(hidden, WIDEST_PART)
        self.outputs = kit.window("outputs", range(hidden // width), width, reach=1)

    def update_caches(self, hidden: Tensor, batch: Batch) -> None:
        """Keeps its caches level with the trunk. They depend only on its input, so most of the layer need not run."""
        _, x = self._input(hidden, batch)
        for store in self.stores:
            store(x, batch)
        self.ops.remember(hidden, self.outputs, batch)

    def __call__(self, batch: Batch) -> Tensor:
        """One token a span. Its output stands in for the trunk's in the next pass, until `follow` overwrites it."""
        if self.rotary:
            self.rotary.begin(batch)
        hidden = self.block(*self._input(None, batch), self.norm, batch)
        self.ops.remember(hidden, self.outputs, batch)
        return hidden

    def _input(self, hidden: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """The residual, and its norm."""
        token = self.ops.rms_norm(self.ops.embed(self.embedding, batch), self.token_norm)
        previous = self.ops.rms_norm(self.ops.previous_rows(hidden, self.outputs, batch), self.hidden_norm)
        residual, update = self.ops.linear(token, self.from_token), self.ops.linear(previous, self.from_hidden)
        return residual, self.ops.add_rms_norm(residual, update, self.block.attention_norm)
