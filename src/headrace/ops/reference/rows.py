"""Reference ops that treat each row by itself: the embedding lookup, norms, RoPE and the mHC residual streams."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.batch import MROPE_AXES, Batch
from headrace.ops.gguf_matrix import GgufShape
from headrace.ops.matrix import Matrix, Table
from headrace.ops.reference.gguf import look_up_gguf_rows
from headrace.ops.reference.matrices import clamped_swiglu
from headrace.ops.types import STREAM_GATES, STREAMS, Activation, EmbeddingLookup, Norm, StreamGates


class RowOps:
    device: torch.device

    def embed(self, table: Table, batch: Batch, copies: int = 1) -> Tensor:
        """Returns each token's row of `table`, repeated `copies` times side by side.

        A row whose token is negative, such as an image's, takes the embedding that the batch was given for it.
        """
        tokens = batch.tables.tokens[: batch.rows]
        rows = tokens.clamp(min=0).to(self.device)
        if isinstance(table, Matrix):
            assert isinstance(table.shape, GgufShape)
            x = look_up_gguf_rows(table.data, table.shape, rows)
        else:
            x = table[rows].float()
        given_rows = (tokens < 0).nonzero()[:, 0]
        if len(given_rows):
            x[given_rows.to(self.device)] = batch.tables.given[given_rows].to(self.device)
        return x.repeat(1, copies)

    def prefetch_embeddings(self, keys: Tensor, lookup: EmbeddingLookup) -> None:
        """Says that `look_up_embeddings` will be called with the same arguments, later in this forward pass."""
        lookup.prefetch(keys.cpu().numpy())

    def look_up_embeddings(self, keys: Tensor, lookup: EmbeddingLookup) -> Tensor:
        """Returns each row's embedding from a table on disk, [rows, lookup.width]."""
        out = torch.empty(len(keys), lookup.width)
        lookup.read(keys.cpu().numpy(), out.numpy())
        return out.to(self.device)

    def take_rows(self, x: Tensor, rows: list[int]) -> Tensor:
        return x[rows]

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Applies RMSNorm to each row, or to each head of a row if the norm is narrower than the row."""
        return normalize_heads(x, norm)

    def add_rms_norm(self, residual: Tensor, update: Tensor, norm: Norm) -> Tensor:
        """Adds `update` to `residual` in place, and returns RMSNorm of the sum."""
        return normalize(residual.add_(update), norm)

    def add_layer_norm(self, residual: Tensor, update: Tensor, norm: Norm, norm_bias: Tensor) -> Tensor:
        """Adds `update` to `residual` in place, and returns LayerNorm of the sum."""
        return F.layer_norm(residual.add_(update), norm.weight.shape, norm.weight, norm_bias, norm.eps)

    def activate(self, x: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        """Adds a bias, and applies an activation function."""
        if activation == Activation.NONE:
            return x + bias
        return F.gelu(x + bias, approximate="tanh" if activation == Activation.TANH_GELU else "none")

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def gate(self, gates: Tensor, up: Tensor, limit: float) -> Tensor:
        """Applies the activation of `swiglu` to separate gate and up projections, for an MLP that has biases."""
        return clamped_swiglu(gates, up, limit)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, silu: bool = False) -> Tensor:
        """Returns RMSNorm of each head, multiplied by sigmoid(gate), or with `silu` by SiLU(gate)."""
        return normalize_heads(x, norm) * (F.silu(gate) if silu else gate.sigmoid())

    def rotary_angles(self, frequencies: Tensor, batch: Batch) -> Tensor:
        """Returns RoPE's cosines and then its sines for each row's position: [rows, 2 * len(frequencies)]."""
        positions = torch.cat([torch.arange(span.start, span.end, device=self.device) for span in batch.spans])
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1)

    def axial_angles(self, places: Tensor, frequencies: Tensor) -> Tensor:
        """Returns cosines and sines like `rotary_angles`, but for the M-RoPE positions from `place_tokens`.

        `frequencies` is [3 axes, pairs]. Each pair's frequency is zero on every axis but its own.
        """
        angles = (places[:, :MROPE_AXES, None] * frequencies).sum(1)
        return torch.cat([angles.cos(), angles.sin()], 1)

    def rotate(self, x: Tensor, angles: Tensor, dim: int = 0) -> None:
        """Applies RoPE in place, by rotating the pairs (i, i + half) of every head.

        If `dim` is given, heads are that wide, and their columns past the width of `angles` stay as they are.
        """
        rotate_heads(x, angles, dim or angles.shape[1])

    def read_streams(self, streams: Tensor, partials: Tensor, gates: StreamGates, norm: Norm) -> tuple[Tensor, Tensor]:
        """Returns a sublayer's normed input from the mHC streams, and the `mix` that `write_streams` needs afterwards.

        `streams` is [rows, 4 * hidden]. `partials` is [rows, pieces * 32], and its sum over the pieces is the streams'
        projection to the gates.
        """
        z = sum(piece[:, :STREAM_GATES] for piece in partials.split(32, 1)) * inverse_rms(streams, norm.eps)
        sizes = [STREAMS, STREAMS, STREAMS**2]
        terms = zip(z.split(sizes, 1), gates.scale, gates.base.split(sizes), strict=True)
        pre, post, mixing = (part * scale + base for part, scale, base in terms)
        mixing = mixing.unflatten(1, (STREAMS, STREAMS)).softmax(2) + gates.eps
        # Sinkhorn iterations normalise the columns and the rows in turn. They start and end with the columns.
        for step in range(2 * gates.iterations - 1):
            mixing = mixing / (mixing.sum(1 + step % 2, keepdim=True) + gates.eps)
        x = ((pre.sigmoid() + gates.eps)[..., None] * streams.unflatten(1, (STREAMS, -1))).sum(1)
        return normalize(x, norm), torch.cat([2 * post.sigmoid(), mixing.flatten(1)], 1)

    def write_streams(self, streams: Tensor, update: Tensor, mix: Tensor) -> None:
        """Mixes the streams in place, and adds a sublayer's output to each, weighted by its post gate."""
        post = mix[:, :STREAMS]
        mixing = mix[:, STREAMS:].unflatten(1, (STREAMS, STREAMS))
        mixed = post[..., None] * update[:, None] + mixing.mT @ streams.unflatten(1, (STREAMS, -1))
        streams.copy_(mixed.flatten(1))

    def merge_streams(self, streams: Tensor, norm: Norm) -> Tensor:
        """Returns RMSNorm of the streams' mean: [rows, 4 * hidden] -> [rows, hidden]."""
        return normalize(streams.unflatten(1, (STREAMS, -1)).mean(1), norm)


def rotate_heads(x: Tensor, angles: Tensor, dim: int) -> None:
    cos, sin = angles[:, None].chunk(2, -1)
    rotary_part = x.unflatten(1, (x.shape[1] // dim, dim))[..., : angles.shape[1]]
    a, b = rotary_part.chunk(2, -1)
    rotary_part.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def normalize(x: Tensor, norm: Norm) -> Tensor:
    return norm.weight * (x * inverse_rms(x, norm.eps))


def normalize_heads(x: Tensor, norm: Norm) -> Tensor:
    return normalize(x.unflatten(1, (-1, len(norm.weight))), norm).flatten(1)
