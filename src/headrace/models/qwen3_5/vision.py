"""Qwen3.5's vision tower: a ViT with interpolated position embeddings and two-dimensional RoPE, and an MLP merger."""

from collections.abc import Generator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.multimodal import ImageInput
from headrace.layers.build_context import BuildContext
from headrace.layers.vision import Linear, VisionLayer, VisionTransformer, add_layer_norm, patch_positions, split_qkv
from headrace.models.qwen3_5.config import QwenVisionConfig
from headrace.ops.types import Activation

NORM_EPS = 1e-6  # The architecture fixes this, and config.json has no field for it.


class QwenVisionTower:
    def __init__(self, config: QwenVisionConfig, ctx: BuildContext) -> None:
        self.ops = ctx.ops
        self.config = config
        self.transformer = VisionTransformer(
            ctx,
            layers=[_vision_layer(config, ctx.child(f"blocks.{index}")) for index in range(config.depth)],
            patch_embed=Linear(ctx, "patch_embed.proj", float32=True),
            final_norm=add_layer_norm(ctx, "merger.norm", NORM_EPS),
            num_heads=config.num_heads,
            merge_size=config.spatial_merge_size,
        )
        self.patches_per_token = config.spatial_merge_size**2
        position_embedding_bytes = 4 * self.patches_per_token * config.hidden_size
        self.scratch_bytes_per_token = self.transformer.scratch_bytes_per_token + position_embedding_bytes
        side = config.num_grid_per_side
        self.pos_embed = ctx.weights.floats("pos_embed.weight").unflatten(0, (side, side))  # [side, side, hidden]
        self.merger_fc1 = Linear(ctx, "merger.linear_fc1")
        self.merger_fc2 = Linear(ctx, "merger.linear_fc2")

    def __call__(self, image: ImageInput) -> Generator[None, None, Tensor]:
        """Returns the image's embeddings and their M-RoPE offsets, [tokens, out_hidden_size + MROPE_COLUMNS]."""
        config = self.config
        chunks = yield from self.transformer(
            image,
            temporal_patch_size=config.temporal_patch_size,
            cos_sin=self.transformer.rotary_cos_sin(image, config.rope_parameters.rope_theta),
            position_embeddings=self._interpolate_pos_embed(image),
        )
        for index, x in enumerate(chunks):
            x = x.view(-1, self.patches_per_token * config.hidden_size)  # Each row is now one token.
            chunks[index] = self.merger_fc2(self.merger_fc1(x, Activation.GELU))
            yield
        grid_height, grid_width = image.patches.shape[:2]
        offsets = _mrope_offsets(grid_height, grid_width).to(self.ops.device)
        return torch.cat([torch.cat(chunks), offsets], 1)

    def _interpolate_pos_embed(self, image: ImageInput) -> Tensor:
        """Stretches the learnt grid over the image, bilinearly and with corners aligned. Returns [patches, hidden].

        It uses only elementwise operations, whose bits do not depend on the number of threads.
        """
        rows, columns = patch_positions(image)
        grid = _interpolate(self.pos_embed, rows.max() + 1)  # [rows, side, hidden]
        grid = _interpolate(grid.transpose(0, 1), columns.max() + 1)  # [columns, rows, hidden]
        return grid[columns, rows]


def _interpolate(x: Tensor, size: int) -> Tensor:
    """Resizes the first of a tensor's three dimensions to `size`, by linear interpolation."""
    positions: NDArray[np.float64] = np.linspace(0, len(x) - 1, size)
    lower = positions.astype(np.int64)
    upper = np.minimum(lower + 1, len(x) - 1)
    fraction = torch.from_numpy(positions - lower).float().to(x.device)[:, None, None]
    return x[lower] * (1 - fraction) + x[upper] * fraction


def _mrope_offsets(grid_height: int, grid_width: int) -> Tensor:
    """Returns [tokens, MROPE_COLUMNS]: each token's offsets in time, height and width, and its advance.

    The advance is how far a token moves the position counter. Only the last one does, by the image's longer side.
    """
    row, column = np.indices((grid_height, grid_width)).reshape(2, -1)
    time = np.zeros_like(row)
    advance = np.zeros_like(row)
    advance[-1] = max(grid_height, grid_width)
    return torch.from_numpy(np.stack([time, row, column, advance], 1)).float()


def _vision_layer(config: QwenVisionConfig, ctx: BuildContext) -> VisionLayer:
    q_proj, k_proj, v_proj = split_qkv(ctx, "attn.qkv", config.hidden_size)
    norm1 = add_layer_norm(ctx, "norm1", NORM_EPS)
    norm2 = add_layer_norm(ctx, "norm2", NORM_EPS)
    o_proj = Linear(ctx, "attn.proj")
    fc1 = Linear(ctx, "mlp.linear_fc1")
    fc2 = Linear(ctx, "mlp.linear_fc2")
    return VisionLayer(
        norm1=norm1,
        q_proj=q_proj,
        k_proj=k_proj,
        v_proj=v_proj,
        o_proj=o_proj,
        norm2=norm2,
        mlp=lambda x: fc2(fc1(x, Activation.TANH_GELU)),
    )
