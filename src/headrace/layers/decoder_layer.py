"""A layer with one residual stream: attention and an MLP, each behind its norm."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.reference import Ops
from headrace.ops.types import Norm

Sublayer = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class DecoderLayer:
    ops: Ops
    attention_norm: Norm
    attention: Sublayer
    mlp_norm: Norm
    mlp: Sublayer

    def __call__(self, residual: Tensor, x: Tensor, next_norm: Norm, batch: Batch) -> Tensor:
        """Adding a sublayer's output is fused with the norm that follows it, so `x` is normed, as is the result."""
        x = self.ops.add_rms_norm(residual, self.attention(x, batch), self.mlp_norm)
        return self.ops.add_rms_norm(residual, self.mlp(x, batch), next_norm)
