"""Converts a small model of each family with llama.cpp's converter, and compares what Headrace reads with the original.

It also compares the files of `standins.gguf`, which the tests use, with the converter's. It fails if anything differs.
"""

import argparse
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import peer
from benchmarks.report import print_table
from headrace import LLM, SamplingParams
from headrace.models.gguf import config_files, open_checkpoint
from headrace.models.qwen4_exp.config import Qwen4ExpConfig
from headrace.models.registry import Architecture
from headrace.models.rope import RopeModelConfig
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.folder import ModelFolder
from headrace.weights.gguf.container import GgufFile
from headrace.weights.gguf.tensor import GgufTensor
from headrace.weights.safetensors_checkpoint import SafetensorsCheckpoint
from headrace.weights.shards import list_tensors
from standins import TOY, TOY_GGUF, small_models
from standins.gguf import GgufContents
from standins.media import data_url, encode_image

# These models are converted a second time, with the options that fuse projections.
FUSED = ("qwen4", "qwen3.5-moe", "qwen3-next", "qwen2", "llama3")
FUSING_OPTIONS = ["--fuse-qkv", "--fuse-gate-up-exps"]
# A file has these in another form. The frequencies and sizes that follow from them are compared instead.
DERIVED_FIELDS = {"rope_theta", "rope_parameters", "rope_freq_factors", "head_dim", "eos_token_id"}
DERIVED_FIELDS |= {"ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts"}
# The converter computes these tensors in float32, so they are only close: A_log is stored as -exp(A_log), for example.
COMPUTED_SUFFIXES = ("A_log", "rope_freqs.weight")
MAX_LOGPROB_ERROR = 1e-4
SCORED = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)


@dataclass(frozen=True)
class Conversion:
    folder: Path
    out: Path  # The folder of the converter's files.
    is_fused: bool = False

    @property
    def model(self) -> Path:
        return self.out / "model.gguf"

    @property
    def mmproj(self) -> Path | None:
        return self.out / "mmproj-model.gguf" if "vision_config" in Architecture.read(self.folder).fields else None

    def commands(self) -> list[list[str]]:
        common = [str(self.folder), "--outtype", "f32", "--outfile"]
        commands = [[*common, str(self.model), *(FUSING_OPTIONS if self.is_fused else [])]]
        if self.mmproj:
            commands.append([*common, str(self.mmproj), "--mmproj"])
        return commands


def run_converter(commands: list[list[str]]) -> None:
    """Runs all the conversions in one process, because the converter is slow to start."""
    lines = [
        "import logging",
        "logging.disable(logging.WARNING)",
        peer.CONVERT,  # This runs the first command.
        f"for sys.argv[1:] in {commands[1:]!r}:",
        "    convert_hf_to_gguf.main()",
    ]
    script = "\n".join(lines)
    peer.run(sys.executable, "-c", script, *commands[0])


def differences_from_original(folder: Path, model: GgufFile, mmproj: GgufFile | None) -> list[str]:
    """Returns the fields of the configuration, and the tensors, that do not read as they do in `folder`."""
    original = Architecture.read(folder)
    converted = Architecture.parse(config_files(model, mmproj)["config.json"], model.paths[0])
    differences = _differing_keys(_settings(original), _settings(converted))
    if differences:
        return differences

    original_checkpoint = SafetensorsCheckpoint(list_tensors(ModelFolder(folder).shards()), original.schema, None)
    expected = _read_all(original, original_checkpoint)
    actual = _read_all(converted, open_checkpoint(converted, model, mmproj))
    differences = sorted(expected.keys() ^ actual.keys())
    return differences or [name for name in expected if not _are_equal(name, actual[name], expected[name])]


