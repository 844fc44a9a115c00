"""GLM's vision tower: a ViT with two-dimensional RoPE, and a merger that turns each square of patches into a token."""

from collections.abc import Callable, Generator

import torch
from torch import Tensor

from headrace.core.multimodal import ImageInput
from headrace.layers.build_context import BuildContext
from headrace.layers.vision import Linear, VisionLayer, VisionTransformer, add_layer_norm, add_rms_norm, split_qkv
from headrace.models.glm5_next.config import GlmVisionConfig
from headrace.ops.types import Activation

MERGER_NORM_EPS = 1e-5  # This is the default of torch's LayerNorm. It is not the configuration's rms_norm_eps.


class GlmVisionTower:
    def __init__(self, config: GlmVisionConfig, ctx: BuildContext) -> None:
        self.ops = ctx.ops
        self.config = config
        self.transformer = VisionTransformer(
            ctx,
            layers=[_vision_layer(config, ctx.child(f"blocks.{index}")) for index in range(config.depth)],
            patch_embed=Linear(ctx, "patch_embed.proj", float32=True),
            final_norm=add_rms_norm(ctx, "post_layernorm", config.rms_norm_eps),
            num_heads=config.num_heads,
            merge_size=config.spatial_merge_size,
        )
        self.scratch_bytes_per_token = self.transformer.scratch_bytes_per_token
        self.patches_per_token = config.spatial_merge_size**2
        self.downsample = Linear(ctx, "downsample")
        self.merger_proj = Linear(ctx, "merger.proj")
        self.merger_norm = add_layer_norm(ctx, "merger.post_projection_norm", MERGER_NORM_EPS)
        self.merger_mlp = _swiglu_mlp(ctx.child("merger"), config.swiglu_limit)

    def __call__(self, image: ImageInput) -> Generator[None, None, Tensor]:
        """Returns the image's embeddings, [tokens, out_hidden_size]."""
        config = self.config
        cos_sin = self.transformer.rotary_cos_sin(image, config.rope_parameters.rope_theta)
        chunks = yield from self.transformer(image, temporal_patch_size=config.temporal_patch_size, cos_sin=cos_sin)
        for index, x in enumerate(chunks):
            # `downsample` is a convolution, whose kernel is indexed first by channel and then by patch.
            x = x.view(-1, self.patches_per_token, config.hidden_size).mT.flatten(1)  # [tokens, hidden * patches]
            x = self.merger_proj(self.downsample(x))  # [tokens, out_hidden_size]
            # The ops fuse a norm with a residual and an activation with a bias. Here, both of those are zero.
            x = self.merger_norm(torch.zeros_like(x), x)
            x = self.ops.activate(x, x.new_zeros(x.shape[1]), Activation.GELU)
            chunks[index] = self.merger_mlp(x)
            yield
        return torch.cat(chunks)


def _vision_layer(config: GlmVisionConfig, ctx: BuildContext) -> VisionLayer:
    eps = config.rms_norm_eps
    q_proj, k_proj, v_proj = split_qkv(ctx, "attn.qkv", config.hidden_size)
    return VisionLayer(
        q_proj=q_proj,
        k_proj=k_proj,
        v_proj=v_proj,
        norm1=add_rms_norm(ctx, "norm1", eps),
        norm2=add_rms_norm(ctx, "norm2", eps),
        mlp=_swiglu_mlp(ctx.child("mlp"), config.swiglu_limit),
        o_proj=Linear(ctx, "attn.proj"),
        q_norm=ctx.norm("attn.q_norm", eps),
        k_norm=ctx.norm("attn.k_norm", eps),
    )


def _swiglu_mlp(ctx: BuildContext, swiglu_limit: float) -> Callable[[Tensor], Tensor]:
    gate_proj = Linear(ctx, "gate_proj")
    up_proj = Linear(ctx, "up_proj")
    down_proj = Linear(ctx, "down_proj")
    return lambda x: down_proj(ctx.ops.gate(gate_proj(x), up_proj(x), swiglu_limit))
