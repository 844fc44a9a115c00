"""Measures how well `headrace plan --as-given` predicts a real server's throughput and peak memory. Linux only."""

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

# Each is a model, its flags and a workload.
CONFIGURATIONS = [
    ("mini", "--quantization none", Workload(concurrency=1, input_len=48, output_len=64)),
    ("mini", "--kv-cache-dtype int8", Workload(concurrency=16, input_len=48, output_len=32)),
    ("mini", "--memory 2.3GB", Workload(concurrency=2, input_len=1024, output_len=8)),
    ("mini", "--tensor-parallel-size 2 --no-prefix-cache", Workload(concurrency=3, input_len=128, output_len=48)),
    (SMOLLM2, "", Workload(concurrency=8, input_len=192, output_len=48)),
    (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "--quantization none",
        Workload(concurrency=2, input_len=768, output_len=96),
    ),
]


def compare(model: str, flags: str, workload: Workload, rounds: int) -> list[str]:
    folder = model_folder(model)
    model_flags = [*flags.split(), "--speculate", "off"]
    workload_fields = workload.model_dump(exclude_unset=True)
    workload_flags = [f"--{name.replace('_', '-')}={value}" for name, value in workload_fields.items()]

    # Both functions return the tokens a second, and the peak bytes of the largest rank.
    def predict() -> tuple[float, float]:
        tables = run("plan", folder, "--as-given", *model_flags, *workload_flags)[0].tables
        return tables["load"][0]["tokens_per_second"], tables["pools"][0]["peak_bytes"]

    def measure(server: ServerClient, process: psutil.Process) -> tuple[float, float]:
        metrics = summarize_timings(send_workload(server, workload, workload.conversations()), workload)
        ranks = [process, *process.children(recursive=True)]
        return metrics["tokens_per_second"], max(peak_bytes(rank.pid) for rank in ranks)

    with started(folder, *model_flags) as served, connect_to(Target(served.connect().url)) as server:
        variants = dict(predicted=predict, measured=partial(measure, server, psutil.Process(served.process.pid)))
        results = interleave(variants, rounds)
    predicted_rates, predicted_peaks = zip(*results["predicted"], strict=True)
    measured_rates, measured_peaks = zip(*results["measured"], strict=True)
    # Memory is compared after the first round only, because the prefix cache grows with each later round.
    predicted_peak = predicted_peaks[0]
    measured_peak = measured_peaks[0]
    median_rates = f"{statistics.median(predicted_rates):.3g} / {statistics.median(measured_rates):.3g}"
    return [
        f"{model.rpartition('/')[2]} {flags}",
        f"{workload.concurrency} x ({workload.input_len} + {workload.output_len})",
        f"{median_rates}: {ratio(predicted_rates, measured_rates)}",
        f"{predicted_peak / 1e6:,.0f} / {measured_peak / 1e6:,.0f}: {predicted_peak / measured_peak:.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    header = ["", "Requests at once x (prompt + reply)", "Tokens a second, predicted / measured", "Peak MB, likewise"]
    print_table(header, (compare(model, flags, workload, rounds) for model, flags, workload in CONFIGURATIONS))


if __name__ == "__main__":
    main()
