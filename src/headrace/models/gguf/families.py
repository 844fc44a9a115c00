"""Finds a GGUF file's family, and turns the file into a config.json and a checkpoint."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.models.gguf import glm5_next, llama, qwen3_5, qwen3_next, qwen4_exp, vision
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap
from headrace.models.registry import Architecture
from headrace.weights.checkpoint import QuantizedCheckpoint
from headrace.weights.gguf.checkpoint import GgufCheckpoint
from headrace.weights.gguf.container import GgufFile

MapTensors = Callable[[Any, TensorMap], None]  # It takes the family's parsed configuration.


@dataclass(frozen=True)
class GgufTower:
    """The kind of mmproj file that goes with an architecture."""

    projector_types: tuple[str, ...]
    settings: Callable[[Metadata], vision.VisionSettings]
    map_tensors: MapTensors


@dataclass(frozen=True)
class GgufFamily:
    model_type: str
    config: Callable[[Metadata], Json]  # It returns the language model's fields of config.json.
    map_tensors: MapTensors
    tower: GgufTower | None = None


GLM_TOWER = GgufTower(("glm5v", "glm5next"), vision.glm_settings, vision.map_glm)
QWEN_TOWER = GgufTower(("qwen3vl_merger",), vision.qwen_settings, vision.map_qwen)
IDEFICS3_TOWER = GgufTower(("idefics3",), vision.idefics3_settings, vision.map_idefics3)

# The keys are the values of `general.architecture`.
FAMILIES = {
    "glm5-next": GgufFamily("glm5_next", glm5_next.config, glm5_next.map_tensors, GLM_TOWER),
    # Unsloth's files come from its fork of llama.cpp, which has the same layout under this name.
    "glm5next": GgufFamily("glm5_next", glm5_next.config, glm5_next.map_tensors, GLM_TOWER),
    "qwen4exp": GgufFamily("qwen4_exp", qwen4_exp.config, qwen4_exp.map_tensors, QWEN_TOWER),
    "qwen35": GgufFamily("qwen3_5", qwen3_5.dense_config, qwen3_5.map_tensors, QWEN_TOWER),
    "qwen35moe": GgufFamily("qwen3_5_moe", qwen3_5.moe_config, qwen3_5.map_tensors, QWEN_TOWER),
    "qwen3next": GgufFamily("qwen3_next", qwen3_next.config, qwen3_next.map_tensors),
    "qwen3moe": GgufFamily("qwen3_moe", llama.qwen_moe_config, llama.map_qwen_moe),
    "qwen3": GgufFamily("qwen3", llama.dense_config, llama.map_qwen),
    "qwen2": GgufFamily("qwen2", llama.dense_config, llama.map_qwen),
    "llama": GgufFamily("llama", llama.dense_config, llama.map_llama, IDEFICS3_TOWER),
    "granitemoe": GgufFamily("granitemoe", llama.granite_config, llama.map_granite),
}
# The config.json of these types has the language model's fields in `text_config`.
NESTED_MODEL_TYPES = ("glm5_next", "qwen4_exp", "qwen3_5", "qwen3_5_moe", "idefics3")


def config_files(model: GgufFile, mmproj: GgufFile | None) -> dict[str, Any]:
    """Returns the contents of config.json and, with an mmproj, of processor_config.json, by their file names.

    It refuses a model that Headrace cannot run, or whose tensors do not match its metadata.
    """
    family, metadata = _find_family(model)
    text_config = family.config(metadata)
    config: Json = {"model_type": family.model_type}
    files = {"config.json": config}
    if mmproj:
        settings = _tower_settings(family, metadata, Metadata(mmproj, "clip."))
        config |= settings.config
        files["processor_config.json"] = settings.processor
    if config["model_type"] in NESTED_MODEL_TYPES:
        config["text_config"] = text_config
    else:
        config |= text_config
    open_checkpoint(Architecture.parse(config, model.paths[0]), model, mmproj)
    return files


def open_checkpoint(architecture: Architecture, model: GgufFile, mmproj: GgufFile | None) -> QuantizedCheckpoint:
    """`architecture` must be the one that `config_files` gave for the same files."""
    family, metadata = _find_family(model)
    stored = mmproj.tensors | model.tensors if mmproj else model.tensors
    tensors = TensorMap(architecture.schema, stored, metadata)
    family.map_tensors(architecture.config, tensors)
    if mmproj and family.tower:
        family.tower.map_tensors(architecture.config, tensors)
    return GgufCheckpoint(model.paths[0], stored, architecture.schema, tensors.sources, tensors.ignored)


def _find_family(model: GgufFile) -> tuple[GgufFamily, Metadata]:
    """Returns the model's family, and the metadata under its architecture's name."""
    general = Metadata(model, "general.")
    name = general.text("architecture")
    general.require("type", ["model"], "adapters or other files that are not models")
    if name not in FAMILIES:
        general.refuse(f"its architecture is {reprlib.repr(name)}, and Headrace runs {', '.join(FAMILIES)}")
    return FAMILIES[name], Metadata(model, f"{name}.")


def _tower_settings(family: GgufFamily, model: Metadata, mmproj: Metadata) -> vision.VisionSettings:
    """Refuses an mmproj that cannot be this model's."""
    model_name = model.file.paths[0].name
    projector_type = mmproj.text("projector_type")
    if family.tower is None or projector_type not in family.tower.projector_types:
        mmproj.refuse(f"its projector is {reprlib.repr(projector_type)}, which Headrace does not run with {model_name}")
    width = mmproj.integer("vision.projection_dim")
    hidden_size = model.integer("embedding_length")
    if width != hidden_size:
        mmproj.refuse(f"its embeddings have {width} values, and those of {model_name} have {hidden_size}")
    return family.tower.settings(mmproj)
