"""Reference ops that treat each row alone: embedding, norms, rotary positions and residual streams."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.batch import AXES, Batch
from headrace.ops.reference.matrices import clamped_swiglu
from headrace.ops.types import STREAM_GATES, STREAMS, Activation, Norm, StreamGates


class RowOps:
    device: torch.device

    def embed(self, table: Tensor, batch: Batch, copies: int = 1) -> Tensor:
        """Each token's row of the table, or the embedding that it was given, `copies` times side by side."""
        tokens = batch.tables.tokens[: batch.rows]
        x = table[tokens.clamp(min=0).to(self.device)].float()
        if len(given := (tokens < 0).nonzero()[:, 0]):
            x[given.to(self.device)] = batch.tables.given[given].to(self.device)
        return x.repeat(1, copies)

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        return x[rows]

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Of each head, if the norm is narrower than a row."""
        return normalize_heads(x, norm)

    def add_rms_norm(self, residual: Tensor, update: Tensor, norm: Norm) -> Tensor:
        """Adds to the residual in place, and returns its norm."""
        return normalize(residual.add_(update), norm)

    def add_layer_norm(self, residual: Tensor, update: Tensor, norm: Norm, norm_bias: Tensor) -> Tensor:
        """Likewise, with a norm that also takes out the mean."""
        return F.layer_norm(residual.add_(update), norm.weight.shape, norm.weight, norm_bias, norm.eps)

    def activate(self, x: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        if activation == Activation.NONE:
            return x + bias
        return F.gelu(x + bias, approximate="tanh" if activation == Activation.TANH_GELU else "none")

    def gate(self, gates: Tensor, up: Tensor, limit: float) -> Tensor:
        """The activation of `swiglu`, for products that have a bias."""
        return clamped_swiglu(gates, up, limit)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, silu: bool = False) -> Tensor:
        """The norm of each head, times sigmoid(gate) or SiLU(gate)."""
        return normalize_heads(x, norm) * (F.silu(gate) if silu else gate.sigmoid())

    def rotary_angles(self, frequencies: Tensor, batch: Batch) -> Tensor:
        """[rows, cosines then sines]."""
        positions = torch.cat([torch.arange(span.start, span.end, device=self.device) for span in batch.spans])
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1)

    def axial_angles(self, places: Tensor, frequencies: Tensor) -> Tensor:
        """Likewise, from `place_tokens`. `frequencies` is [AXES, pairs], and zero off each pair's own axis."""
        angles = (places[:, :AXES, None] * frequencies).sum(1)
        return torch.cat([angles.cos(), angles.sin()], 1)

    def rotate(self, x: Tensor, angles: Tensor, dim: int = 0) -> None:
        """Turns the pairs (i, i + half) of every head, in place. Of heads that are `dim` wide, the rest stays."""
        cos, sin = angles[:, None].chunk(2, -1)
        turned = x.unflatten(1, (-1, dim or angles.shape[1]))[..., : angles.shape[1]]
        a, b = turned.chunk(2, -1)
        turned.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))

    def read_streams(self, streams: Tensor, partials: Tensor, gates: StreamGates, norm: Norm) -> tuple[Tensor, Tensor]:
        """A sublayer's normed input, and the `mix` that `write_streams` needs afterwards.

        `partials` is the gates' projection of the streams in pieces that still have to be added: [rows, pieces * 32].
        """
        z = sum(piece[:, :STREAM_GATES] for piece in partials.split(32, 1)) * inverse_rms(streams, norm.eps)
        sizes = [STREAMS, STREAMS, STREAMS**2]
        terms = zip(z.split(sizes, 1), gates.scale, gates.base.split(sizes), strict=True)
        pre, post, mixing = (part * scale + base for part, scale, base in terms)
        mixing = mixing.unflatten(1, (STREAMS, STREAMS)).softmax(2) + gates.eps
        for step in range(2 * gates.iterations - 1):  # columns, rows, ..., columns
            mixing = mixing / (mixing.sum(1 + step % 2, keepdim=True) + gates.eps)
        x = ((pre.sigmoid() + gates.eps)[..., None] * streams.unflatten(1, (STREAMS, -1))).sum(1)
        return normalize(x, norm), torch.cat([2 * post.sigmoid(), mixing.flatten(1)], 1)

    def write_streams(self, streams: Tensor, update: Tensor, mix: Tensor) -> None:
        """Mixes the streams and adds a sublayer's output to each, in place."""
        post, mixing = mix[:, :STREAMS], mix[:, STREAMS:].unflatten(1, (STREAMS, STREAMS))
        mixed = post[..., None] * update[:, None] + mixing.mT @ streams.unflatten(1, (STREAMS, -1))
        streams.copy_(mixed.flatten(1))

    def merge_streams(self, streams: Tensor, norm: Norm) -> Tensor:
        """The norm of their mean."""
        return normalize(streams.unflatten(1, (STREAMS, -1)).mean(1), norm)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def normalize(x: Tensor, norm: Norm) -> Tensor:
    return norm.weight * (x * inverse_rms(x, norm.eps))


def normalize_heads(x: Tensor, norm: Norm) -> Tensor:
    return normalize(x.unflatten(1, (-1, len(norm.weight))), norm).flatten(1)
