"""Convert a small stand-in to GGUF without llama.cpp. benchmarks.gguf_conversion compares the two converters."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from headrace.models.registry import Architecture
from headrace.ops.gguf_matrix import SUPPORTED_TYPES, GgufType, block_size
from headrace.weights.folder import ModelFolder
from headrace.weights.safetensors_checkpoint import SafetensorsCheckpoint
from headrace.weights.shards import list_tensors
from standins import gguf_blocks, gguf_metadata, gguf_tensors
from standins.gguf_tensors import Tensors
from standins.release import Json

Types = GgufType | Callable[[str], GgufType]  # One type for every matrix, or a function of its name in the file.

# The values of `general.architecture` that differ from the `model_type`.
ARCHITECTURES = {
    "glm5_next": "glm5-next",
    "qwen4_exp": "qwen4exp",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_next": "qwen3next",
    "qwen3_moe": "qwen3moe",
    "idefics3": "llama",
}
TOWER_PREFIXES = ("model.visual.", "model.vision_model.", "model.connector.")
# As in llama.cpp's files, matrices whose names contain these are always F32.
FLOAT32_NAMES = ("ffn_gate_inp", "_conv1d", "_fn.", "indexer_compressor", "indexer.proj", "position_embd")


@dataclass
class GgufContents:
    """What a GGUF file will hold. A test may change it before it writes it."""

    metadata: Json
    tensors: Tensors  # These are float32, by their names in the file.

    @staticmethod
    def of_model(folder: Path, mtp: bool = True) -> "GgufContents":
        architecture = Architecture.read(folder)
        config = architecture.config
        name = ARCHITECTURES.get(architecture.fields["model_type"], architecture.fields["model_type"])
        original = _read_tensors(folder, architecture, modules=(None, "MTP layer") if mtp else (None,), tower=False)
        if architecture.schema.tied:
            del original["lm_head.weight"]
        integers = {each: original.pop(each) for each in list(original) if not original[each].is_floating_point()}
        tensors = gguf_tensors.model_tensors(name, config, original)
        has_mtp = any(".nextn." in each for each in tensors)
        metadata = gguf_metadata.model_metadata(name, config, int(has_mtp)) | gguf_metadata.hash_metadata(integers)
        return GgufContents(metadata | gguf_metadata.tokenizer_metadata(folder, config), tensors)

    @staticmethod
    def of_mmproj(folder: Path) -> "GgufContents":
        architecture = Architecture.read(folder)
        original = _read_tensors(folder, architecture, modules=(None, "vision tower"), tower=True)
        metadata = gguf_metadata.mmproj_metadata(folder, architecture.config)
        return GgufContents(metadata, gguf_tensors.mmproj_tensors(original))

    def fuse_projections(self) -> None:
        """Does what the converter's --fuse-qkv and --fuse-gate-up-exps do."""
        gguf_tensors.fuse(self.tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
        gguf_tensors.fuse(self.tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"])

    def write(self, path: Path, types: Types = GgufType.F32, max_split_tensors: int = 0) -> Path:
        """Returns the path of the file, or with `max_split_tensors` that of the first split.

        A matrix whose width does not fit its type's blocks gets Q8_0, or else F16. Matrices of K-quants and I-quants
        get random weights, since the gguf package cannot quantise to those.
        """
        writer = start_writer(path, self.metadata, max_split_tensors)
        rng = np.random.default_rng(0)
        for name, values in self.tensors.items():
            stored_type = choose_type(name, tuple(values.shape), types)
            data = gguf_blocks.encode(values.contiguous().numpy(), stored_type, rng)
            writer.add_tensor(name, data, raw_dtype=stored_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def convert(folder: Path, path: Path, types: Types = GgufType.Q8_0, *, mmproj: bool = False) -> Path:
    """Writes the model to `path`. With `mmproj`, it writes the vision tower beside that, in F16."""
    if mmproj:
        GgufContents.of_mmproj(folder).write(path.with_name("mmproj-F16.gguf"), GgufType.F16)
    return GgufContents.of_model(folder).write(path, types)


def start_writer(path: Path, metadata: Json, max_split_tensors: int = 0) -> GGUFWriter:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = GGUFWriter(path, metadata["general.architecture"], split_max_tensors=max_split_tensors)
    for key, value in metadata.items():
        if key in gguf_metadata.HASH_KEYS.values():
            writer.add_key_value(key, value, GGUFValueType.ARRAY, GGUFValueType.UINT64)
        elif key != "general.architecture":
            is_unsigned = type(value) is int and value >= 0
            writer.add_key_value(key, value, GGUFValueType.UINT32 if is_unsigned else GGUFValueType.get_type(value))
    return writer


def _read_tensors(folder: Path, architecture: Architecture, modules: tuple[str | None, ...], tower: bool) -> Tensors:
    schema = architecture.schema
    checkpoint = SafetensorsCheckpoint(list_tensors(ModelFolder(folder).shards()), schema, architecture.fp8_block)
    tensors = {
        name: checkpoint.read(name, range(spec.shape[0]))
        for name, spec in schema.tensors.items()
        if name in checkpoint and spec.optional_module in modules and name.startswith(TOWER_PREFIXES) == tower
    }
    return {name: values.float() if values.is_floating_point() else values for name, values in tensors.items()}


def choose_type(name: str, shape: tuple[int, ...], types: Types) -> GgufType:
    if len(shape) == 1 or any(part in name for part in FLOAT32_NAMES):
        return GgufType.F32
    wanted = types if isinstance(types, GgufType) else types(name)
    return next(each for each in (wanted, GgufType.Q8_0, GgufType.F16) if shape[-1] % block_size(each) == 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", choices=[each.name for each in SUPPORTED_TYPES], default="Q8_0")
    parser.add_argument("--mmproj", action="store_true", help="also write the vision tower")
    arguments = parser.parse_args()
    print(convert(arguments.folder, arguments.out, GgufType[arguments.type], mmproj=arguments.mmproj))


if __name__ == "__main__":
    main()
