"""The models that benchmarks run on."""

from pathlib import Path

from headrace.weights.folder import ModelFolder
from headrace.weights.shards import INDEX_FILE
from standins.generate import SIZES, generate

WORK = Path(__file__).resolve().parent.parent / "build" / "benchmarks"
SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"


def model_folder(model: str) -> Path:
    """A stand-in by its size, made the first time, or a hub name or folder with its weights on disk."""
    if model in SIZES:
        folder = WORK / model
        return folder if (folder / INDEX_FILE).exists() else generate(SIZES[model], folder)
    found = ModelFolder.find(model)
    found.shards()
    return found.path
