"""Checkpoints that stand in for GLM-5.3-Flash in tests and benchmarks. docs/development.md says what each is for."""

from pathlib import Path

TOY = Path(__file__).resolve().parent / "toy"
