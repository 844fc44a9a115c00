"""Reads or makes up coding agents' conversations, and sends them to a server."""

import random
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from benchmarks.models import random_prompt
from benchmarks.report import seconds_of
from benchmarks.servers import Server
from headrace.core.tokens import common_length
from headrace.feedback.bench.workload import Workload

Turn = tuple[list[int], int]  # A turn is a prompt and the length of its output.
Session = list[Turn]

TURNS = 12


@dataclass(frozen=True)
class Outcome:
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def reused(self) -> float:
        return self.cached_tokens / self.prompt_tokens


def read_trace(path: Path) -> list[Session]:
    trace = Workload(trace=path).conversations()
    return [
        [(trace.prompt(turn, f"{number} {index}", "", 49152), turn.output_length) for index, turn in enumerate(turns)]
        for number, turns in enumerate(trace.turns)
    ]


def made_up_trace(count: int = 4, num_turns: int = TURNS) -> list[Session]:
    """Each turn rewrites the last few tokens, or now and then most of the history, and adds some more."""
    rng = random.Random(0)
    sessions = []
    for _ in range(count):
        turns = [(random_prompt(1000, rng), 12)]
        for _ in range(num_turns - 1):
            history = turns[-1][0]
            kept = 900 if rng.random() < 0.05 else len(history) - rng.choice([2, 2, 2, 2, 6, 22])
            added = random_prompt(int(rng.lognormvariate(4.8, 1.1)), rng)
            turns.append((history[:kept] + added, rng.randint(6, 50)))
        sessions.append(turns)
    return sessions


def reusable(sessions: list[Session]) -> float:
    """Returns the share of prompt tokens that an unlimited cache with a snapshot at every position would reuse."""
    prompts = [array("i", prompt).tobytes() for turns in sessions for prompt, _ in turns]
    reused = sum(max((common_length(a, b) for b in prompts[:n]), default=0) for n, a in enumerate(prompts))
    return reused / sum(len(prompt) for turns in sessions for prompt, _ in turns)


def converse(replicas: Sequence[Server], sessions: list[Session]) -> Outcome:
    """Sessions run side by side, each turn as soon as the last has ended. A session keeps to one replica."""
    cached: list[int] = []

    def follow(server: Server, turns: Session) -> None:
        for prompt, length in turns:
            # The output is sampled. A greedy one would soon loop, and draft tokens would be accepted far too often.
            usage = server.complete(prompt, length, temperature=1, seed=0)["usage"]
            cached.append(usage["prompt_tokens_details"]["cached_tokens"])

    with ThreadPoolExecutor(len(sessions)) as threads:
        seconds = seconds_of(lambda: list(threads.map(follow, cycle(replicas), sessions)))
    return Outcome(seconds, sum(len(prompt) for turns in sessions for prompt, _ in turns), sum(cached))
