"""Checks a model that is divided between a GPU and the CPU, and times it. It exits with 1 if a check fails.

With `--device cpu` the back end stands in for the GPU. The device's memory is then not measured, and the times say
nothing about a GPU.
"""

import argparse
import gc
import random
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForImageTextToText

from benchmarks.models import model_folder, random_prompt
from benchmarks.report import print_table
from headrace import LLM, SamplingParams
from headrace.core.sizes import format_size
from headrace.service import host_placement
from headrace.service.local import LocalService
from headrace.service.starting import LoadedModel

TOLERANCE = 2e-3
FLOAT32 = dict(quantization="none", dtype="float32", kv_cache_dtype="float32")
AMPLE_HOST_MEMORY = 2 << 30
CHECKED_TOKENS = 160  # On up to 8 threads, `tiny` sends its experts to the device from 128 tokens on.
TIMED_PROMPTS = (128, 256, 512, 1024, 2048)
DECODED_TOKENS = 64


def loaded_model(llm: LLM) -> LoadedModel:
    assert isinstance(llm._service, LocalService)
    return llm._service.loaded


def memory_for_half_the_experts(folder: Path, options: dict[str, Any]) -> int:
    with LLM(folder, **options) as llm:
        placement = loaded_model(llm).placement
        layout = loaded_model(llm).whole_layout
    state_bytes = layout.blocks_for(placement.max_model_len) * layout.block_bytes
    return placement.weight_bytes + placement.scratch_bytes + state_bytes - placement.weights.routed_expert_bytes // 2


def check(options: dict[str, Any]) -> bool:
    """Compares `tiny` with transformers, with the host's experts in its memory and then on disk."""
    folder = model_folder("tiny")
    oracle = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    options = options | FLOAT32 | dict(max_model_len=256, max_num_batched_tokens=256, threads=2)
    options["memory"] = memory_for_half_the_experts(folder, options)
    prompt = random_prompt(CHECKED_TOKENS, random.Random(0))
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    is_cuda = torch.device(options["device"]).type == "cuda"
    rows = []
    for is_streamed in (False, True):
        gc.collect()
        if is_cuda:
            torch.cuda.reset_peak_memory_stats(options["device"])
        with LLM(folder, **options) as llm:
            placement = loaded_model(llm).placement
            output = llm.generate(prompt, params)
        assert placement.host and is_streamed == (placement.num_expert_slots is not None)
        peak_bytes = torch.cuda.max_memory_allocated(options["device"]) if is_cuda else 0
        tokens = torch.tensor(prompt + output.token_ids)
        with torch.no_grad():
            expected = oracle(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
        actual = torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs])
        error = float((actual - expected).abs().max())
        has_passed = error < TOLERANCE and peak_bytes <= options["memory"]
        peak = f"{format_size(peak_bytes)} of {format_size(options['memory'])}" if is_cuda else "not measured"
        rows.append(
            ["on disk" if is_streamed else "in memory", f"{error:.1e}", peak, "passed" if has_passed else "FAILED"]
        )
        options["host_memory"] = placement.host_bytes - placement.host_weight_bytes // 4
    print_table(["The host's experts", "Error against transformers", "The device's peak memory", "Result"], rows)
    return all(row[-1] == "passed" for row in rows)


def time_steps(model: str, options: dict[str, Any]) -> None:
    """The table shows from which size of step it pays to send experts to the device."""
    folder = model_folder(model)
    longest = max(TIMED_PROMPTS)
    options = options | dict(max_model_len=2 * longest, max_num_batched_tokens=longest)
    options |= dict(prefix_cache=False, speculate="off")
    options["memory"] = memory_for_half_the_experts(folder, options)

    def tokens_per_second(llm: LLM, num_prompt_tokens: int, num_output_tokens: int) -> str:
        prompt = random_prompt(num_prompt_tokens, random.Random(0))
        params = SamplingParams(max_tokens=num_output_tokens, temperature=0, ignore_eos=True)
        llm.generate(prompt, params)  # This compiles the kernels.
        started_at = time.perf_counter()
        llm.generate(prompt, params)
        return f"{max(num_prompt_tokens, num_output_tokens) / (time.perf_counter() - started_at):,.0f}"

    rows = []
    rules = {"On the CPU": 1e9, "Sent to the device": 1e-9, "By default": host_placement.MEMORY_OVER_LINK_BANDWIDTH}
    for name, ratio in rules.items():
        with mock.patch.object(host_placement, "MEMORY_OVER_LINK_BANDWIDTH", ratio), LLM(folder, **options) as llm:
            prefill = [tokens_per_second(llm, length, 1) for length in TIMED_PROMPTS]
            rows.append([name, tokens_per_second(llm, 1, DECODED_TOKENS), *prefill])
    print_table(["The host's experts", "Decode, tokens/s", *(f"Prefill of {each}" for each in TIMED_PROMPTS)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--model", default="mini", help="the model to time")
    parser.add_argument("--no-timing", action="store_true")
    arguments = parser.parse_args()
    options = dict(device=arguments.device, backend=arguments.backend)
    if arguments.device == "cpu":
        options["host_memory"] = AMPLE_HOST_MEMORY
    if not check(options):
        sys.exit(1)
    if not arguments.no_timing:
        time_steps(arguments.model, options)


if __name__ == "__main__":
    main()
