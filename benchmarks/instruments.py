"""Tests the instruments: whether they find each drill, raise false alarms, or slow down what they measure."""

import argparse
import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import Any

from benchmarks.models import model_folder, random_prompt
from benchmarks.report import interleave, print_table, seconds_of
from headrace import LLM, SamplingParams
from headrace.feedback.bench.comparison import Ratio
from headrace.feedback.drills import DRILLS
from headrace.feedback.report import Report
from headrace.feedback.target import Target
from headrace.feedback.trace.recorder import ServiceRecorder


def run(*arguments: object) -> tuple[Report, float]:
    """Runs a `headrace` command as a user would. Returns its report and its seconds, which include starting Python."""
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "headrace", *map(str, arguments), "--json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not done.stdout:
        raise RuntimeError(done.stderr)
    return Report.model_validate(json.loads(done.stdout)), time.perf_counter() - started


def drills(model: str, runs: int) -> None:
    rows: list[list[Any]] = []
    for name, drill in DRILLS.items():
        # A row of `tiny` has so few tiles that normalising it again for each costs too little to be found.
        drill_model = "mini" if (name, model) == ("repeated-normalisation", "tiny") else model
        report, _ = run(
            "--drill",
            name,
            drill.command,
            model_folder(drill_model),
            *Target(drill_model).with_settings(drill.options).flags,
        )
        first = report.alarms[0] if report.alarms else None
        found = first is not None and drill.place in str(first.place)
        rows.append([name, drill.command, "yes" if found else "NO", first and f"{first.place.op} {first.place.layer}"])
    print_table(["Drill", "Command", "Found", "The first finding's place"], rows)


def clean(model: str, runs: int) -> None:
    rows = []
    for command in ("check", "trace"):
        reports, seconds = zip(*(run(command, model_folder(model)) for _ in range(runs)), strict=True)
        alarms = [finding.title for report in reports for finding in report.alarms]
        accounted = [share for report in reports if isinstance(share := report.setup.get("accounted_share"), float)]
        least = f"{min(accounted):.1%}" if accounted else ""
        rows.append([command, runs, "; ".join(alarms) or "none", f"{min(seconds):.0f} to {max(seconds):.0f}", least])
    print_table(["Command", "Runs", "Alarms", "Seconds", "Least time accounted for"], rows)


def same(model: str, runs: int) -> None:
    """Counts the false differences that `bench` finds when B is a third server with A's flags."""
    workload = "--requests", 4, "--input-len", 64, "--output-len", 32
    reports = [run("bench", model_folder(model), "--against", "speculate=auto", *workload)[0] for _ in range(runs)]
    num_different = sum(any(finding.kind == "difference" for finding in report.findings) for report in reports)
    print(f"{num_different} of {runs} comparisons of a server with itself found a difference on any measure")


def overhead(model: str, runs: int) -> None:
    with LLM(model_folder(model), speculate="off", prefix_cache=False) as llm:
        gc.freeze()  # A server does this too.
        service = llm._service
        prompt = random_prompt(4, random.Random(0))
        generate = partial(llm.generate, prompt, SamplingParams(max_tokens=16, temperature=0, ignore_eos=True))

        def traced() -> float:
            recorder = service.thread.between_steps(lambda: ServiceRecorder(service, 60)).result()
            try:
                return seconds_of(generate)
            finally:
                service.thread.between_steps(recorder.detach).result()

        times = interleave({"off": partial(seconds_of, generate), "on": traced}, 5 * runs)
    print(
        f"Decoding's time with tracing over its time without, and a 99% interval: {Ratio.of(times['on'], times['off'])}"
    )


def main() -> None:
    trials = {trial.__name__: trial for trial in (drills, clean, same, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--runs", type=int, default=20)
    arguments = parser.parse_args()
    trials[arguments.trial](arguments.model, arguments.runs)


if __name__ == "__main__":
    main()
