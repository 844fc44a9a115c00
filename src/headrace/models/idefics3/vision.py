"""Idefics3's vision tower: SigLIP on one tile, and a connector that turns each square of patches into a token."""

from collections.abc import Generator

import torch
from torch import Tensor

from headrace.core.multimodal import ImageInput
from headrace.layers.build_context import BuildContext
from headrace.layers.vision import Linear, VisionLayer, VisionTransformer, add_layer_norm
from headrace.models.idefics3.config import Idefics3Config, SiglipConfig
from headrace.models.idefics3.tensors import CONNECTOR_NAME, VISION_PREFIX
from headrace.ops.types import Activation


class SiglipVisionTower:
    def __init__(self, config: Idefics3Config, ctx: BuildContext) -> None:
        vision = config.vision
        vision_ctx = ctx.child(VISION_PREFIX)
        merge_size = config.scale_factor
        layers = [
            _vision_layer(vision, vision_ctx.child(f"encoder.layers.{index}"))
            for index in range(vision.num_hidden_layers)
        ]
        self.transformer = VisionTransformer(
            vision_ctx,
            layers=layers,
            patch_embed=Linear(vision_ctx, "embeddings.patch_embedding", float32=True),
            final_norm=add_layer_norm(vision_ctx, "post_layernorm", vision.layer_norm_eps),
            num_heads=vision.num_attention_heads,
            merge_size=merge_size,
        )
        self.scratch_bytes_per_token = self.transformer.scratch_bytes_per_token
        self.patches_per_token = merge_size**2

        # The patches of one token are consecutive, so that merging them (the pixel shuffle) is only a wider view. The
        # checkpoint has their position embeddings row by row, so those are put in the same order.
        side = config.tokens_per_side
        stored = vision_ctx.weights.floats("embeddings.position_embedding.weight")  # [patches, hidden]
        self.position_embedding = stored.reshape(side, merge_size, side, merge_size, -1).transpose(1, 2).flatten(0, 3)
        self.modality_projection = Linear(ctx, CONNECTOR_NAME)

    def __call__(self, image: ImageInput) -> Generator[None, None, Tensor]:
        """Returns the tile's embeddings, [tokens, the language model's hidden size]."""
        chunks = yield from self.transformer(image, temporal_patch_size=1, position_embeddings=self.position_embedding)
        return self.modality_projection(torch.cat(chunks).view(image.tokens, -1))


def _vision_layer(config: SiglipConfig, ctx: BuildContext) -> VisionLayer:
    q_proj, k_proj, v_proj, o_proj = (Linear(ctx, f"self_attn.{x}_proj") for x in ("q", "k", "v", "out"))
    norm1 = add_layer_norm(ctx, "layer_norm1", config.layer_norm_eps)
    norm2 = add_layer_norm(ctx, "layer_norm2", config.layer_norm_eps)
    fc1 = Linear(ctx, "mlp.fc1")
    fc2 = Linear(ctx, "mlp.fc2")
    return VisionLayer(
        norm1=norm1,
        q_proj=q_proj,
        k_proj=k_proj,
        v_proj=v_proj,
        o_proj=o_proj,
        norm2=norm2,
        mlp=lambda x: fc2(fc1(x, Activation.TANH_GELU)),
    )
