"""Compares Headrace over HTTP with llama.cpp or OpenVINO, in one interleaved run: prefill, decode, and 16 streams."""

import argparse
import json
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks import openvino_peer, peer, servers
from benchmarks.models import SMOLLM2, model_folder, random_prompt
from benchmarks.plots import save_bars
from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.core.system import usable_threads
from headrace.models.registry import Architecture
from headrace.service.loading import Loader

# llama.cpp runs with every combination of these formats and flash attention settings. Its best on each measure counts.
PEER_FORMATS = {"w8a8": ("Q8_0", "BF16"), "w4a8": ("Q4_0",)}
PEER_ATTENTION = ("on", "off")
# Some machines evict idle pages of a mapped file, which llama.cpp would then read again while it is timed.
PEER_FLAGS = ("-np", "16", "-c", "8192", "-kvu", "--load-mode", "none")
OUR_FLAGS = ("--speculate", "off", "--no-prefix-cache")
PAUSE_SECONDS = 0.3  # This lets the previous server's threads stop spinning.


@dataclass(frozen=True)
class Measure:
    name: str
    streams: int
    prompt: int
    decoded: int  # The output tokens after the first. If there are none, the rate counts prompt tokens.

    @property
    def reply_lengths(self) -> set[int]:
        return {1, 1 + self.decoded}

    def rate(self, seconds: dict[int, float]) -> float:
        if not self.decoded:
            return self.streams * self.prompt / seconds[1]
        return self.streams * self.decoded / (seconds[1 + self.decoded] - seconds[1])


PREFILL = Measure("Prefill", streams=1, prompt=512, decoded=0)
DECODE = Measure("Decode", streams=1, prompt=16, decoded=128)
STREAMS = Measure("16 streams", streams=16, prompt=16, decoded=32)
MEASURES = PREFILL, DECODE, STREAMS


def llama_cpp(folder: Path, threads: int, formats: Sequence[str]) -> Iterator[AbstractContextManager[servers.Server]]:
    for format, attention in product(formats, PEER_ATTENTION):
        for repacking in repacking_flags(format):
            yield servers.llama_cpp(folder, threads, format, "-fa", attention, *repacking, *PEER_FLAGS)


def repacking_flags(format: str) -> list[tuple[str, ...]]:
    """With K-quants, llama.cpp decodes faster if it repacks the weights, and prefills faster if it does not."""
    return [(), ("--no-repack",)] if "_K" in format else [()]


def openvino(folder: Path, threads: int, _: Sequence[str]) -> Iterator[AbstractContextManager[openvino_peer.Pipeline]]:
    return (openvino_peer.pipeline(folder, threads, setting) for setting in openvino_peer.SETTINGS)


PEERS = {"llama.cpp": llama_cpp, "OpenVINO": openvino}


def compare(
    model: str,
    against: str,
    quantization: str,
    formats: Sequence[str],
    threads: int,
    rounds: int,
    measures: Sequence[Measure],
) -> dict[str, list[float]]:
    """Returns each server's tokens a second on each measure. Headrace is the first server.

    If `quantization` is one of llama.cpp's formats, both sides serve the same GGUF file.
    """
    folder = model_folder(model)
    vocabulary = Architecture.read(folder).config.vocab_size
    if quantization in PEER_FORMATS:
        ours = servers.headrace(folder, threads, "--quantization", quantization, *OUR_FLAGS)
    else:
        ours = servers.headrace(peer.converted(folder, quantization), threads, *OUR_FLAGS)
    return time_servers(model, [ours, *PEERS[against](folder, threads, formats)], vocabulary, rounds, measures)


def time_servers(
    model: str, starts: Sequence[AbstractContextManager], vocabulary: int, rounds: int, measures: Sequence[Measure]
) -> dict[str, list[float]]:
    """Starts all the servers, and returns each one's tokens a second on each measure. They take turns."""
    rng = random.Random(0)
    with ExitStack() as stack:
        running = [stack.enter_context(each) for each in starts]
        best: dict[tuple[str, Measure], dict[int, float]] = defaultdict(dict)
        for number in range(rounds):
            print(f"{model}: round {number + 1} of {rounds}", file=sys.stderr)
            for measure in measures:
                for server in running:
                    time.sleep(PAUSE_SECONDS)
                    for length in measure.reply_lengths:
                        prompts = [random_prompt(measure.prompt, rng, vocabulary) for _ in range(measure.streams)]
                        seconds = server.seconds_for(prompts, length)
                        times = best[server.name, measure]
                        times[length] = min(seconds, times.get(length, seconds))
    return {server.name: [measure.rate(best[server.name, measure]) for measure in measures] for server in running}


def gains(rates: dict[str, list[float]]) -> list[float]:
    """Returns Headrace's rate divided by the peer's best, on each measure."""
    return [ours / max(theirs) for ours, *theirs in zip(*rates.values(), strict=True)]


def print_rates(model: str, against: str, rates: dict[str, list[float]], measures: Sequence[Measure]) -> None:
    rows = [
        [name.removesuffix(" ".join(PEER_FLAGS)).strip(), *(f"{r:,.0f}" for r in own)] for name, own in rates.items()
    ]
    last = [f"Headrace over {against}'s best", *(f"**{gain:.2f}x**" for gain in gains(rates))]
    print_table([model, *(measure.name for measure in measures)], [*rows, last])


def print_sizes(folder: Path, quantization: str, formats: Sequence[str]) -> None:
    """Prints the bytes of Headrace's text model without its MTP layer, and the size of llama.cpp's file."""
    weights, _ = Loader(folder, Options.model_validate(dict(quantization=quantization))).rank_sizes(lean=True)
    theirs = {format: peer.converted(folder, format).stat().st_size for format in formats}
    print_table(
        ["Weights", "MB"],
        [[name, f"{size / 1e6:,.0f}"] for name, size in ({quantization: weights[0].total_bytes} | theirs).items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mini", SMOLLM2], help="stand-in sizes, hub names or folders")
    parser.add_argument("--against", choices=PEERS, default="llama.cpp")
    parser.add_argument("--quantization", default="w8a8", help="w8a8, w4a8, or a GGUF format such as Q4_K_M")
    parser.add_argument("--peer-formats", nargs="+", help="llama.cpp's, if memory is too small for all the usual ones")
    parser.add_argument("--threads", type=int, default=usable_threads())
    parser.add_argument("--rounds", type=int, default=3, help="each time is the best of this many")
    parser.add_argument("--only", choices=[measure.name for measure in MEASURES], help="take only this measure")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    measures = [measure for measure in MEASURES if arguments.only in (None, measure.name)]
    quantization = arguments.quantization
    formats = arguments.peer_formats or PEER_FORMATS.get(quantization, [quantization])
    bars = []
    for model in arguments.models:
        rates = compare(model, arguments.against, quantization, formats, arguments.threads, arguments.rounds, measures)
        for measure, gain in zip(measures, gains(rates), strict=True):
            bars.append((f"{Path(model).name}: {measure.name.lower()}", gain, model))
        if arguments.json:
            print(json.dumps({"model": model, "measures": [measure.name for measure in measures], "rates": rates}))
            continue
        print_rates(model, arguments.against, rates, measures)
        if arguments.against == "llama.cpp" and quantization in PEER_FORMATS:
            print_sizes(model_folder(model), quantization, formats)
    if arguments.plot:
        save_bars(arguments.plot, f"Tokens a second, over {arguments.against}'s best", bars)


if __name__ == "__main__":
    main()
