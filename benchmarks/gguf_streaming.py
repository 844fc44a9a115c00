"""Headrace against llama.cpp on one GGUF file that is larger than this machine's memory.

Headrace streams the experts, and llama.cpp maps the file. Each needs all the memory, so they run one after the other.
Each starts with none of the file in the page cache, and gets the same requests, the first of which only fill its cache.
The default file is a stand-in with GLM-5.3-Flash's widths, 10 layers and random weights. It needs 30 GB of disk.
"""

import argparse
import os
import random
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.models import WORK, random_prompt
from benchmarks.report import print_table, seconds_of
from headrace.core.sizes import format_size
from headrace.core.system import available_memory, memory_limit, usable_threads
from headrace.weights.gguf.container import GgufFile
from standins.gguf_large import LARGE, generate_gguf

CONTEXT = 8192
MEMORY_FRACTION = 0.96  # Headrace's --memory is this much of what is free. The page cache gives llama.cpp all of it.
WARM_UP_PROMPT = 128  # This many tokens choose nearly every expert.
# Greedy replies of a random model soon repeat themselves, and would then need few experts.
SAMPLING = dict(temperature=1, top_k=40, top_p=1, min_p=0, seed=0)
# Repacking would copy experts out of the mapping. Its prompt cache would take memory from the page cache, and to make
# checkpoints it would cut a prompt into several passes over the experts.
PEER_FLAGS = ("--no-repack", "--no-warmup", "--cache-ram", "0", "--ctx-checkpoints", "0", "-np", "1", "-fit", "off")


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    bytes_per_token: float  # What the process got from the disk, as the system counts it.

    @property
    def cells(self) -> tuple[str, str]:
        return f"{self.tokens_per_second:.2f}", f"{self.bytes_per_token / 1e6:.1f}"


def measure(server: servers.Server, num_tokens: int, work: Callable[[], object]) -> Speed:
    process = psutil.Process(server.pid)
    bytes_before = process.io_counters().read_bytes
    seconds = seconds_of(work)
    return Speed(num_tokens / seconds, (process.io_counters().read_bytes - bytes_before) / num_tokens)


def time_server(server: servers.Server, vocabulary: int, length: int, tokens: int) -> tuple[Speed, Speed]:
    """Returns the speeds of prefill and of decode. After a prompt of one token, every step is a decode step."""
    rng = random.Random(0)

    def complete(prompt_length: int, num_tokens: int) -> None:
        server.complete(random_prompt(prompt_length, rng, vocabulary), num_tokens, **SAMPLING)

    complete(WARM_UP_PROMPT, 1)
    prefill = measure(server, length, lambda: complete(length, 1))
    complete(1, tokens // 2)
    decode = measure(server, tokens, lambda: complete(1, tokens))
    print(f"{server.name}: {prefill.tokens_per_second:.1f} and {decode.tokens_per_second:.2f} tokens/s", flush=True)
    return prefill, decode


def drop_from_page_cache(file: GgufFile) -> None:
    for path in file.paths:
        with path.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, nargs="?", help="a GGUF file in place of the stand-in")
    parser.add_argument("--length", type=int, default=1024, help="of the prompt that is timed")
    parser.add_argument("--tokens", type=int, default=48, help="of the reply that is timed")
    parser.add_argument("--memory", help="Headrace's; the default is nearly all that is free")
    parser.add_argument(
        "--peer-flags", action="append", help="more flags for llama.cpp; it runs once for each, and its best counts"
    )
    arguments = parser.parse_args()
    path = arguments.file or WORK / "large.gguf"
    if not arguments.file and not path.exists():
        print(f"Wrote {path} in {seconds_of(lambda: generate_gguf(LARGE, path)):.0f} s", flush=True)
    file = GgufFile.open(path)
    file_bytes = sum(each.stat().st_size for each in file.paths)
    print(f"The file has {format_size(file_bytes)}, and the machine {format_size(memory_limit())}", flush=True)
    workload = len(file.metadata["tokenizer.ggml.tokens"]), arguments.length, arguments.tokens
    threads = usable_threads()

    drop_from_page_cache(file)
    memory = arguments.memory or str(int(MEMORY_FRACTION * available_memory()))
    flags = "--memory", memory, "--max-model-len", str(CONTEXT), "--speculate", "off", "--no-prefix-cache"
    with servers.headrace(path, threads, *flags) as server:
        print(server.log.read_text(), flush=True)
        results = {"Headrace": time_server(server, *workload)}
        print(f"Its peak resident memory was {format_size(server.peak_memory())}", flush=True)

    # With a micro-batch as large as the prompt, llama.cpp too reads each expert once.
    sizes = "-c", str(CONTEXT), "-b", str(arguments.length), "-ub", str(arguments.length)
    for more_flags in arguments.peer_flags or [""]:
        drop_from_page_cache(file)
        with servers.llama_cpp_on_file(path, threads, *PEER_FLAGS, *sizes, *shlex.split(more_flags)) as server:
            results[f"llama.cpp {more_flags}".strip()] = time_server(server, *workload)

    rows = [[name, *prefill.cells, *decode.cells] for name, (prefill, decode) in results.items()]
    print_table(["", "Prefill, tokens a second", "MB read a token", "Decode, tokens a second", "MB read a token"], rows)
    for name, (ours, *theirs) in zip(("Prefill", "Decode"), zip(*results.values(), strict=True), strict=True):
        ratio = ours.tokens_per_second / max(each.tokens_per_second for each in theirs)
        print(f"{name} is {ratio:.2f} times as fast as llama.cpp's best")


if __name__ == "__main__":
    main()