def _read_all(architecture: Architecture, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """Joins the shards of an n-gram table, as the converter does."""
    parts: dict[str, list[torch.Tensor]] = {}
    for name, spec in architecture.schema.tensors.items():
        parts.setdefault(name.partition(".shard_")[0], []).append(checkpoint.read(name, range(spec.shape[0])))
    return {name: torch.cat(each) for name, each in parts.items()}


def differences_between_files(ours: GgufFile, theirs: GgufFile) -> list[str]:
    """Returns the keys and tensors that differ. The converter's file may have more keys."""

    def values(tensor: GgufTensor) -> torch.Tensor:
        return tensor.read(np.arange(tensor.rows)).view(tensor.shape).squeeze()

    differences = _differing_keys(ours.metadata, theirs.metadata)
    differences += sorted(ours.tensors.keys() ^ theirs.tensors.keys())
    for name in ours.tensors.keys() & theirs.tensors.keys():
        if not _are_equal(name, values(ours.tensors[name]), values(theirs.tensors[name])):
            differences.append(name)
    return differences


def logprobs(model: Path, with_image: bool) -> list[float]:
    """Returns the log-probability of every token of a prompt and its reply, in float32."""
    with LLM(model, quantization="none", dtype="float32", max_model_len=256, threads=1) as llm:
        if with_image:
            pixels = np.random.default_rng(0).integers(256, size=(112, 140, 3), dtype=np.uint8)
            image = {"type": "image_url", "image_url": {"url": data_url(encode_image(Image.fromarray(pixels), "PNG"))}}
            output = llm.chat([{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}], SCORED)
        else:
            output = llm.generate(list(range(100, 250)), SCORED)
    return [entry.logprob for entry in output.prompt_logprobs + output.logprobs]


def _settings(architecture: Architecture) -> dict[str, Any]:
    config = architecture.config
    settings = config.model_dump(exclude=DERIVED_FIELDS)
    settings.pop("full_attention_interval", None)  # `layer_types` overrides it.
    if isinstance(config, RopeModelConfig):
        inv_freq, attention_factor = config.rope_frequencies()
        settings["rope"] = [f"{value:.5g}" for value in (*inv_freq.tolist(), attention_factor)]
        settings["mrope_section"] = getattr(config.rope_parameters, "mrope_section", None)
    if isinstance(config, Qwen4ExpConfig):
        settings["ngram_eos_token_id"] = config.ngram_eos_token_id
        settings["ngram_head_sizes"] = [config.ngram_head_sizes(layer) for layer in config.ple_layers]
    return settings


def _differing_keys(expected: dict[str, Any], actual: dict[str, Any]) -> list[str]:
    return [key for key, value in expected.items() if actual.get(key) != value]


def _are_equal(name: str, first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if not second.is_floating_point():
        return torch.equal(first, second)
    tolerance = 1e-6 if name.endswith(COMPUTED_SUFFIXES) else 0.0
    return torch.allclose(first.float(), second.float(), rtol=tolerance, atol=tolerance)


def compare(conversion: Conversion, work: Path) -> tuple[list[str], list[str], float]:
    """Returns what differs from the original, what `standins.gguf` writes differently, and the log-probs' error."""
    model = GgufFile.open(conversion.model)
    mmproj = GgufFile.open(conversion.mmproj) if conversion.mmproj else None
    contents = GgufContents.of_model(conversion.folder)
    if conversion.is_fused:
        contents.fuse_projections()
    writer_differences = differences_between_files(GgufFile.open(contents.write(work / "model.gguf")), model)
    if mmproj:
        path = GgufContents.of_mmproj(conversion.folder).write(work / "mmproj.gguf")
        writer_differences += differences_between_files(GgufFile.open(path), mmproj)
    errors = np.subtract(*(logprobs(each, mmproj is not None) for each in (conversion.folder, conversion.model)))
    return differences_from_original(conversion.folder, model, mmproj), writer_differences, np.abs(errors).max()


def write_toy() -> None:
    shutil.copyfile(peer.converted(TOY, "Q8_0"), TOY_GGUF)
    mmproj = TOY_GGUF.with_name("mmproj-toy-F16.gguf")
    run_converter([[str(TOY), "--mmproj", "--outtype", "f16", "--outfile", str(mmproj)]])


def check_conversions(work: Path, names: list[str]) -> bool:
    folders = {name: TOY if name == "toy" else small_models.write_small_model(name, work / name) for name in names}
    conversions = {name: Conversion(folder, work / f"{name}-gguf") for name, folder in folders.items()}
    fused = [name for name in names if name in FUSED]
    conversions |= {f"{name}, fused": Conversion(folders[name], work / f"{name}-fused", True) for name in fused}
    for conversion in conversions.values():
        conversion.out.mkdir()
    run_converter([command for conversion in conversions.values() for command in conversion.commands()])

    rows = []
    passed = True
    for name, conversion in conversions.items():
        read, written, error = compare(conversion, work / "standin")
        rows.append([name, ", ".join(read) or "none", f"{error:.1e}", ", ".join(written) or "none"])
        passed &= not read and not written and error < MAX_LOGPROB_ERROR
    print_table(["Model", "Fields and tensors that differ", "Largest log-prob error", "standins.gguf differs in"], rows)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*small_models.NAMES, "toy"]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--write-toy", action="store_true", help="convert the toy into standins/toy-gguf instead")
    arguments = parser.parse_args()
    peer.binary("llama-quantize")  # This also fetches the converter's source.
    if arguments.write_toy:
        write_toy()
        return
    with tempfile.TemporaryDirectory() as work:
        if not check_conversions(Path(work), arguments.models):
            raise SystemExit("A converted model differs from its original.")


if __name__ == "__main__":
    main()
