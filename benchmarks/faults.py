"""Kills, stalls and cancels at every stage of a split service under load, and compares each reply with one process's.

It ends with a pool that has to grow and then drain.
"""

import argparse
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from typing import Any

from PIL import Image

from benchmarks.report import print_table
from benchmarks.split import Served, started, until
from standins import TOY
from standins.media import data_url, encode_image

REQUESTS, WORDS, REPLY_TOKENS = 4, 900, 300
RESUMED = "headrace:resumed_requests_total"
VICTIMS = {"encode": "encode", "prefill": "prefill", "transfer": "decode", "decode": "decode"}


def fresh_request(source: random.Random) -> dict[str, Any]:
    noise = Image.frombytes("RGB", (700, 700), source.randbytes(3 * 700 * 700))
    text = " ".join(source.choices(["red", "what", "is", "colour", "this", "call", "sum"], k=WORDS))
    content = [{"type": "image_url", "image_url": {"url": data_url(encode_image(noise, "JPEG"))}}]
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]
    drawing = dict(seed=source.getrandbits(32), temperature=1, logprobs=True, return_token_ids=True)
    return dict(messages=messages, max_tokens=REPLY_TOKENS, ignore_eos=True, **drawing)


def listen(served: Served, body: dict[str, Any], heard: list[Any], hang_up: threading.Event | None = None) -> list[Any]:
    def read() -> None:
        for event in served.stream(body):
            heard.extend(event.get("token_ids") or ())
            scores.extend(entry["logprob"] for entry in (event["logprobs"] or {}).get("content") or ())

    scores: list[float] = []
    if not hang_up:
        read()
        return [heard, scores]
    with served.http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}):
        hang_up.wait()
    return []


def is_at(stage: str, served: Served, heard: list[list[int]]) -> bool:
    """Pages flow for as long as a prompt is computed, so a decode worker that holds one is then taking them."""
    loads = {worker["role"]: worker["load"] for worker in served.workers()}
    if stage == "transfer":
        return loads["prefill"]["backlog"] > 0 and loads["decode"]["running"] > sum(map(bool, heard))
    return any(20 < len(own) < REPLY_TOKENS for own in heard) if stage == "decode" else loads[stage]["backlog"] > 0


def one_fault(fault: str, stage: str, split: Served, whole: Served, source: random.Random) -> list[object]:
    bodies, hang_up = [fresh_request(source) for _ in range(REQUESTS)], threading.Event()
    expected = [listen(whole, body, []) for body in bodies]
    heard: list[list[int]] = [[] for _ in bodies]
    before, (victim,) = split.metric(RESUMED), split.workers(VICTIMS[stage])
    with ThreadPoolExecutor(2 * REQUESTS) as pool:
        replies = [pool.submit(listen, split, body, own) for body, own in zip(bodies, heard, strict=True)]
        for _ in range(REQUESTS * (fault == "cancel")):
            pool.submit(listen, split, fresh_request(source) | dict(max_tokens=100_000), [], hang_up)
        until(lambda: is_at(stage, split, heard), pause=0.005)
        began = time.monotonic()
        hang_up.set()
        if fault != "cancel":
            os.kill(victim["pid"], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        same = sum(reply.result() == own for reply, own in zip(replies, expected, strict=True))
    seconds = time.monotonic() - began
    until(lambda: split.is_idle() and len(split.workers()) == 3 and not split.metric("headrace:open_requests"))
    return [fault, stage, f"{same} of {REQUESTS}", int(split.metric(RESUMED) - before), f"{seconds:.0f}"]


def grow_and_drain(source: random.Random) -> None:
    def states() -> list[str]:
        return [worker["state"] for worker in served.workers("prefill")]

    def keep_asking() -> None:
        while not enough.is_set():
            list(served.stream(dict(prompt=source.choices(range(400), k=4000), max_tokens=2)))

    with started(TOY, "--prefill", "1-2", "--decode", 1) as served, ThreadPoolExecutor(4) as pool:
        served.connect()
        enough, times = threading.Event(), [time.monotonic()]
        askers = [pool.submit(keep_asking) for _ in range(4)]
        for wanted in (["ready", "ready"], ["ready", "draining"], ["ready"]):
            until(lambda wanted=wanted: sorted(states()) == sorted(wanted), 300, pause=0.5)
            times.append(time.monotonic())
            enough.set()
        for asker in askers:
            asker.result()
        spans = [f"{after - before:.0f}" for before, after in pairwise(times)]
        print_table(["Seconds until a second worker is ready", "Idle until it drains", "Until it is gone"], [spans])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    source = random.Random(0)
    with started(TOY) as whole, started(TOY, "--encode", 1, "--prefill", 1, "--decode", 1) as split:
        pair = split.connect(), whole.connect()
        rows = [one_fault(*case, *pair, source) for case in product(("kill", "stall", "cancel"), VICTIMS)]
    print_table(["Fault", "Stage", "Unchanged", "Routed again", "Seconds until all had ended"], rows)
    grow_and_drain(source)
    sys.exit(any(row[2] != f"{REQUESTS} of {REQUESTS}" for row in rows))


if __name__ == "__main__":
    main()
