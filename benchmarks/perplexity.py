"""Gets llama.cpp's log-probabilities, from the file that llama-perplexity writes."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import peer
from headrace.feedback.check.texts import standard_texts

CONTEXT = 512  # The number of tokens in a chunk.
CHARACTERS = 4500  # This many are taken from each text.
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # llama-perplexity scores only these positions of each chunk.
DUMPED_RANGE = 16  # The file raises each log-probability to at least the highest one less this.


def llama_cpp_logprobs(model: Path, max_chunks: int, options: Sequence[str] = ()) -> tuple[list[list[int]], Tensor]:
    """Runs llama-perplexity on a GGUF file, and returns its chunks of tokens and their log-probabilities."""
    with tempfile.TemporaryDirectory() as name:
        text = Path(name, "text")
        dump = Path(name, "logits")
        text.write_text("\n".join(each[:CHARACTERS] for texts in standard_texts().values() for each in texts))
        sizes = ["-c", str(CONTEXT), "--chunks", str(max_chunks), "-t", str(len(os.sched_getaffinity(0)))]
        files = ["-m", model, "-f", text, "--kl-divergence-base", dump]
        peer.run(peer.binary("llama-perplexity"), *files, *sizes, "--no-warmup", *options)
        data = dump.read_bytes()
    _, vocabulary, chunks = np.frombuffer(data, np.int32, 3, len("_logits_"))
    tokens = np.frombuffer(data, np.int32, chunks * CONTEXT, 20).reshape(chunks, -1)
    # A row is a scale and an offset in float32, and then a 16-bit number for each token.
    rows = np.frombuffer(data, np.uint16, offset=20 + tokens.nbytes).reshape(-1, 4 + vocabulary + vocabulary % 2)
    scale, offset = np.ascontiguousarray(rows[:, :4]).view(np.float32).T[..., None]
    return tokens.tolist(), torch.from_numpy(rows[:, 4 : 4 + vocabulary] * scale + offset)


def as_dumped(logprobs: Tensor) -> Tensor:
    """Clips and rounds [tokens, vocabulary] log-probabilities in the way that llama-perplexity's file does."""
    highest = logprobs.amax(1, keepdim=True)
    lowest = torch.maximum(logprobs.amin(1, keepdim=True), highest - DUMPED_RANGE)
    step = (highest - lowest) / (2**16 - 1)
    return ((logprobs - lowest).clamp(min=0) / step).round() * step + lowest
