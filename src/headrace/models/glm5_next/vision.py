"""The vision tower: a transformer with rotary positions in two axes, whose patches are then merged in squares."""

from collections.abc import Callable, Generator

import torch
from torch import Tensor

from headrace.core.multimodal import ImageInput
from headrace.layers.build_context import BuildContext, channels
from headrace.layers.vision import Affine, PatchBlock, PatchTransformer, add_layer_norm, add_rms_norm
from headrace.models.glm5_next.config import VisionConfig
from headrace.ops.types import Activation

MERGER_NORM_EPS = 1e-5  # torch's default, and not the configuration's rms_norm_eps


class GlmTower:
    def __init__(self, v: VisionConfig, kit: BuildContext) -> None:
        self.ops, self.config = kit.ops, v
        blocks = [_block(v, kit.at(f"blocks.{index}")) for index in range(v.depth)]
        embed, norm = Affine(kit, "patch_embed.proj", exact=True), add_rms_norm(kit, "post_layernorm", v.rms_norm_eps)
        self.patches = PatchTransformer(kit, embed, blocks, norm, v.num_heads, v.spatial_merge_size)
        self.scratch_bytes_per_token, self.patches_per_token = (
            self.patches.scratch_bytes_per_token,
            v.spatial_merge_size**2,
        )
        self.downsample, self.project = Affine(kit, "downsample"), Affine(kit, "merger.proj")
        self.merger_norm = add_layer_norm(kit, "merger.post_projection_norm", MERGER_NORM_EPS)
        self.merger = _mlp(kit.at("merger"), v.swiglu_limit)

    def __call__(self, image: ImageInput) -> Generator[None, None, Tensor]:
        v, ops = self.config, self.ops
        angles = self.patches.axial_angles(image, v.rope_parameters.rope_theta)
        pieces = yield from self.patches(image, v.temporal_patch_size, None, angles)
        for index, x in enumerate(pieces):
            # The convolution's kernel has the channel outermost, and then the patch's place in its square.
            x = self.project(self.downsample(x.view(-1, v.spatial_merge_size**2, v.hidden_size).mT.flatten(1)))
            x = self.merger_norm(torch.zeros_like(x), x)
            pieces[index] = self.merger(ops.activate(x, x.new_zeros(x.shape[1]), Activation.GELU))
            yield
        return torch.cat(pieces)


def _block(v: VisionConfig, kit: BuildContext) -> PatchBlock:
    query, key, value = (Affine(kit, "attn.qkv", channels(range(n, n + 1), v.hidden_size)) for n in range(3))
    first, second = (add_rms_norm(kit, name, v.rms_norm_eps) for name in ("norm1", "norm2"))
    head_norms = (kit.norm(f"attn.{x}_norm", v.rms_norm_eps) for x in "qk")
    mlp = _mlp(kit.at("mlp"), v.swiglu_limit)
    return PatchBlock(first, query, key, value, Affine(kit, "attn.proj"), second, mlp, *head_norms)


def _mlp(kit: BuildContext, limit: float) -> Callable[[Tensor], Tensor]:
    gate, up, down = (Affine(kit, f"{name}_proj") for name in ("gate", "up", "down"))
    return lambda x: down(kit.ops.gate(gate(x), up(x), limit))
