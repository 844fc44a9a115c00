"""GLM-5.3-Flash at its real size, with experts from disk: the stand-in `full`, served over HTTP.

It sends a long prompt, its reply and a second turn, and compares the server's reads with a plain reader's in between.
The weights are random, and layers share their experts' bytes in the file. The cache does not know that, and every
miss is a real read. It takes about a quarter of an hour on two cores, and needs 30 GB of disk.
"""

import argparse
import json
import os
import random
import signal
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks import servers
from benchmarks.disk import THREAD_COUNTS, read_rate
from benchmarks.models import model_folder, random_prompt
from benchmarks.report import print_table, seconds_of
from headrace.core.sizes import parse_size, round_up
from headrace.core.system import usable_threads
from headrace.weights.manifest import BLOBS_FILE, MANIFEST_FILE, RECORD_ALIGNMENT

PROBE_SECONDS = 3
# SIGUSR1 switches look-ahead off or on. After SIGUSR2 the server reads nothing, and computes with whichever experts its
# slots hold. Its tokens are then wrong, and its time is that of the compute alone.
PROGRAM = """
import signal
from headrace.cli.main import main
from headrace.offload import look_ahead, reader

def switch_look_ahead(*_):
    look_ahead.MIN_PROBABILITY = look_ahead.MIN_PROBABILITY + 1 if look_ahead.MIN_PROBABILITY < 1 else threshold

def stop_reading(*_):
    reader.DirectFile.read = lambda *_: None
    reader.Record.matches = lambda *_: True

threshold = look_ahead.MIN_PROBABILITY
signal.signal(signal.SIGUSR1, switch_look_ahead)
signal.signal(signal.SIGUSR2, stop_reading)
main()
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    read_bytes: float
    wait_seconds: float
    hit_rate: float
    misses: float


def measure(server: servers.Server, work: Callable[[], object]) -> Measurement:
    names = "read_bytes", "wait_seconds", "cache_hits", "cache_queries"
    before = [server.metric(f"headrace:expert_{name}_total") for name in names]
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    after = [server.metric(f"headrace:expert_{name}_total") for name in names]
    read_bytes, wait_seconds, hits, queries = (new - old for new, old in zip(after, before, strict=True))
    return Measurement(seconds, read_bytes, wait_seconds, hits / queries, queries - hits)


class PlainReader:
    """Reads whole experts at random, with the number of threads that is fastest on this disk."""

    def __init__(self, folder: Path) -> None:
        tables = json.loads((folder / MANIFEST_FILE).read_text())["experts"].values()
        self._path = folder / BLOBS_FILE
        self._offsets = sorted({offset for table in tables for offset in table["offsets"]})
        self.record_bytes = round_up(max(table["record_size"] for table in tables), RECORD_ALIGNMENT)
        self.threads = max(THREAD_COUNTS, key=self._rate)

    def rate(self) -> float:
        return self._rate(self.threads)

    def _rate(self, threads: int) -> float:
        return read_rate(self._path, self._offsets, self.record_bytes, threads, PROBE_SECONDS)


def first_two_turns(server: servers.Server, plain: PlainReader, length: int, rng: random.Random) -> tuple[float, float]:
    """Prints what a conversation's first two turns take. Returns the seconds of the prefill, and of its reads alone."""
    prompt = random_prompt(length, rng)
    statuses = Counter[int]()
    is_done = threading.Event()

    def watch_health() -> None:
        while not is_done.wait(1):
            statuses[server.client.get("/health").status_code] += 1

    threading.Thread(target=watch_health, daemon=True).start()
    rates = [plain.rate()]
    prefill = measure(server, lambda: server.complete(prompt, 1))
    rates.append(plain.rate())
    is_done.set()
    read_seconds = prefill.read_bytes / statistics.mean(rates)
    print(
        f"A prompt of {length:,} tokens: {prefill.seconds:.0f} s, {length / prefill.seconds:.1f} tokens a second. "
        f"It read {prefill.read_bytes / 1e9:.0f} GB, which alone takes {read_seconds:.0f} s, and "
        f"waited for {prefill.wait_seconds:.1f} s. /health answered {dict(statuses)}.",
        flush=True,
    )
    for name, turn in (("The reply", prompt), ("A second turn", prompt + random_prompt(24, rng))):
        started = time.perf_counter()
        cached = server.complete(turn, 8, temperature=1, seed=0)["usage"]["prompt_tokens_details"]["cached_tokens"]
        seconds = time.perf_counter() - started
        print(f"{name}: {cached:,} of {len(turn):,} tokens from the cache, and 8 out, in {seconds:.0f} s.", flush=True)
    return prefill.seconds, read_seconds


