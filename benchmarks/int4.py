"""Compares W4A8 with llama.cpp's Q4_0 on SmolLM2-360M, by their KL divergence from transformers in float32."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks import peer
from benchmarks.models import SMOLLM2, model_folder
from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.quality import hidden_states_of, logprobs_of
from headrace.feedback.check.texts import standard_texts
from headrace.feedback.target import Target

CONTEXT = 512  # The number of tokens in a chunk.
CHARACTERS = 4500  # This many are taken from each text.
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # llama-perplexity scores only these positions of each chunk.


def llama_cpp_logprobs(folder: Path, format: str) -> tuple[list[list[int]], Tensor]:
    """Runs llama-perplexity, and returns its chunks of tokens and their log-probabilities from the file it writes."""
    with tempfile.TemporaryDirectory() as name:
        text = Path(name, "text")
        dump = Path(name, "logits")
        text.write_text("\n".join(each[:CHARACTERS] for texts in standard_texts().values() for each in texts))
        model = peer.converted(folder, format)
        peer.run(
            peer.binary("llama-perplexity"), "-m", model, "-f", text, "-c", str(CONTEXT), "--kl-divergence-base", dump
        )
        data = dump.read_bytes()
    _, vocabulary, chunks = np.frombuffer(data, np.int32, 3, len("_logits_"))
    tokens = np.frombuffer(data, np.int32, chunks * CONTEXT, 20).reshape(chunks, -1)
    # A row is a scale and an offset in float32, and then a 16-bit number for each token.
    rows = np.frombuffer(data, np.uint16, offset=20 + tokens.nbytes).reshape(-1, 4 + vocabulary + vocabulary % 2)
    scale, offset = np.ascontiguousarray(rows[:, :4]).view(np.float32).T[..., None]
    return tokens.tolist(), torch.from_numpy(rows[:, 4 : 4 + vocabulary] * scale + offset)


@torch.no_grad()
def main() -> None:
    folder = model_folder(SMOLLM2)
    chunks, q4_0_logprobs = llama_cpp_logprobs(folder, "Q4_0")
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact = torch.cat([reference(torch.tensor([chunk])).logits[0, SCORED].log_softmax(1) for chunk in chunks])

    def row(name: str, logprobs: Tensor) -> list[object]:
        divergence = (exact.exp() * (exact - logprobs)).sum(1).mean()
        return [name, f"{divergence:.4f}", f"{(exact.argmax(1) == logprobs.argmax(1)).float().mean():.1%}"]

    rows = [row("llama.cpp Q4_0", q4_0_logprobs)]
    for quantization in ("w4a8", "w8a8"):
        checked = CheckedModel(Target(str(folder), Options(quantization=quantization)), {})
        hidden = torch.cat([each[SCORED] for each in hidden_states_of(checked, chunks, 1)])
        rows.append(row(quantization, logprobs_of(checked, hidden)))
    print_table([f"{len(exact):,} tokens", "Mean KL", "Same top token"], rows)


if __name__ == "__main__":
    main()
