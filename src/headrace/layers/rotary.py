"""Rotary position embeddings (RoPE). The cosines and sines are computed once a forward pass, for all layers."""

import math

import torch
from torch import Tensor

from headrace.core.state import Format
from headrace.layers.build_context import BuildContext
from headrace.ops.batch import MROPE_AXES, Batch
from headrace.ops.matrix import STRIP
from headrace.ops.types import Norm


class RotaryEmbedding:
    """Holds `cos_sin`, [tokens, rotary_dim]: each token's cosines and then its sines, times YaRN's `attention_factor`.

    `inv_freq` is [rotary_dim / 2]: the angle by which each pair of channels turns from one position to the next.
    """

    def __init__(self, ctx: BuildContext, inv_freq: Tensor, attention_factor: float) -> None:
        self.ops = ctx.ops
        self.inv_freq = inv_freq.to(ctx.ops.device)
        self.rotary_dim = 2 * inv_freq.shape[-1]
        self._scaling: Norm | None = None
        if attention_factor != 1:
            # No op multiplies by a constant, but RMSNorm does so here. Since cos^2 + sin^2 = 1, every row has the root
            # mean square sqrt(1/2), and the weight cancels the division by that.
            weight = torch.full((self.rotary_dim,), attention_factor * math.sqrt(0.5), device=ctx.ops.device)
            self._scaling = Norm(weight, eps=1e-12, name=f"{ctx.weights.prefix}rotary_emb")

    def update(self, batch: Batch) -> None:
        """Computes `cos_sin` for the batch's positions. Call it before the first attention layer of a forward pass."""
        self.cos_sin = self._unscaled_cos_sin(batch)
        if self._scaling:
            self.cos_sin = self.ops.rms_norm(self.cos_sin, self._scaling)

    def _unscaled_cos_sin(self, batch: Batch) -> Tensor:
        return self.ops.rotary_angles(self.inv_freq, batch)


class MRotaryEmbedding(RotaryEmbedding):
    """Multimodal RoPE (M-RoPE), in which a token has a position on each of three axes: time, height and width.

    `axes`, [rotary_dim / 2], says which axis each frequency follows. The three positions differ only inside an image.
    An image advances the position counter by its longer side, and not by its number of tokens, so the counter is state.
    It is kept in a window, and so is cached and transferred with the rest of a sequence's state.
    """

    def __init__(self, ctx: BuildContext, inv_freq: Tensor, attention_factor: float, axes: Tensor) -> None:
        follows_axis = axes == torch.arange(MROPE_AXES)[:, None]  # [3, rotary_dim / 2]
        super().__init__(ctx, torch.where(follows_axis, inv_freq, 0.0), attention_factor)
        self.position_window = ctx.window("places", range(1), STRIP, lookback=1, format=Format.FLOAT32)

    def _unscaled_cos_sin(self, batch: Batch) -> Tensor:
        positions = self.ops.place_tokens(self.position_window, batch)
        return self.ops.axial_angles(positions, self.inv_freq)
