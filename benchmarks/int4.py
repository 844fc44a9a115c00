"""Compares W8A8 and W4A8 with llama.cpp's formats, by their KL divergence from transformers in float32."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks import peer
from benchmarks.models import SMOLLM2, model_folder
from benchmarks.perplexity import CONTEXT, SCORED, llama_cpp_logprobs
from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.quality import hidden_states_of, logprobs_of
from headrace.feedback.target import Target
from headrace.weights.stores import CountingStore

FLOAT32 = Options(quantization="none", dtype="float32", kv_cache_dtype="float32")
FLOAT32_CHUNKS = 2  # Headrace runs in float32 on only this many chunks.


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
        path = peer.converted(folder, format)
        chunks, logprobs = llama_cpp_logprobs(path, arguments.chunks)
        if exact is None:
            exact = transformers_logprobs(folder, chunks)
        rows.append(table_row(f"llama.cpp {format}", exact, logprobs, path.stat().st_size))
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
