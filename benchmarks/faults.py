"""Kills and stalls workers, and cancels requests, in every phase of a disaggregated service under load.

Each output is compared with that of one process. The last part makes the autoscaler add a worker and then drain it.
"""

import argparse
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any

from PIL import Image

from benchmarks.report import print_table
from benchmarks.split import ServerProcess, started, until
from standins import TOY
from standins.media import data_url, encode_image

NUM_REQUESTS = 4
PROMPT_WORDS = 900
OUTPUT_TOKENS = 300
RESUMED_METRIC = "headrace:resumed_requests_total"
# The role of the worker that suffers the fault in each phase.
ROLE_BY_PHASE = {"encode": "encode", "prefill": "prefill", "transfer": "decode", "decode": "decode"}


@dataclass
class Generated:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def random_request(rng: random.Random) -> dict[str, Any]:
    """Returns a chat request with an image and a long text that no cache has."""
    noise = Image.frombytes("RGB", (700, 700), rng.randbytes(3 * 700 * 700))
    text = " ".join(rng.choices(["red", "what", "is", "colour", "this", "call", "sum"], k=PROMPT_WORDS))
    image = {"type": "image_url", "image_url": {"url": data_url(encode_image(noise, "JPEG"))}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": text}]}]
    sampling = dict(seed=rng.getrandbits(32), temperature=1, logprobs=True, return_token_ids=True)
    return dict(messages=messages, max_tokens=OUTPUT_TOKENS, ignore_eos=True, **sampling)


def stream_into(server: ServerProcess, body: dict[str, Any], output: Generated) -> Generated:
    """Appends to `output` as tokens arrive, so that another thread can watch the progress."""
    for event in server.stream(body):
        output.token_ids.extend(event.get("token_ids") or ())
        entries = (event["logprobs"] or {}).get("content") or ()
        output.logprobs.extend(entry["logprob"] for entry in entries)
    return output


def stream_until(server: ServerProcess, body: dict[str, Any], disconnect: threading.Event) -> None:
    with server.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}):
        disconnect.wait()


def is_in_phase(phase: str, server: ServerProcess, outputs: list[Generated]) -> bool:
    loads = {worker["role"]: worker["load"] for worker in server.workers()}
    if phase == "transfer":
        # Pages flow throughout a prefill. So a request that runs on the decode worker with no output is receiving them.
        num_decoding = sum(1 for output in outputs if output.token_ids)
        return loads["prefill"]["backlog"] > 0 and loads["decode"]["running"] > num_decoding
    if phase == "decode":
        return any(20 < len(output.token_ids) < OUTPUT_TOKENS for output in outputs)
    return loads[phase]["backlog"] > 0


def run_fault(fault: str, phase: str, split: ServerProcess, single: ServerProcess, rng: random.Random) -> list[object]:
    """Causes one fault on the disaggregated server, and returns a row of the table."""
    bodies = [random_request(rng) for _ in range(NUM_REQUESTS)]
    expected = [stream_into(single, body, Generated()) for body in bodies]
    outputs = [Generated() for _ in bodies]
    resumed_before = split.metric(RESUMED_METRIC)
    (victim,) = split.workers(ROLE_BY_PHASE[phase])
    disconnect = threading.Event()
    with ThreadPoolExecutor(2 * NUM_REQUESTS) as threads:
        futures = [threads.submit(stream_into, split, *pair) for pair in zip(bodies, outputs, strict=True)]
        if fault == "cancel":
            for _ in range(NUM_REQUESTS):
                threads.submit(stream_until, split, random_request(rng) | dict(max_tokens=100_000), disconnect)
        until(lambda: is_in_phase(phase, split, outputs), pause=0.005)
        fault_time = time.monotonic()
        if fault == "cancel":
            disconnect.set()
        else:
            os.kill(victim["pid"], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        num_unchanged = sum(future.result() == output for future, output in zip(futures, expected, strict=True))
    seconds = time.monotonic() - fault_time
    until(lambda: split.is_idle() and len(split.workers()) == 3 and not split.metric("headrace:open_requests"))
    num_resumed = int(split.metric(RESUMED_METRIC) - resumed_before)
    return [fault, phase, f"{num_unchanged} of {NUM_REQUESTS}", num_resumed, f"{seconds:.0f}"]


def grow_and_drain(rng: random.Random) -> None:
    """Overloads one prefill worker until a second is ready, and then stops and waits until one has drained."""

    def prefill_states() -> list[str]:
        return sorted(worker["state"] for worker in server.workers("prefill"))

    def send_prompts() -> None:
        while not stop.is_set():
            list(server.stream(dict(prompt=rng.choices(range(400), k=4000), max_tokens=2)))

    stop = threading.Event()
    with started(TOY, "--prefill", "1-2", "--decode", 1) as server, ThreadPoolExecutor(4) as threads:
        server.connect()
        times = [time.monotonic()]
        clients = [threads.submit(send_prompts) for _ in range(4)]
        for states in (["ready", "ready"], ["draining", "ready"], ["ready"]):
            until(lambda states=states: prefill_states() == states, 300, pause=0.5)
            times.append(time.monotonic())
            stop.set()
        for client in clients:
            client.result()
        durations = [f"{end - start:.0f}" for start, end in pairwise(times)]
        print_table(["Seconds until a second worker is ready", "Idle until it drains", "Until it is gone"], [durations])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rng = random.Random(0)
    with started(TOY) as single, started(TOY, "--encode", 1, "--prefill", 1, "--decode", 1) as split:
        split.connect()
        single.connect()
        cases = product(("kill", "stall", "cancel"), ROLE_BY_PHASE)
        rows = [run_fault(fault, phase, split, single, rng) for fault, phase in cases]
    print_table(["Fault", "Stage", "Unchanged", "Routed again", "Seconds until all had ended"], rows)
    grow_and_drain(rng)
    if any(row[2] != f"{NUM_REQUESTS} of {NUM_REQUESTS}" for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
