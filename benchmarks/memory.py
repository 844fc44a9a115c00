"""Tests that a server keeps to `--memory`, at ten times the load that fits and at a million tokens. Linux only."""

import argparse
import json
import random
import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import servers
from benchmarks.models import model_folder, random_prompt
from benchmarks.report import print_table
from headrace.core.sizes import format_size, parse_size
from headrace.core.system import usable_threads

MILLION = 1 << 20


def peak_bytes(pid: int) -> int:
    """Returns the kernel's high-water mark of resident memory, since the process began."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def peak_memory(server: servers.Server, memory: str) -> str:
    peak = peak_bytes(server.pid)
    return f"{format_size(peak)}, {peak / parse_size(memory):.1%} of --memory {memory}"


def metric(server: servers.Server, name: str) -> float:
    return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", server.client.get("/metrics").text, re.MULTILINE)))


def overload(model: str, memory: str) -> None:
    rng = random.Random(0)
    prompt_tokens = 240
    reply_tokens = 150
    with servers.headrace(model_folder(model), usable_threads(), "--memory", memory) as server:
        rows = [
            ["Peak while loading", peak_memory(server, memory)],
            ["Weights", format_size(int(metric(server, "headrace:weight_bytes")))],
        ]
        # One request runs alone first, to find the largest share of the block pool that it holds.
        with ThreadPoolExecutor(1) as threads:
            alone = threads.submit(server.complete, random_prompt(prompt_tokens, rng), reply_tokens)
            share = 0.0
            while not alone.done():
                share = max(share, metric(server, "vllm:kv_cache_usage_perc"))
                time.sleep(0.05)
        fitting = int(1 / share)
        prompts = [random_prompt(prompt_tokens, rng) for _ in range(10 * fitting)]
        seconds = server.seconds_for(prompts, reply_tokens)  # This raises unless every output is complete.
        rows += [
            ["Requests that fit", fitting],
            ["Sent at once, and all answered in full", f"{len(prompts)}, in {seconds:.0f} s"],
            ["Preemptions", f"{metric(server, 'vllm:num_preemptions_total'):.0f}"],
            ["Pool in use afterwards", f"{metric(server, 'vllm:kv_cache_usage_perc'):.0%}"],
            ["Peak under load", peak_memory(server, memory)],
        ]
    print_table([model, ""], rows)


def million(memory: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # The architecture has no position encoding, so only this number stops it from decoding past a million.
        folder = shutil.copytree(model_folder("toy"), Path(scratch) / "toy")
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = MILLION + 1024
        (folder / "config.json").write_text(json.dumps(config))
        prompt = random_prompt(MILLION, random.Random(0), 512)
        rows = []
        with servers.headrace(folder, usable_threads(), "--memory", memory, "--speculate", "off") as server:
            for length in (MILLION // 64, MILLION // 8, MILLION):  # Each prompt finds the one before it in the cache.
                first, warm, longer = (server.seconds_for([prompt[:length]], tokens) for tokens in (1, 1, 513))
                rows.append([f"{length:,}", f"{first:.1f}", f"{warm:.2f}", f"{1000 * (longer - warm) / 512:.2f}"])
            print_table(
                ["Tokens", "Prefill from the row above, s", "Again, from the cache, s", "Decode, ms a token"], rows
            )
            print(f"Peak: {peak_memory(server, memory)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["overload", "million"])
    parser.add_argument("--model", default="mini", help="for overload")
    parser.add_argument("--memory")
    arguments = parser.parse_args()
    if arguments.trial == "overload":
        overload(arguments.model, arguments.memory or "2.2GB")
    else:
        million(arguments.memory or "1.1GB")


if __name__ == "__main__":
    main()
