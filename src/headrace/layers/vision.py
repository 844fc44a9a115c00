"""The vision transformer (ViT) that all vision towers share. It encodes an image a chunk of patches at a time.

It runs on the same ops as the language model, so the number of threads changes no bit of an image's embeddings.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.multimodal import ImageInput
from headrace.core.sizes import round_up
from headrace.core.state import PerToken, StateLayout
from headrace.layers.build_context import BuildContext, nth_range
from headrace.ops.batch import Batch, single_span_batch
from headrace.ops.matrix import STRIP
from headrace.ops.types import Activation, Norm
from headrace.weights.checkpoint import WeightSlice

CHUNK_PATCHES = 256

# Adds its second argument to its first, the residual, in place, and returns the norm of the sum.
AddNorm = Callable[[Tensor, Tensor], Tensor]


class Linear:
    """A linear layer with an optional bias, made from all the rows of a checkpoint's matrix or from `rows`.

    A convolution's kernel is flattened to a matrix, whose columns are padded with zeros to a multiple of 16.
    """

    def __init__(self, ctx: BuildContext, name: str, rows: range | None = None, float32: bool = False) -> None:
        self.ops = ctx.ops
        weights = ctx.weights
        stored = weights.resolve(f"{name}.weight")
        rows = rows or stored.rows
        self.in_features = round_up(len(stored.columns), STRIP)
        weight_slice = WeightSlice(f"{name}.weight", rows, range(self.in_features))
        self.weight = weights.matrix(f"{name}.{rows.start}", weight_slice, float32=float32)
        self.bias: Tensor | None = None
        if weights.has_tensor(f"{name}.bias"):
            self.bias = weights.floats(f"{name}.bias")[rows.start : rows.stop]

    def __call__(self, x: Tensor, activation: Activation = Activation.NONE) -> Tensor:
        """The activation is fused with adding the bias, so only a layer with a bias can take one."""
        y = self.ops.linear(x, self.weight)
        if self.bias is None:
            return y
        return self.ops.activate(y, self.bias, activation)


def split_qkv(ctx: BuildContext, name: str, hidden_size: int) -> tuple[Linear, Linear, Linear]:
    """Loads a fused [3 * hidden, hidden] projection as separate ones for queries, keys and values."""
    q_proj, k_proj, v_proj = (Linear(ctx, name, nth_range(index, hidden_size)) for index in range(3))
    return q_proj, k_proj, v_proj


def add_layer_norm(ctx: BuildContext, name: str, eps: float) -> AddNorm:
    norm = ctx.norm(name, eps)
    bias = ctx.weights.floats(f"{name}.bias")
    return lambda residual, update: ctx.ops.add_layer_norm(residual, update, norm, bias)


def add_rms_norm(ctx: BuildContext, name: str, eps: float) -> AddNorm:
    norm = ctx.norm(name, eps)
    return lambda residual, update: ctx.ops.add_rms_norm(residual, update, norm)


@dataclass(frozen=True, kw_only=True)
class VisionLayer:
    """The weights of one pre-norm encoder layer. `q_norm` and `k_norm` are applied to each head."""

    norm1: AddNorm
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear
    norm2: AddNorm
    mlp: Callable[[Tensor], Tensor]
    q_norm: Norm | None = None
    k_norm: Norm | None = None


class VisionTransformer:
    """Embeds an image's patches and runs bidirectional attention over them.

    The tower later merges each square of `merge_size` x `merge_size` patches into one token.
    """

    def __init__(
        self,
        ctx: BuildContext,
        *,
        patch_embed: Linear,
        layers: Sequence[VisionLayer],
        final_norm: AddNorm,
        num_heads: int,
        merge_size: int,
    ) -> None:
        self.ops = ctx.ops
        self.patch_embed = patch_embed
        self.layers = layers
        self.num_heads = num_heads
        self.norms = [*(layer.norm1 for layer in layers), final_norm]

        hidden_size = patch_embed.weight.shape.rows
        self.head_dim = hidden_size // num_heads
        padded_head_dim = round_up(self.head_dim, STRIP)  # The attention op needs a multiple of 16.
        format = ctx.weights.dtype
        self.k_cache = PerToken("keys", num_heads, padded_head_dim, format)
        self.v_cache = PerToken("values", num_heads, padded_head_dim, format)

        patches_per_token = merge_size**2
        self.chunk_size = max(1, CHUNK_PATCHES // patches_per_token) * patches_per_token  # A chunk holds whole tokens.
        hidden_bytes = 2 * 4 * hidden_size  # A patch has its residual and the norm of that, in float32.
        kv_bytes = 2 * num_heads * padded_head_dim * format.bytes
        self.scratch_bytes_per_token = patches_per_token * (hidden_bytes + kv_bytes)

    def __call__(
        self,
        image: ImageInput,
        *,
        temporal_patch_size: int,
        position_embeddings: Tensor | None = None,
        cos_sin: Tensor | None = None,
    ) -> Generator[None, None, list[Tensor]]:
        """Returns the final hidden states of each chunk, [its patches, hidden].

        It yields after each chunk of each stage, so that the engine can run steps in between. `position_embeddings` is
        [patches, hidden], and `cos_sin` is RoPE's [patches, head_dim].
        """
        patches = image.patches.reshape(-1, *image.patches.shape[-3:])  # [patches, colours, frames, pixels]
        chunks = [slice(start, start + self.chunk_size) for start in range(0, len(patches), self.chunk_size)]
        # The layers take turns to use one KV cache, which is separate from the engine's block pool.
        layout = StateLayout([self.k_cache, self.v_cache])
        cache_batch = single_span_batch(layout, (0,), self.ops.device, room=len(patches))

        residuals = []
        normed = []
        for chunk in chunks:
            x = self.patch_embed(self._normalize_pixels(patches[chunk], image, temporal_patch_size))
            residual = torch.zeros_like(x) if position_embeddings is None else position_embeddings[chunk].clone()
            residuals.append(residual)
            normed.append(self.norms[0](residual, x))
            yield

        chunk_cos_sin = [None if cos_sin is None else cos_sin[chunk] for chunk in chunks]
        for layer, next_norm in zip(self.layers, self.norms[1:], strict=True):
            # Every patch attends to every other, so all keys and values are written before any query is run.
            for index, chunk in enumerate(chunks):
                x = normed[index]
                batch = _batch_at(cache_batch, start=chunk.start, num_rows=len(x))
                k = self._prepare_heads(layer.k_proj(x), layer.k_norm, chunk_cos_sin[index])
                self.ops.store_entries(k, self.k_cache, batch)
                v = self._prepare_heads(layer.v_proj(x), norm=None, cos_sin=None)
                self.ops.store_entries(v, self.v_cache, batch)
                yield
            for index, residual in enumerate(residuals):
                q = self._prepare_heads(layer.q_proj(normed[index]), layer.q_norm, chunk_cos_sin[index])
                y = self._attend(q, _batch_at(cache_batch, start=len(patches) - 1, num_rows=1))
                x = layer.norm2(residual, layer.o_proj(y))
                normed[index] = next_norm(residual, layer.mlp(x))
                yield
        return normed

    def rotary_cos_sin(self, image: ImageInput, rope_theta: float) -> Tensor:
        """Returns the cosines and then the sines of two-dimensional RoPE, [patches, head_dim].

        Half of a head's pairs of channels turn with the patch's row, and the other half with its column.
        """
        pairs_per_axis = self.head_dim // 4
        inv_freq = rope_theta ** (-np.arange(pairs_per_axis) / pairs_per_axis)
        rows, columns = patch_positions(image)
        angles = np.hstack([rows[:, None] * inv_freq, columns[:, None] * inv_freq])
        cos_sin = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        return torch.from_numpy(cos_sin).to(self.ops.device)

    def _normalize_pixels(self, patches: NDArray[np.uint8], image: ImageInput, temporal_patch_size: int) -> Tensor:
        """Maps bytes, [patches, colours, frames, pixels], to the input of `patch_embed`, [patches, in_features]."""
        mean = np.array(image.mean, np.float32)[:, None, None]
        std = np.array(image.deviation, np.float32)[:, None, None]
        values = (patches / np.float32(255) - mean) / std
        # A still image has one frame, which is repeated to fill all the frames of a patch.
        values = values.repeat(temporal_patch_size // patches.shape[2], 2)
        rows = values.reshape(len(patches), -1)
        padding = self.patch_embed.in_features - rows.shape[1]
        return torch.from_numpy(np.pad(rows, ((0, 0), (0, padding)))).to(self.ops.device)

    def _prepare_heads(self, x: Tensor, norm: Norm | None, cos_sin: Tensor | None) -> Tensor:
        """Norms and rotates each head of [patches, hidden], and pads it with zeros to the KV cache's width."""
        if norm:
            x = self.ops.rms_norm(x, norm)
        if cos_sin is not None:
            self.ops.rotate(x, cos_sin)
        padding = self.k_cache.width - self.head_dim
        if padding:
            x = F.pad(x.unflatten(1, (self.num_heads, -1)), (0, padding)).flatten(1)
        return x

    def _attend(self, q: Tensor, last_position: Batch) -> Tensor:
        """Runs bidirectional attention for `q`, [patches, heads * padded head_dim]. Returns [patches, hidden].

        The attention op is causal, and only its last position sees every key. So all the queries are passed as one row
        at that position, as if it were grouped-query attention with a query head for each patch and head.
        """
        num_patches = len(q)
        padded_head_dim = self.k_cache.width
        q = self._transpose_rows(q.reshape(-1, padded_head_dim), num_patches).view(1, -1)
        y = self.ops.attention(q, self.k_cache, self.v_cache, self.head_dim**-0.5, None, last_position)
        y = self._transpose_rows(y.reshape(-1, padded_head_dim), self.num_heads)  # [patches * heads, padded head_dim]
        return y[:, : self.head_dim].reshape(num_patches, -1)

    def _transpose_rows(self, x: Tensor, outer: int) -> Tensor:
        """Reorders the rows of [outer * inner, width] to [inner * outer, width]."""
        order = np.arange(len(x)).reshape(outer, -1).T.ravel()
        return self.ops.take_rows(x, order.tolist())


def patch_positions(image: ImageInput) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns each patch's row and its column in the image. The patches that merge into one token are consecutive."""
    token_row, token_column, inner_row, inner_column = np.indices(image.patches.shape[:4]).reshape(4, -1)
    merge_size = image.patches.shape[2]
    return token_row * merge_size + inner_row, token_column * merge_size + inner_column


def _batch_at(batch: Batch, start: int, num_rows: int) -> Batch:
    """Returns a batch over the same KV cache, whose rows are at the positions from `start` on."""
    span = replace(batch.spans[0], start=start, tokens=(0,) * num_rows)
    return batch.tables.fill([span], batch.pool)
