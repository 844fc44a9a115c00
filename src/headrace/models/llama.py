"""Llama and its kin, such as SmolLM2."""

import math
from typing import Annotated, Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.kit import Kit
from headrace.layers.mlp import Mlp
from headrace.models.base import MAX_LAYERS, Family, TextConfig
from headrace.models.sight import Tower
from headrace.ops.batch import Batch
from headrace.weights.schema import Schema, TensorSpec


class Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class LlamaConfig(TextConfig):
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
    tensors = {f"{text}.embed_tokens.weight": TensorSpec((c.vocab_size, hidden))}
    for index in range(c.num_hidden_layers):
        tensors |= {f"{text}.layers.{index}.{name}.weight": TensorSpec(shape) for name, shape in layer.items()}
    tensors[f"{text}.norm.weight"] = TensorSpec((hidden,))
    tensors["lm_head.weight"] = TensorSpec((c.vocab_size, hidden), extra="head" if c.tie_word_embeddings else None)
    return Schema(tensors, ignored=("rotary_emb.inv_freq",))


class Layer:
    def __init__(self, c: LlamaConfig, kit: Kit) -> None:
        self.attention_norm = kit.norm("input_layernorm", c.rms_norm_eps)
        self.attention = Attention(kit.at("self_attn"), heads=c.num_attention_heads, key_heads=c.key_heads, dim=c.dim)
        self.mlp_norm = kit.norm("post_attention_layernorm", c.rms_norm_eps)
        self.mlp = Mlp(kit.at("mlp"))


class Llama:
    draft = None

    def __init__(self, c: LlamaConfig, kit: Kit, text: str = "model", tower: Tower | None = None) -> None:
        self.ops, self.tower = kit.ops, tower
        self.frequencies = c.frequencies().to(kit.ops.device)
        self.embedding = kit.weights.table(f"{text}.embed_tokens.weight")
        self.layers = [Layer(c, kit.at(f"{text}.layers.{index}")) for index in range(c.num_hidden_layers)]
        # Adding a sublayer's output is fused with the norm that follows it.
        self.norms_after = [layer.attention_norm for layer in self.layers[1:]] + [
            kit.norm(f"{text}.norm", c.rms_norm_eps)
        ]
        self.head = kit.head(f"{text}.embed_tokens.weight" if c.tie_word_embeddings else "lm_head.weight")

    def __call__(self, batch: Batch) -> Tensor:
        angles = self.ops.rotary_angles(self.frequencies, batch)
        residual = self.ops.embed(self.embedding, batch)
        x = self.ops.rms_norm(residual, self.layers[0].attention_norm)
        for layer, next_norm in zip(self.layers, self.norms_after, strict=True):
            x = self.ops.add_rms_norm(residual, layer.attention(x, angles, batch), layer.mlp_norm)
            x = self.ops.add_rms_norm(residual, layer.mlp(x, batch), next_norm)
        return x


FAMILY = Family(LlamaConfig.model_validate, schema, Llama)
