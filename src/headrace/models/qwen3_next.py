"""Qwen3-Next and Qwen3-Coder-Next. They are Qwen3.5 with experts, but with plain RoPE and interleaved projections."""

from typing import Any, Self

from headrace.models.base import ModelFamily
from headrace.models.moe import MixedMoeConfig
from headrace.models.qwen3_5.config import QwenMoeConfig
from headrace.models.qwen3_5.model import build
from headrace.models.qwen3_5.tensors import schema


class Qwen3NextConfig(MixedMoeConfig, QwenMoeConfig):
    has_multimodal_form = False
    has_interleaved_projections = True

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """The releases have RoPE's settings at the top level, where transformers 4 kept them."""
        fields = dict(fields)
        rope = fields.get("rope_parameters") or fields.pop("rope_scaling", None) or {}
        if isinstance(rope, dict):
            rope = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields} | rope
        return cls.parse_text_only(fields | {"rope_parameters": rope})

    def dense_mlp_size(self, layer: int) -> int | None:
        return None if self.is_moe_layer(layer) else self.intermediate_size


FAMILY: ModelFamily[Qwen3NextConfig] = ModelFamily(Qwen3NextConfig.parse, schema, build)