def compare_decode(server: servers.Server, plain: PlainReader, rounds: int, tokens: int, rng: random.Random) -> None:
    """A prompt of one token makes every step a decode step. The plain reader runs before and after each reply."""
    results: dict[str, list[list[float]]] = {"on": [], "off": []}
    rate_before = plain.rate()
    for _ in range(rounds):
        for rows in results.values():
            decode = measure(server, lambda: server.complete(random_prompt(1, rng), tokens, temperature=1, seed=0))
            rate_after = plain.rate()
            disk_bytes = decode.seconds * (rate_before + rate_after) / 2
            needed_bytes = decode.misses * plain.record_bytes
            rows.append(
                [
                    tokens / decode.seconds,
                    decode.read_bytes / tokens / 1e9,
                    decode.hit_rate,
                    disk_bytes / decode.seconds / 1e9,
                    decode.read_bytes / disk_bytes,
                    needed_bytes / disk_bytes,
                ]
            )
            rate_before = rate_after
            os.kill(server.pid, signal.SIGUSR1)
    header = ["Look-ahead", "Tokens a second", "GB a token", "Hits", f"Plain reader ({plain.threads} threads), GB/s"]
    print_table(
        [*header, "Our reads over it", "Without wasted prefetches"],
        ([name, *map(_median_and_range, zip(*rows, strict=True))] for name, rows in results.items()),
    )


def compare_contention(server: servers.Server, plain: PlainReader, tokens: int, rng: random.Random) -> None:
    """Shows how much a plain reader and decode's compute slow each other. The server must have stopped reading."""

    def token_seconds() -> float:
        return seconds_of(lambda: server.complete(random_prompt(1, rng), tokens, temperature=1)) / tokens

    print(f"Decode's compute alone: {token_seconds():.2f} s a token. The plain reader: {plain.rate() / 1e9:.1f} GB/s.")
    rates = []
    with ThreadPoolExecutor(1) as thread:
        decoding = thread.submit(token_seconds)
        while not decoding.done():
            rates.append(plain.rate())
    # The last probe ran partly alone.
    print(f"Both at once: {decoding.result():.2f} s and {statistics.mean(rates[:-1] or rates) / 1e9:.1f} GB/s.")


def _median_and_range(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", default="20GB")
    parser.add_argument("--length", type=int, default=4096, help="of the long prompt; 0 measures only decode")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=8, help="of each reply that is timed")
    arguments = parser.parse_args()
    folder = model_folder("full")
    rng = random.Random(0)
    with servers.headrace(folder, usable_threads(), "--memory", arguments.memory, program=PROGRAM) as server:
        print(server.log.read_text(), flush=True)
        plain = PlainReader(folder)
        if arguments.length:
            prefill_seconds, read_seconds = first_two_turns(server, plain, arguments.length, rng)
        else:
            server.complete(random_prompt(1, rng), arguments.tokens)  # This fills the cache.
        compare_decode(server, plain, arguments.rounds, arguments.tokens, rng)
        peak = server.peak_memory()
        print(f"Peak resident memory: {peak / 1e9:.2f} GB, {peak / parse_size(arguments.memory):.1%} of --memory.")

        os.kill(server.pid, signal.SIGUSR2)
        compare_contention(server, plain, arguments.tokens, rng)
        if arguments.length:
            compute = measure(server, lambda: server.complete(random_prompt(arguments.length, rng), 1))
            ratio = prefill_seconds / max(compute.seconds, read_seconds)
            print(f"The prompt's compute alone: {compute.seconds:.0f} s. Prefill took {ratio:.2f} times the greater.")


if __name__ == "__main__":
    main()
