"""Llama, and the families that differ from it only in details: SmolLM2, Qwen2 and dense Qwen3."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from headrace.layers.attention import Attention
from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer, Sublayer
from headrace.layers.mlp import MLP
from headrace.layers.rotary import RotaryEmbedding
from headrace.models.base import ModelFamily
from headrace.models.decoder import DecoderModel
from headrace.models.multimodal import VisionTower
from headrace.models.rope import RopeModelConfig
from headrace.weights.schema import Schema, Tensors, TensorSpec, mlp_specs, weight_specs, with_prefix

# Takes the context of a layer's `mlp`, and the layer's index.
BuildMLP = Callable[[BuildContext, int], Sublayer]


class LlamaConfig(RopeModelConfig):
    rope_types_without_identity: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3")
    has_qkv_bias: ClassVar[bool] = False
    has_qk_norm: ClassVar[bool] = False

    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_dim(self) -> int:
        return self.head_size

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size == 0 or self.head_size % 2:
            raise ValueError("head_dim must be even")
        return self


class Qwen2Config(LlamaConfig):
    has_qkv_bias = True
    supports_int8_kv_cache = False  # A key's large bias would decide its scale, and leave few bits for the rest.

    use_sliding_window: Literal[False] = False


class Qwen3Config(LlamaConfig):
    has_qk_norm = True

    head_dim: PositiveInt = 128
    use_sliding_window: Literal[False] = False


def schema(config: LlamaConfig, prefix: str = "model") -> Schema:
    """Lists the checkpoint's tensors. `prefix` is the name of the language model among transformers' modules."""
    mlp = with_prefix("mlp", mlp_specs(config.hidden_size, config.intermediate_size))
    return schema_with_mlps(config, [mlp] * config.num_hidden_layers, prefix)


def schema_with_mlps(config: LlamaConfig, mlps: Sequence[Tensors], prefix: str = "model") -> Schema:
    """Lists the tensors of a model that has Llama's attention and norms. `mlps` has each layer's other tensors."""
    hidden_size = config.hidden_size
    q_size = config.num_attention_heads * config.head_size
    kv_size = config.num_kv_heads * config.head_size
    layer = weight_specs(
        {
            "input_layernorm": (hidden_size,),
            "self_attn.q_proj": (q_size, hidden_size),
            "self_attn.k_proj": (kv_size, hidden_size),
            "self_attn.v_proj": (kv_size, hidden_size),
            "self_attn.o_proj": (hidden_size, q_size),
            "post_attention_layernorm": (hidden_size,),
        }
    )
    extras: Tensors = {}
    if config.has_qk_norm:
        extras["self_attn.q_norm.weight"] = TensorSpec((config.head_size,))
        extras["self_attn.k_norm.weight"] = TensorSpec((config.head_size,))
    if config.has_qkv_bias:
        extras["self_attn.q_proj.bias"] = TensorSpec((q_size,))
        extras["self_attn.k_proj.bias"] = TensorSpec((kv_size,))
        extras["self_attn.v_proj.bias"] = TensorSpec((kv_size,))

    tensors = {f"{prefix}.embed_tokens.weight": TensorSpec((config.vocab_size, hidden_size))}
    for index, mlp in enumerate(mlps):
        tensors |= with_prefix(f"{prefix}.layers.{index}", layer | mlp | extras)
    tensors[f"{prefix}.norm.weight"] = TensorSpec((hidden_size,))
    tensors["lm_head.weight"] = TensorSpec((config.vocab_size, hidden_size))
    return Schema(tensors, ignored_suffixes=("rotary_emb.inv_freq",), tied=config.tied_tensors(prefix))


def build(
    config: LlamaConfig,
    ctx: BuildContext,
    prefix: str = "model",
    vision_tower: VisionTower | None = None,
    build_mlp: BuildMLP = lambda ctx, layer: MLP(ctx),
) -> DecoderModel:
    model_ctx = ctx.child(prefix)
    embed_tokens = model_ctx.embed_tokens()
    inv_freq, attention_factor = config.rope_frequencies()
    rotary_emb = RotaryEmbedding(model_ctx, inv_freq, attention_factor)
    layers = [
        _decoder_layer(config, model_ctx.child(f"layers.{index}"), index, rotary_emb, build_mlp)
        for index in ctx.stage.layers(config.num_hidden_layers)
    ]
    return DecoderModel(
        ops=ctx.ops,
        stage=ctx.stage,
        embed_tokens=embed_tokens,
        rotary_emb=rotary_emb,
        layers=layers,
        lm_head=ctx.lm_head(),
        norm=model_ctx.norm("norm", config.rms_norm_eps),
        vision_tower=vision_tower,
    )


def _decoder_layer(
    config: LlamaConfig, ctx: BuildContext, index: int, rotary_emb: RotaryEmbedding, build_mlp: BuildMLP
) -> DecoderLayer:
    eps = config.rms_norm_eps
    attention_ctx = ctx.child("self_attn")
    self_attn = Attention(
        attention_ctx,
        rotary_emb,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_kv_heads,
        head_dim=config.head_size,
        qkv_bias=config.has_qkv_bias,
        q_norm=attention_ctx.norm("q_norm", eps) if config.has_qk_norm else None,
        k_norm=attention_ctx.norm("k_norm", eps) if config.has_qk_norm else None,
    )
    return DecoderLayer(
        ctx.ops,
        input_layernorm=ctx.norm("input_layernorm", eps),
        self_attn=self_attn,
        post_attention_layernorm=ctx.norm("post_attention_layernorm", eps),
        mlp=build_mlp(ctx.child("mlp"), index),
    )


LLAMA = ModelFamily(LlamaConfig.model_validate, schema, build)
QWEN2 = ModelFamily(Qwen2Config.model_validate, schema, build)
QWEN3 = ModelFamily(Qwen3Config.model_validate, schema, build)
