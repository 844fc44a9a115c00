"""The fields of GLM-5.3-Flash's config.json that decide the forward pass."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from headrace.core.state import PAGE_TOKENS
from headrace.models.base import MAX_EXPERTS, ModelConfig
from headrace.models.multimodal import DynamicResolutionVisionConfig

# The last three all mean sparse attention. The release and two versions of transformers each use a different one.
LayerType = Literal["linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"]
# The release nests these fields in `linear_attn_config`, and transformers has them at the top, under other names.
_LINEAR_FIELDS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


class GlmVisionConfig(DynamicResolutionVisionConfig):
    projection_intermediate_size: PositiveInt
    patch_size: PositiveInt = 14
    attention_bias: bool = True
    hidden_act: Literal["silu"] = "silu"
    swiglu_limit: PositiveFloat = 10.0
    rms_norm_eps: PositiveFloat = 1e-5


class GlmConfig(ModelConfig):
    """The sizes have no defaults, because the defaults of transformers' class differ from the release's values."""

    num_nextn_predict_layers: Literal[0, 1] = 1
    layer_types: list[LayerType]
    mlp_layer_types: list[Literal["dense", "sparse"]]
    indexer_types: list[Literal["full", "shared"]]
    rms_norm_eps: PositiveFloat
    hidden_act: Literal["silu"] = "silu"

    hc_mult: Literal[4] = 4
    hc_eps: PositiveFloat
    hc_sinkhorn_iters: Annotated[int, Field(gt=0, le=1000)]

    linear_num_heads: PositiveInt
    linear_head_dim: PositiveInt
    linear_conv_kernel_dim: Annotated[int, Field(ge=2)]
    linear_lower_bound: Annotated[float, Field(lt=0)]

    num_attention_heads: PositiveInt
    q_lora_rank: PositiveInt
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: Literal[0] = 0
    v_head_dim: PositiveInt
    attention_bias: Literal[False] = False

    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    index_topk: PositiveInt
    index_kpool: PositiveInt
    index_kpool_always_select_tail: Literal[True] = True

    intermediate_size: PositiveInt
    moe_intermediate_size: PositiveInt
    n_routed_experts: Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
    n_shared_experts: Annotated[NonNegativeInt, Field(le=MAX_EXPERTS)]
    num_experts_per_tok: PositiveInt
    n_group: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    norm_topk_prob: bool
    routed_scaling_factor: PositiveFloat
    swiglu_limit: PositiveFloat

    vision: GlmVisionConfig | None = None

    @staticmethod
    def parse(fields: dict[str, Any]) -> "GlmConfig":
        text_config = fields.get("text_config")
        merged = dict(text_config) if isinstance(text_config, dict) else {}
        linear_config = merged.get("linear_attn_config")
        if isinstance(linear_config, dict):
            for nested_name, flat_name in _LINEAR_FIELDS.items():
                if nested_name in linear_config:
                    merged[flat_name] = linear_config[nested_name]
        if "tie_word_embeddings" in fields:
            merged["tie_word_embeddings"] = fields["tie_word_embeddings"]
        merged["vision"] = fields.get("vision_config")
        return GlmConfig.model_validate(merged)

    @property
    def active_expert_fraction(self) -> float:
        return self.num_experts_per_tok / self.n_routed_experts

    def is_linear_attention(self, layer: int) -> bool:
        return self.layer_types[layer] == "linear_attention"

    def attention_multiplications(self, layer: int, context: int) -> int:
        if self.is_linear_attention(layer):
            return 0
        return self.num_attention_heads * min(context, self.index_topk) * 2 * self.kv_lora_rank

    def can_start_stage(self, layer: int) -> bool:
        """A sparse attention layer without an indexer must share a stage with the one whose selection it reuses."""
        later = (index for index in range(layer, self.num_hidden_layers) if not self.is_linear_attention(index))
        next_sparse = next(later, None)
        return next_sparse is None or self.indexer_types[next_sparse] == "full"

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("layer_types", "mlp_layer_types", "indexer_types"):
            if len(getattr(self, name)) != self.num_hidden_layers:
                raise ValueError(f"{name} must have an entry for each of the {self.num_hidden_layers} layers")
        sparse = [layer for layer in range(self.num_hidden_layers) if not self.is_linear_attention(layer)]
        if not sparse or self.indexer_types[sparse[0]] != "full":
            raise ValueError("there must be a sparse attention layer, and the first must have its own indexer")
        if PAGE_TOKENS % self.index_kpool or self.index_topk % self.index_kpool:
            raise ValueError(f"index_kpool must divide {PAGE_TOKENS} and index_topk")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok must not exceed n_routed_experts")
        if self.vision and self.vision.hidden_size % (16 * self.vision.num_heads):
            raise ValueError("the vision tower's heads must be a multiple of 16 wide")
        if self.vision and self.vision.out_hidden_size != self.hidden_size:
            raise ValueError("the vision tower's output must be as wide as hidden_size")
        return self
