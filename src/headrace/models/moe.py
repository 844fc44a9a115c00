"""The fields of config.json that describe the experts in Qwen's families."""

from typing import Annotated, Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from headrace.models.base import MAX_EXPERTS, ModelConfig


class MoeConfig(ModelConfig):
    moe_intermediate_size: PositiveInt
    # transformers saves Qwen3 MoE's count under the second name.
    num_experts: Annotated[
        int, Field(gt=0, le=MAX_EXPERTS, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    ]
    num_experts_per_tok: PositiveInt

    @property
    def active_expert_fraction(self) -> float:
        return self.num_experts_per_tok / self.num_experts

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok must not exceed num_experts")
        return self


class MixedMoeConfig(MoeConfig):
    """The configuration of a family in which some layers may have a dense MLP, of `intermediate_size`."""

    intermediate_size: PositiveInt
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool = True

    def is_moe_layer(self, layer: int) -> bool:
        return layer not in (self.mlp_only_layers or []) and (layer + 1) % self.decoder_sparse_step == 0

    @model_validator(mode="after")
    def _check_router(self) -> Self:
        if not self.norm_topk_prob:
            raise ValueError("norm_topk_prob must be true, since Headrace's softmax is over the chosen experts only")
        return self
