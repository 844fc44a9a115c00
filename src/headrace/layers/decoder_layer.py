"""A pre-norm decoder layer with one residual stream: attention, and then an MLP."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.reference import Ops
from headrace.ops.types import Norm

# Attention of any kind, or an MLP. It maps [tokens, hidden] to [tokens, hidden].
Sublayer = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class DecoderLayer:
    ops: Ops
    input_layernorm: Norm
    self_attn: Sublayer
    post_attention_layernorm: Norm
    mlp: Sublayer

    def __call__(self, residual: Tensor, x: Tensor, next_norm: Norm, batch: Batch) -> Tensor:
        """Adds both sublayers' outputs to `residual` in place. All tensors are [tokens, hidden].

        Each addition is fused with the norm that follows it. So `x` is the residual after `input_layernorm`, and the
        result is the new residual after `next_norm`, which is the next layer's input norm or the model's final norm.
        """
        x = self.ops.add_rms_norm(residual, self.self_attn(x, batch), self.post_attention_layernorm)
        return self.ops.add_rms_norm(residual, self.mlp(x, batch), next_norm)
