"""The models that benchmarks run on."""

import random
from pathlib import Path

from headrace.weights.folder import ModelFolder
from headrace.weights.manifest import is_packed
from headrace.weights.shards import INDEX_FILE
from standins import TOY
from standins.full import FULL, generate_packed
from standins.generate import SIZES, generate

WORK = Path(__file__).resolve().parent.parent / "build" / "benchmarks"
SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"


def model_folder(model: str) -> Path:
    """Returns the folder of a stand-in, a hub model or a local one. Missing weights are generated or downloaded."""
    if model == "toy":
        return TOY
    folder = WORK / model
    if model == "full":
        return folder if is_packed(folder) else generate_packed(FULL, folder)
    if model in SIZES:
        return folder if (folder / INDEX_FILE).exists() else generate(SIZES[model], folder)
    found = ModelFolder.find(model)
    found.shards()
    return found.path


def random_prompt(length: int, rng: random.Random, vocabulary: int = 49152) -> list[int]:
    """Returns random tokens from the middle of the vocabulary, because the special tokens are at its two ends."""
    return rng.choices(range(vocabulary // 50, vocabulary * 9 // 10), k=length)
