"""Llama and its kin: SmolLM2, Qwen2 and dense Qwen3."""

import math
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.mlp import Mlp
from headrace.layers.rotary import Rotary
from headrace.models.base import MAX_LAYERS, Family, ModelConfig
from headrace.models.decoder import Decoder
from headrace.models.multimodal import VisionTower
from headrace.weights.schema import Schema, TensorSpec, under


class Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class LlamaConfig(ModelConfig):
    has_biases: ClassVar[bool] = False  # of queries, keys and values
    has_head_norms: ClassVar[bool] = False

    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # transformers 5 writes the two fields above as this one
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.key_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.dim == 0 or self.dim % 2:
            raise ValueError("head_dim must be even")
        return self

    def frequencies(self) -> Tensor:
        rope = self.rope_scaling or self.rope_parameters or Rope.model_validate({})
        plain = 1.0 / (rope.rope_theta or self.rope_theta) ** (torch.arange(0, self.dim, 2).float() / self.dim)
        if rope.rope_type != "llama3":
            return plain / rope.factor if rope.rope_type == "linear" else plain
        # Waves that turn often within the original context keep their speed, and slow ones are stretched.
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        return torch.lerp(plain / rope.factor, plain, kept)


class Qwen2Config(LlamaConfig):
    has_biases = True
    supports_int8_kv_cache = False  # a key's bias would set its scale

    use_sliding_window: Literal[False] = False


class Qwen3Config(LlamaConfig):
    has_head_norms = True

    head_dim: PositiveInt = 128
    use_sliding_window: Literal[False] = False


def schema(c: LlamaConfig, text: str = "model") -> Schema:
    hidden, width, q, kv = c.hidden_size, c.intermediate_size, c.num_attention_heads * c.dim, c.key_heads * c.dim
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    layer |= {f"self_attn.{x}_norm": (c.dim,) for x in "qk" if c.has_head_norms}
    own = {f"{name}.weight": TensorSpec(shape) for name, shape in layer.items()}
    own |= {f"self_attn.{x}_proj.bias": TensorSpec((q if x == "q" else kv,)) for x in "qkv" if c.has_biases}
    tensors = {f"{text}.embed_tokens.weight": TensorSpec((c.vocab_size, hidden))}
    for index in range(c.num_hidden_layers):
        tensors |= under(f"{text}.layers.{index}", own)
    tensors[f"{text}.norm.weight"] = TensorSpec((hidden,))
    tensors["lm_head.weight"] = TensorSpec((c.vocab_size, hidden))
    return Schema(tensors, ignored=("rotary_emb.inv_freq",), tied=c.tied_tensors(text))


def build(c: LlamaConfig, kit: BuildContext, text: str = "model", tower: VisionTower | None = None) -> Decoder:
    own = kit.at(text)
    embedding, rotary = own.weights.table("embed_tokens.weight"), Rotary(kit, c.frequencies())
    blocks = [_block(c, own.at(f"layers.{index}"), rotary) for index in range(c.num_hidden_layers)]
    head = kit.head()
    return Decoder(kit.ops, embedding, rotary, blocks, own.norm("norm", c.rms_norm_eps), head, tower)


def _block(c: LlamaConfig, kit: BuildContext, rotary: Rotary) -> DecoderLayer:
    own, eps = kit.at("self_attn"), c.rms_norm_eps
    norms = (own.norm("q_norm", eps), own.norm("k_norm", eps)) if c.has_head_norms else None
    attention = Attention(
        own, rotary, heads=c.num_attention_heads, key_heads=c.key_heads, dim=c.dim, biased=c.has_biases, norms=norms
    )
    first, second = (kit.norm(f"{name}_layernorm", eps) for name in ("input", "post_attention"))
    return DecoderLayer(kit.ops, first, attention, second, Mlp(kit.at("mlp")))


LLAMA, QWEN2, QWEN3 = (Family(kind.model_validate, schema, build) for kind in (LlamaConfig, Qwen2Config, Qwen3Config))
