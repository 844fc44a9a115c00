"""The gaps between running streams' tokens while long prompts and pictures arrive: split and not, on the same cores."""

import argparse
import contextlib
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from PIL import Image

from benchmarks.models import model_folder, random_prompt
from benchmarks.report import print_table, seconds_of
from benchmarks.split import Served, started, until
from headrace.core.system import usable_threads
from headrace.feedback.bench.comparison import interleave
from standins.media import data_url, encode_image

STREAMS, PROMPT_TOKENS, IMAGE_SIDE, QUIET_SECONDS = 4, 1024, 448, 3


def one_round(served: Served, source: random.Random) -> dict[str, list[float]]:
    """Streams run alone for a moment, and then beside a long prompt and a picture, one after the other."""
    times, stop = [list[float]() for _ in range(STREAMS)], threading.Event()

    def stream(own: list[float]) -> None:
        body = dict(prompt=random_prompt(8, source), max_tokens=50_000, ignore_eos=True, temperature=1, logprobs=0)
        with contextlib.closing(served.stream(body)) as events:
            while not stop.is_set() and next(events):
                own.append(time.perf_counter())

    noise = Image.frombytes("RGB", (IMAGE_SIDE,) * 2, source.randbytes(3 * IMAGE_SIDE**2))
    image = [{"type": "image_url", "image_url": {"url": data_url(encode_image(noise, "JPEG"))}}]
    arrivals = dict(prompt=random_prompt(PROMPT_TOKENS, source)), dict(messages=[{"role": "user", "content": image}])
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(stream, own) for own in times]
        until(lambda: all(len(own) > 2 for own in times))
        quiet = time.perf_counter()
        time.sleep(QUIET_SECONDS)
        busy = time.perf_counter()
        waits = [seconds_of(lambda body=body: list(served.stream(body | dict(max_tokens=2)))) for body in arrivals]
        stop.set()
        for each in streams:
            each.result()
    gaps = [(later, later - earlier) for own in times for earlier, later in pairwise(own) if earlier > quiet]
    alone, beside = ([gap for end, gap in gaps if (end > busy) == is_busy] for is_busy in (False, True))
    return dict(alone=alone, beside=beside, prompt=waits[:1], image=waits[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--rounds", type=int, default=4)
    arguments, source, half = parser.parse_args(), random.Random(0), max(1, usable_threads() // 2)
    variants = {
        "One process": (),
        "Two replicas": ("--decode", 2, "--threads", half),
        "Split": ("--encode", 1, "--prefill", 1, "--decode", 1, "--threads", half),
    }
    with contextlib.ExitStack() as stack:
        folder = model_folder(arguments.model)
        servers = {name: stack.enter_context(started(folder, *flags)).connect() for name, flags in variants.items()}
        rounds = interleave(
            {name: partial(one_round, each, source) for name, each in servers.items()}, arguments.rounds
        )
    rows = []
    for name, own in rounds.items():
        alone, beside, *waits = ([value for each in own for value in each[key]] for key in own[0])
        gaps = statistics.median(alone), statistics.median(beside), statistics.quantiles(beside, n=100)[-1]
        rows.append([name, *(f"{1000 * gap:.0f}" for gap in gaps), *(f"{statistics.median(w):.1f}" for w in waits)])
    header = ["", "Median gap alone, ms", "Beside arrivals", "99th percentile", "The prompt's wait, s", "The picture's"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
