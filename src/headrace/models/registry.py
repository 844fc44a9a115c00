"""From a config.json to its family."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.files import read_json
from headrace.layers.build_context import BuildContext
from headrace.models import llama
from headrace.models.base import Family, Model, ModelConfig
from headrace.models.glm5_next import model as glm5_next
from headrace.models.idefics3 import model as idefics3
from headrace.models.multimodal import MultimodalProcessor, VisionTower
from headrace.models.qwen3_5 import model as qwen3_5
from headrace.weights.quantization_config import fp8_block
from headrace.weights.schema import Schema

FAMILIES: dict[str, Family[Any]] = {
    "glm5_next": glm5_next.FAMILY,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_moe": qwen3_5.MOE,
    "qwen3_5_text": qwen3_5.DENSE_TEXT,
    "qwen3_5_moe_text": qwen3_5.MOE_TEXT,
    "qwen3": llama.QWEN3,
    "qwen2": llama.QWEN2,
    "llama": llama.LLAMA,
    "idefics3": idefics3.FAMILY,
}


@dataclass(frozen=True)
class Architecture:
    """All that is known of a model without its weights."""

    family: Family[Any]
    config: ModelConfig
    schema: Schema
    fp8_block: tuple[int, int] | None
    fields: dict[str, Any]  # All of config.json, as it was read.

    @staticmethod
    def read(folder: Path) -> "Architecture":
        path = folder / "config.json"
        fields = read_json(path)
        kind = fields.get("model_type")
        if not isinstance(kind, str) or kind not in FAMILIES:
            raise LoadError(f"{path} has the model_type {kind!r}; Headrace runs {', '.join(FAMILIES)}")
        family = FAMILIES[kind]
        try:
            config = family.parse(fields)
        except ValidationError as error:
            raise LoadError(f"{path} is not a {kind} that Headrace runs: {describe_validation_error(error)}") from error
        return Architecture(family, config, family.schema(config), fp8_block(fields), fields)

    def multimodal_processor(self, folder: Path) -> MultimodalProcessor | None:
        has_tower = getattr(self.config, "vision", None) is not None
        return self.family.sight(self.config, folder) if self.family.sight and has_tower else None

    def tower(self, kit: BuildContext) -> VisionTower | None:
        return self.family.tower(self.config, kit) if self.family.tower else None

    def build(self, kit: BuildContext) -> Model:
        return self.family.build(self.config, kit)
