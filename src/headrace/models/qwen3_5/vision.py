"""The vision tower: learnt positions stretched to the picture, rotary ones in two axes, and a merging MLP."""

from collections.abc import Generator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.multimodal import ImageInput
from headrace.layers.build_context import BuildContext, channels
from headrace.layers.vision import Affine, PatchBlock, PatchTransformer, add_layer_norm, patch_places
from headrace.models.qwen3_5.config import VisionConfig
from headrace.ops.types import Activation

NORM_EPS = 1e-6  # fixed by the architecture


class QwenTower:
    def __init__(self, v: VisionConfig, kit: BuildContext) -> None:
        self.ops, self.config, self.patches_per_token = kit.ops, v, v.spatial_merge_size**2
        blocks = [_block(v, kit.at(f"blocks.{index}")) for index in range(v.depth)]
        embed, norm = Affine(kit, "patch_embed.proj", exact=True), add_layer_norm(kit, "merger.norm", NORM_EPS)
        self.patches = PatchTransformer(kit, embed, blocks, norm, v.num_heads, v.spatial_merge_size)
        self.scratch_bytes_per_token = (
            self.patches.scratch_bytes_per_token + 4 * self.patches_per_token * v.hidden_size
        )  # and positions
        self.positions = kit.weights.floats("pos_embed.weight").unflatten(0, (v.side, v.side))
        self.up, self.down = Affine(kit, "merger.linear_fc1"), Affine(kit, "merger.linear_fc2")

    def __call__(self, image: ImageInput) -> Generator[None, None, Tensor]:
        v, theta = self.config, self.config.rope_parameters.rope_theta
        angles = self.patches.axial_angles(image, theta)
        pieces = yield from self.patches(image, v.temporal_patch_size, self._stretched(image), angles)
        for index, x in enumerate(pieces):
            pieces[index] = self.down(self.up(x.view(-1, self.patches_per_token * v.hidden_size), Activation.GELU))
            yield
        return torch.cat([torch.cat(pieces), _places(*image.patches.shape[:2]).to(self.ops.device)], 1)

    def _stretched(self, image: ImageInput) -> Tensor:
        """Bilinear, with the corners aligned. It takes only elementwise steps, whose bits no thread count changes."""
        rows, columns = patch_places(image)
        grid = _resampled(_resampled(self.positions, rows.max() + 1).transpose(0, 1), columns.max() + 1)
        return grid[columns, rows]


def _resampled(x: Tensor, count: int) -> Tensor:
    """Along its first dimension."""
    places: NDArray[np.float64] = np.linspace(0, len(x) - 1, count)
    lower = places.astype(np.int64)
    share = torch.from_numpy(places - lower).float().to(x.device)[:, None, None]
    return x[lower] * (1 - share) + x[np.minimum(lower + 1, len(x) - 1)] * share


def _places(height: int, width: int) -> Tensor:
    """The PLACE_COLUMNS of a picture's tokens, which stand in rows and columns at one moment."""
    row, column = np.indices((height, width)).reshape(2, -1)
    advance = np.zeros_like(row)
    advance[-1] = max(height, width)
    return torch.from_numpy(np.stack([np.zeros_like(row), row, column, advance], 1)).float()


def _block(v: VisionConfig, kit: BuildContext) -> PatchBlock:
    query, key, value = (Affine(kit, "attn.qkv", channels(range(n, n + 1), v.hidden_size)) for n in range(3))
    first, second = (add_layer_norm(kit, name, NORM_EPS) for name in ("norm1", "norm2"))
    out, up, down = (Affine(kit, name) for name in ("attn.proj", "mlp.linear_fc1", "mlp.linear_fc2"))
    return PatchBlock(first, query, key, value, out, second, lambda x: down(up(x, Activation.TANH_GELU)))
