"""The vision tower: SigLIP on one tile with learnt positions, whose patches are then merged in squares."""

from collections.abc import Generator

import torch
from torch import Tensor

from headrace.core.multimodal import ImageInput
from headrace.layers.build_context import BuildContext
from headrace.layers.vision import Affine, PatchBlock, PatchTransformer, add_layer_norm
from headrace.models.idefics3.config import Idefics3Config, SiglipConfig
from headrace.models.idefics3.tensors import PROJECTION, VISION
from headrace.ops.types import Activation


class SiglipTower:
    def __init__(self, c: Idefics3Config, kit: BuildContext) -> None:
        v, own, merge = c.vision, kit.at(VISION), c.scale_factor
        blocks = [_block(v, own.at(f"encoder.layers.{index}")) for index in range(v.num_hidden_layers)]
        embed = Affine(own, "embeddings.patch_embedding", exact=True)
        norm = add_layer_norm(own, "post_layernorm", v.layer_norm_eps)
        self.patches = PatchTransformer(own, embed, blocks, norm, v.num_attention_heads, merge)
        self.scratch_bytes_per_token, self.patches_per_token = self.patches.scratch_bytes_per_token, merge**2
        # Patches come square by square, so that merging them is only a wider view. Their positions must follow.
        side, positions = (
            v.image_size // v.patch_size // merge,
            own.weights.floats("embeddings.position_embedding.weight"),
        )
        self.positions = positions.reshape(side, merge, side, merge, -1).transpose(1, 2).flatten(0, 3)
        self.project = Affine(kit, PROJECTION)

    def __call__(self, image: ImageInput) -> Generator[None, None, Tensor]:
        pieces = yield from self.patches(image, 1, self.positions, None)
        return self.project(torch.cat(pieces).view(image.tokens, -1))


def _block(v: SiglipConfig, kit: BuildContext) -> PatchBlock:
    query, key, value, out = (Affine(kit, f"self_attn.{x}_proj") for x in ("q", "k", "v", "out"))
    first, second = (add_layer_norm(kit, f"layer_norm{number}", v.layer_norm_eps) for number in (1, 2))
    up, down = Affine(kit, "mlp.fc1"), Affine(kit, "mlp.fc2")
    return PatchBlock(first, query, key, value, out, second, lambda x: down(up(x, Activation.TANH_GELU)))
