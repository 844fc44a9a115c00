"""How well `headrace plan --as-given` predicts a real server's throughput and peak memory. Linux only."""

import argparse
import statistics
from functools import partial

import psutil

from benchmarks.instruments import run
from benchmarks.memory import peak_bytes
from benchmarks.models import SMOLLM2, model_folder
from benchmarks.report import print_table, ratio
from benchmarks.split import started
from headrace.feedback.bench.comparison import interleave
from headrace.feedback.bench.load import send_workload, summarize_timings
from headrace.feedback.bench.workload import Workload
from headrace.feedback.servers import ServerClient, connect_to
from headrace.feedback.target import Target

# A model, its flags; and the requests at once, with the tokens of their prompts and replies.
CONFIGURATIONS = [
    ("mini", "--quantization none", (1, 48, 64)),
    ("mini", "--kv-cache-dtype int8", (16, 48, 32)),
    ("mini", "--memory 2.3GB", (2, 1024, 8)),
    ("mini", "--tensor-parallel-size 2 --no-prefix-cache", (3, 128, 48)),
    (SMOLLM2, "", (8, 192, 48)),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization none", (2, 768, 96)),
]


def compare(model: str, flags: str, load: tuple[int, int, int], rounds: int) -> list[str]:
    folder, words = model_folder(model), [*flags.split(), "--speculate", "off"]
    sizes = dict(zip(("concurrency", "input_len", "output_len"), load, strict=True))
    workload, asked = Workload(**sizes), [f"--{name.replace('_', '-')}={size}" for name, size in sizes.items()]

    def predict() -> tuple[float, float]:
        tables = run("plan", folder, "--as-given", *words, *asked)[0].tables
        return tables["load"][0]["tokens_per_second"], tables["pools"][0]["peak_bytes"]

    def measure(server: ServerClient, process: psutil.Process) -> tuple[float, float]:
        rate = summarize_timings(send_workload(server, workload, workload.conversations()), workload)[
            "tokens_per_second"
        ]
        return rate, max(peak_bytes(each.pid) for each in (process, *process.children(recursive=True)))

    with started(folder, *words) as served, connect_to(Target(served.connect().url)) as server:
        variants = dict(plan=predict, real=partial(measure, server, psutil.Process(served.process.pid)))
        results = interleave(variants, rounds)
    (predicted, planned), (measured, peaks) = (zip(*results[name], strict=True) for name in variants)
    # A plan is for one round, and the prefix cache keeps what later ones add.
    memory = f"{planned[0] / 1e6:,.0f} / {peaks[0] / 1e6:,.0f}: {planned[0] / peaks[0]:.3f}"
    rates = f"{statistics.median(predicted):.3g} / {statistics.median(measured):.3g}: {ratio(predicted, measured)}"
    return [f"{model.rpartition('/')[2]} {flags}", "{} x ({} + {})".format(*load), rates, memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    header = ["", "Requests at once x (prompt + reply)", "Tokens a second, predicted / measured", "Peak MB, likewise"]
    print_table(header, (compare(*each, rounds) for each in CONFIGURATIONS))


if __name__ == "__main__":
    main()
