"""Derives a model's tokenizer, chat template and generation defaults from the metadata of a GGUF file."""

from headrace.text.gguf.files import tokenizer_files

__all__ = ["tokenizer_files"]
