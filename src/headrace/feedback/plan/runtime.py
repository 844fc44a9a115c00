"""Measures the memory that a server needs apart from its model."""

from headrace.core.system import resident_memory
from headrace.weights.folder import ModelFolder


def measure_runtime_bytes(folder: ModelFolder) -> int:
    """Load a server's modules and the model's tokenizer here, and return what this process then holds."""
    import headrace.api.app  # noqa: F401
    from headrace.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(folder.path) if (folder.path / "tokenizer.json").exists() else None
    runtime_bytes = resident_memory()
    del tokenizer
    return runtime_bytes
