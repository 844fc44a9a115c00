"""The model registry, which finds a model's family from the `model_type` in its config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.files import read_json
from headrace.layers.build_context import BuildContext
from headrace.models import granitemoe, llama, qwen3_moe, qwen3_next
from headrace.models.base import Model, ModelConfig, ModelFamily
from headrace.models.glm5_next import model as glm5_next
from headrace.models.idefics3 import model as idefics3
from headrace.models.multimodal import MultimodalProcessor, VisionTower
from headrace.models.qwen3_5 import model as qwen3_5
from headrace.models.qwen4_exp import model as qwen4_exp
from headrace.weights.quantization_config import read_fp8_block
from headrace.weights.schema import Schema

FAMILIES: dict[str, ModelFamily[Any]] = {
    "glm5_next": glm5_next.FAMILY,
    "qwen4_exp": qwen4_exp.FAMILY,
    "qwen4_exp_text": qwen4_exp.TEXT,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_moe": qwen3_5.MOE,
    "qwen3_5_text": qwen3_5.DENSE_TEXT,
    "qwen3_5_moe_text": qwen3_5.MOE_TEXT,
    "qwen3_next": qwen3_next.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3": llama.QWEN3,
    "qwen2": llama.QWEN2,
    "llama": llama.LLAMA,
    "granitemoe": granitemoe.FAMILY,
    "idefics3": idefics3.FAMILY,
}


@dataclass(frozen=True)
class Architecture:
    """Everything that config.json says about a model. Reading it needs no weights."""

    family: ModelFamily[Any]
    config: ModelConfig
    schema: Schema
    fp8_block: tuple[int, int] | None  # The rows and columns that share a scale, in a block-FP8 checkpoint.
    fields: dict[str, Any]  # All of config.json, as it was read.

    @staticmethod
    def read(folder: Path) -> "Architecture":
        path = folder / "config.json"
        return Architecture.parse(read_json(path), path)

    @staticmethod
    def parse(fields: dict[str, Any], path: Path) -> "Architecture":
        """`path` is the file that the fields came from, which errors name."""
        model_type = fields.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise LoadError(f"{path} has the model_type {model_type!r}; Headrace runs {', '.join(FAMILIES)}")
        family = FAMILIES[model_type]
        try:
            config = family.parse_config(fields).standardized()
        except ValidationError as error:
            cause = describe_validation_error(error)
            raise LoadError(f"{path} is not a {model_type} that Headrace runs: {cause}") from error
        return Architecture(family, config, family.schema(config), read_fp8_block(fields), fields)

    def multimodal_processor(self, folder: Path) -> MultimodalProcessor | None:
        """Reads the processor's files from the model's folder. Returns None for a model that takes only text."""
        has_vision_config = getattr(self.config, "vision", None) is not None
        if self.family.multimodal_processor is None or not has_vision_config:
            return None
        return self.family.multimodal_processor(self.config, folder)

    def build_vision_tower(self, ctx: BuildContext) -> VisionTower | None:
        """Builds the vision tower without the language model, as an encode worker needs."""
        if self.family.build_vision_tower is None:
            return None
        return self.family.build_vision_tower(self.config, ctx)

    def build(self, ctx: BuildContext) -> Model:
        return self.family.build(self.config, ctx)
