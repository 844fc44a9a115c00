"""Checkpoints that stand in for GLM-5.3-Flash in tests and benchmarks. docs/development.md says what each is for."""

from pathlib import Path

TOY = Path(__file__).resolve().parent / "toy"
# The toy as llama.cpp's converter and quantiser wrote it. Its mmproj is in the same folder.
TOY_GGUF = TOY.with_name("toy-gguf") / "toy-Q8_0.gguf"
