"""Compares W8A8 and W4A8 with llama.cpp's formats, by their KL divergence from transformers in float32."""

import argparse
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
from headrace.weights.stores import CountingStore

CONTEXT = 512  # The number of tokens in a chunk.
CHARACTERS = 4500  # This many are taken from each text.
SCORED = slice(CONTEXT // 2, CONTEXT - 1)  # llama-perplexity scores only these positions of each chunk.
FLOAT32 = Options(quantization="none", dtype="float32", kv_cache_dtype="float32")
FLOAT32_CHUNKS = 2  # Headrace runs in float32 on only this many chunks.


def llama_cpp_logprobs(folder: Path, format: str, max_chunks: int) -> tuple[list[list[int]], Tensor]:
    """Runs llama-perplexity, and returns its chunks of tokens and their log-probabilities from the file it writes."""
    with tempfile.TemporaryDirectory() as name:
        text = Path(name, "text")
        dump = Path(name, "logits")
        text.write_text("\n".join(each[:CHARACTERS] for texts in standard_texts().values() for each in texts))
        model = peer.converted(folder, format)
        sizes = ["-c", str(CONTEXT), "--chunks", str(max_chunks)]
        peer.run(peer.binary("llama-perplexity"), "-m", model, "-f", text, *sizes, "--kl-divergence-base", dump)
        data = dump.read_bytes()
    _, vocabulary, chunks = np.frombuffer(data, np.int32, 3, len("_logits_"))
    tokens = np.frombuffer(data, np.int32, chunks * CONTEXT, 20).reshape(chunks, -1)
    # A row is a scale and an offset in float32, and then a 16-bit number for each token.
    rows = np.frombuffer(data, np.uint16, offset=20 + tokens.nbytes).reshape(-1, 4 + vocabulary + vocabulary % 2)
    scale, offset = np.ascontiguousarray(rows[:, :4]).view(np.float32).T[..., None]
    return tokens.tolist(), torch.from_numpy(rows[:, 4 : 4 + vocabulary] * scale + offset)


@torch.no_grad()
def transformers_logprobs(folder: Path, chunks: list[list[int]]) -> Tensor:
    """Runs a BF16 checkpoint in float32. To halve the memory, each layer is in float32 only while it runs."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()

    def widen(layer: torch.nn.Module, *_: object) -> None:
        layer.float()

    def narrow(layer: torch.nn.Module, *_: object) -> None:
        layer.bfloat16()

    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    positions = torch.arange(CONTEXT)[SCORED]
    batches = torch.tensor(chunks).split(4)
    logits = (model(batch, logits_to_keep=positions, use_cache=False).logits for batch in batches)
    return torch.cat([each.flatten(0, 1).log_softmax(1) for each in logits])


def headrace_logprobs(folder: Path, chunks: list[list[int]], options: Options) -> tuple[Tensor, int]:
    """Returns the log-probabilities, and the size of the weights in bytes."""
    checked = CheckedModel(Target(str(folder), options), {})
    tally = CountingStore(checked.loader.weight_store())
    checked.loader.build(tally)
    hidden = hidden_states_of(checked, chunks, 1)
    return torch.cat([logprobs_of(checked, each[SCORED]) for each in hidden]), tally.bytes


def table_row(name: str, exact: Tensor, logprobs: Tensor, num_bytes: int) -> list[object]:
    divergences = torch.stack(
        [expected.exp() @ (expected - actual) for expected, actual in zip(exact, logprobs, strict=True)]
    )
    agreement = (exact.argmax(1) == logprobs.argmax(1)).float().mean()
    return [name, f"{divergences.mean():.4f}", f"{agreement:.1%}", f"{num_bytes / 1e6:,.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2, help="a hub name or a folder, with weights in BF16")
    parser.add_argument("--formats", nargs="+", default=["Q4_0"], help="llama.cpp's formats, such as Q8_0 and Q4_K_M")
    parser.add_argument("--chunks", type=int, default=-1, help="score only this many chunks of 512 tokens")
    arguments = parser.parse_args()
    folder = model_folder(arguments.model)

    rows = []
    exact = None
    for format in arguments.formats:
        chunks, logprobs = llama_cpp_logprobs(folder, format, arguments.chunks)
        if exact is None:
            exact = transformers_logprobs(folder, chunks)
        rows.append(table_row(f"llama.cpp {format}", exact, logprobs, peer.converted(folder, format).stat().st_size))
    assert exact is not None
    for quantization in ("w4a8", "w8a8"):
        logprobs, num_bytes = headrace_logprobs(folder, chunks, Options(quantization=quantization))
        rows.append(table_row(quantization, exact, logprobs, num_bytes))
    print_table([f"{len(exact):,} tokens", "Mean KL", "Same top token", "Weights"], rows)

    logprobs, _ = headrace_logprobs(folder, chunks[:FLOAT32_CHUNKS], FLOAT32)
    error = (logprobs - exact[: len(logprobs)]).abs().max()
    print(f"In float32, every log-probability at {len(logprobs)} positions is within {error:.1e} of transformers'.")


if __name__ == "__main__":
    main()
