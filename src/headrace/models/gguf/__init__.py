"""Each model family as llama.cpp's converter lays it out in a GGUF file: its metadata, and its tensors' places."""

from headrace.models.gguf.families import config_files, open_checkpoint

__all__ = ["config_files", "open_checkpoint"]
