"""Headrace against llama.cpp over HTTP, in one interleaved run: prefill, decode, and 16 streams."""

import argparse
import contextlib
import json
import random
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peer, servers
from benchmarks.models import SMOLLM2, model_folder, random_prompt
from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.core.system import usable_threads
from headrace.models.registry import Architecture
from headrace.service.loading import Loader

# The peer gets each of these, and its best on each measure counts.
PEER_FORMATS = {"w8a8": ("Q8_0", "BF16"), "w4a8": ("Q4_0",)}
PEER_ATTENTION = ("on", "off")
PEER_FLAGS = ("-np", "16", "-c", "32768", "-kvu")
PAUSE_SECONDS = 0.3  # lets the last server's threads stop spinning


@dataclass(frozen=True)
class Measure:
    name: str
    streams: int
    prompt: int
    decoded: int  # beyond the first token; with none, the prompt's tokens are what is counted

    @property
    def reply_lengths(self) -> set[int]:
        return {1, 1 + self.decoded}

    def rate(self, seconds: dict[int, float]) -> float:
        if not self.decoded:
            return self.streams * self.prompt / seconds[1]
        return self.streams * self.decoded / (seconds[1 + self.decoded] - seconds[1])


MEASURES = Measure("Prefill", 1, 512, 0), Measure("Decode", 1, 16, 128), Measure("16 streams", 16, 16, 32)


def compare(model: str, quantization: str, threads: int, rounds: int) -> dict[str, list[float]]:
    """Tokens a second on each measure, for each server; ours is first."""
    folder = model_folder(model)
    vocabulary, tokens = Architecture.read(folder).config.vocab_size, random.Random(0)
    with contextlib.ExitStack() as stack:
        ours = servers.headrace(
            folder, threads, "--quantization", quantization, "--speculate", "off", "--no-prefix-cache"
        )
        running = [stack.enter_context(ours)]
        for format in PEER_FORMATS[quantization]:
            for attention in PEER_ATTENTION:
                running.append(
                    stack.enter_context(servers.llama_cpp(folder, threads, format, "-fa", attention, *PEER_FLAGS))
                )
        best: dict[tuple[str, Measure], dict[int, float]] = defaultdict(dict)
        for number in range(rounds):
            print(f"{model}: round {number + 1} of {rounds}", file=sys.stderr)
            for measure in MEASURES:
                for server in running:
                    time.sleep(PAUSE_SECONDS)
                    for length in measure.reply_lengths:
                        prompts = [random_prompt(measure.prompt, tokens, vocabulary) for _ in range(measure.streams)]
                        seconds, times = server.seconds_for(prompts, length), best[server.name, measure]
                        times[length] = min(seconds, times.get(length, seconds))
    return {server.name: [measure.rate(best[server.name, measure]) for measure in MEASURES] for server in running}


def print_rates(model: str, rates: dict[str, list[float]]) -> None:
    ours, *theirs = rates.values()
    ratios = [f"**{mine / max(others):.2f}x**" for mine, *others in zip(ours, *theirs, strict=True)]
    rows = [
        [name.removesuffix(" ".join(PEER_FLAGS)).strip(), *(f"{r:,.0f}" for r in own)] for name, own in rates.items()
    ]
    print_table([model, *(measure.name for measure in MEASURES)], [*rows, ["Headrace over llama.cpp's best", *ratios]])


def print_sizes(folder: Path, quantization: str) -> None:
    """Ours is what the text model holds without its draft layer, and the peer's is its file."""
    weights, _ = Loader(folder, Options.model_validate(dict(quantization=quantization))).weigh(lean=True)
    theirs = {format: peer.converted(folder, format).stat().st_size for format in PEER_FORMATS[quantization]}
    print_table(
        ["Weights", "MB"],
        [[name, f"{size / 1e6:,.0f}"] for name, size in ({quantization: weights[0]} | theirs).items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mini", SMOLLM2], help="stand-in sizes, hub names or folders")
    parser.add_argument("--quantization", choices=PEER_FORMATS, default="w8a8")
    parser.add_argument("--threads", type=int, default=usable_threads())
    parser.add_argument("--rounds", type=int, default=3, help="each time is the best of this many")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    for model in arguments.models:
        rates = compare(model, arguments.quantization, arguments.threads, arguments.rounds)
        if arguments.json:
            print(json.dumps({"model": model, "measures": [measure.name for measure in MEASURES], "rates": rates}))
        else:
            print_rates(model, rates)
            print_sizes(model_folder(model), arguments.quantization)


if __name__ == "__main__":
    main()
