"""Measures inter-token latency while long prompts and images arrive.

It compares servers with and without disaggregation, on the same cores.
"""

import argparse
import contextlib
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from PIL import Image

from benchmarks.models import model_folder, random_prompt
from benchmarks.report import print_table, seconds_of
from benchmarks.split import ServerProcess, started, until
from headrace.core.system import usable_threads
from headrace.feedback.bench.comparison import interleave
from standins.media import data_url, encode_image

NUM_STREAMS = 4
PROMPT_TOKENS = 1024
IMAGE_SIDE = 448
QUIET_SECONDS = 3


class Round(NamedTuple):
    """One round's measurements, all in seconds."""

    gaps_alone: list[float]
    gaps_beside_arrivals: list[float]
    prompt_latency: float
    image_latency: float


def one_round(server: ServerProcess, rng: random.Random) -> Round:
    """The streams first decode alone, and then while a long prompt and an image arrive, one after the other."""
    token_times: list[list[float]] = [[] for _ in range(NUM_STREAMS)]
    stop = threading.Event()

    def stream(times: list[float]) -> None:
        body = dict(prompt=random_prompt(8, rng), max_tokens=50_000, ignore_eos=True, temperature=1, logprobs=0)
        with contextlib.closing(server.stream(body)) as events:
            while not stop.is_set() and next(events):
                times.append(time.perf_counter())

    def latency(**body: object) -> float:
        return seconds_of(lambda: list(server.stream(body | dict(max_tokens=2))))

    noise = Image.frombytes("RGB", (IMAGE_SIDE, IMAGE_SIDE), rng.randbytes(3 * IMAGE_SIDE**2))
    image = {"type": "image_url", "image_url": {"url": data_url(encode_image(noise, "JPEG"))}}
    prompt = random_prompt(PROMPT_TOKENS, rng)
    with ThreadPoolExecutor(NUM_STREAMS) as threads:
        streams = [threads.submit(stream, times) for times in token_times]
        until(lambda: all(len(times) > 2 for times in token_times))
        quiet_start = time.perf_counter()
        time.sleep(QUIET_SECONDS)
        arrivals_start = time.perf_counter()
        prompt_latency = latency(prompt=prompt)
        image_latency = latency(messages=[{"role": "user", "content": [image]}])
        stop.set()
        for future in streams:
            future.result()

    intervals = [(start, end) for times in token_times for start, end in pairwise(times) if start > quiet_start]
    return Round(
        gaps_alone=[end - start for start, end in intervals if end <= arrivals_start],
        gaps_beside_arrivals=[end - start for start, end in intervals if end > arrivals_start],
        prompt_latency=prompt_latency,
        image_latency=image_latency,
    )


def summarize(rounds: list[Round]) -> list[str]:
    alone = [gap for result in rounds for gap in result.gaps_alone]
    beside = [gap for result in rounds for gap in result.gaps_beside_arrivals]
    return [
        f"{1000 * statistics.median(alone):.0f}",
        f"{1000 * statistics.median(beside):.0f}",
        f"{1000 * statistics.quantiles(beside, n=100)[-1]:.0f}",
        f"{statistics.median(result.prompt_latency for result in rounds):.1f}",
        f"{statistics.median(result.image_latency for result in rounds):.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    rng = random.Random(0)
    half_of_the_threads = max(1, usable_threads() // 2)
    variants = {
        "One process": (),
        "Two replicas": ("--decode", 2, "--threads", half_of_the_threads),
        "Split": ("--encode", 1, "--prefill", 1, "--decode", 1, "--threads", half_of_the_threads),
    }
    with contextlib.ExitStack() as stack:
        folder = model_folder(arguments.model)
        servers = {name: stack.enter_context(started(folder, *flags)).connect() for name, flags in variants.items()}
        runs = {name: partial(one_round, server, rng) for name, server in servers.items()}
        rounds_by_variant = interleave(runs, arguments.rounds)
    header = ["", "Median gap alone, ms", "Beside arrivals", "99th percentile", "The prompt's wait, s", "The image's"]
    print_table(header, [[name, *summarize(rounds)] for name, rounds in rounds_by_variant.items()])


if __name__ == "__main__":
    main()
