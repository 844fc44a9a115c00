"""Measures pipeline parallelism.

`speed` compares two stages of one thread with one process of one thread, on this machine. `machines` serves a model
from two Ray nodes that each have too little memory for it, and then kills stages and cuts the link between the nodes.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import psutil

from benchmarks import namespaces, servers
from benchmarks.models import model_folder, random_prompt
from benchmarks.report import interleave, print_table, ratio
from benchmarks.speed import DECODE, OUR_FLAGS, STREAMS, Measure
from benchmarks.split import ServerProcess, started, until
from headrace.core.sizes import format_size

TWO_STAGES = ("--pipeline-parallel-size", "2")
MEASURES = Measure("Prefill of 4,096", streams=1, prompt=4096, decoded=0), DECODE, STREAMS
LINK_DELAY_SECONDS = 0.001
CUT_SECONDS = 10
NUM_STREAMS = 3


def speed(arguments: argparse.Namespace) -> None:
    folder = model_folder(arguments.model)
    rng = random.Random(0)

    def rate(server: servers.Server, measure: Measure) -> float:
        def seconds(length: int) -> float:
            return server.seconds_for([random_prompt(measure.prompt, rng) for _ in range(measure.streams)], length)

        return measure.rate({length: seconds(length) for length in measure.reply_lengths})

    flags = (*OUR_FLAGS, "--max-model-len", "8192")
    with servers.headrace(folder, 1, *flags) as alone, servers.headrace(folder, 1, *flags, *TWO_STAGES) as stages:
        results = [
            interleave({each.name: partial(rate, each, measure) for each in (alone, stages)}, arguments.rounds)
            for measure in MEASURES
        ]
    rows = [
        ["One process of one thread, tokens/s", *(f"{statistics.median(each[alone.name]):.0f}" for each in results)],
        ["Two stages of one thread, over that", *(ratio(each[stages.name], each[alone.name]) for each in results)],
    ]
    print_table([arguments.model, *(measure.name for measure in MEASURES)], rows)


def _logprobs(server: ServerProcess, fault: Callable[[], object] = lambda: None) -> list[list[Any]]:
    """Runs several seeded streams, and has the fault happen once each has its first tokens."""
    rng = random.Random(0)
    body = dict(max_tokens=64, temperature=1, ignore_eos=True, logprobs=2)
    streams = [server.stream(body | dict(prompt=random_prompt(200, rng), seed=seed)) for seed in range(NUM_STREAMS)]
    first_events = [list(islice(stream, 1)) for stream in streams]
    fault()
    return [
        [entry for event in chain(first, stream) for entry in event["logprobs"]["top_logprobs"]]
        for first, stream in zip(first_events, streams, strict=True)
    ]


def _stage_pids(server: ServerProcess) -> list[int]:
    return [stage["pid"] for stage in server.workers()[0]["stages"]]


def _peak_memory(pid: int) -> str:
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return format_size(1024 * int(line.split()[1]))


def machines(arguments: argparse.Namespace) -> None:
    folder = model_folder(arguments.model)
    namespaces.enter_own_namespace("benchmarks.pipeline")
    with namespaces.two_nodes(LINK_DELAY_SECONDS) as nodes:
        with started(folder) as alone:
            expected = _logprobs(alone.connect())
            print(f"One process holds {format_size(int(alone.metric('headrace:weight_bytes')))} of weights.")

        def cut_link() -> None:
            nodes.link.is_cut = True
            time.sleep(CUT_SECONDS)
            nodes.link.is_cut = False

        flags = (*TWO_STAGES, "--ray-address", namespaces.HEAD_ADDRESS, "--memory", arguments.memory)
        with started(folder, *flags, environment=nodes.environment) as server:
            server.connect()
            faults: dict[str, Callable[[], object]] = {
                "None": lambda: None,
                "Stage 1 is killed": lambda: os.kill(_stage_pids(server)[1], signal.SIGKILL),
                f"The link is cut for {CUT_SECONDS} s": cut_link,
                "Stage 0 is killed": lambda: os.kill(_stage_pids(server)[0], signal.SIGKILL),
            }
            rows = []
            all_pids = set(_stage_pids(server))
            for name, fault in faults.items():
                started_at = time.monotonic()
                is_same = _logprobs(server, fault) == expected
                pids = _stage_pids(server)
                all_pids.update(pids)
                peaks = ", ".join(map(_peak_memory, pids))
                rows.append([name, "Same" if is_same else "DIFFERENT", f"{time.monotonic() - started_at:.0f}", peaks])
            read_bytes = server.metric("headrace:expert_read_bytes_total")
            print(server.log)
        with contextlib.suppress(TimeoutError):
            until(lambda: not any(map(psutil.pid_exists, all_pids)), seconds=10)
        print_table(["Fault", "Log-probabilities", "Seconds", "The stages' peak memory"], rows)
        print(f"Expert bytes read: {read_bytes:.0f}. Stages left behind: {sum(map(psutil.pid_exists, all_pids))}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["speed", "machines"])
    parser.add_argument("--model", default="mini")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", default="1.5GB", help="of each node, for `machines`")
    arguments = parser.parse_args()
    {"speed": speed, "machines": machines}[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
