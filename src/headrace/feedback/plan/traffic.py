"""The requests that a plan is made for."""

import re
from array import array
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from headrace.core.errors import LoadError
from headrace.core.sizes import ceil_div
from headrace.core.tokens import Tokens
from headrace.feedback.bench.workload import Conversations, TraceRequest

_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_DEMAND = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([kmbgt]?) ?/ ?([0-9]{1,9}(?:\.[0-9]+)?)? ?(s|min|h|d)")


def tokens_per_second(demand: str) -> float:
    parts = _DEMAND.fullmatch(demand.strip().lower())
    if not parts or not float(parts[1]) or not float(parts[3] or 1):
        raise LoadError(f"--demand takes tokens over a time, such as 62T/6d or 5000/s, not {demand!r}")
    return float(parts[1]) * _SCALES[parts[2]] / (float(parts[3] or 1) * _SECONDS[parts[4]])


@dataclass(frozen=True)
class TrafficSummary:
    """Means of a request."""

    longest: int  # of any, with its reply
    prompt: float
    fresh: float  # of its prompt's tokens, those that no earlier request had
    reply: float
    prefill_context: float  # where a fresh token lies
    decode_context: float


class Traffic:
    """Some conversations, repeated or cut to at least `requests`. Each repeat has other tokens."""

    def __init__(self, source: Conversations, requests: int | None = None) -> None:
        self._block, self._own_tokens = source.block_size, 0
        self._names: dict[tuple[int, int], int] = {}
        self.turns: list[list[TraceRequest]] = []
        self._originals, left = len(source.turns), requests or sum(map(len, source.turns))
        for turns in cycle(source.turns):
            if left <= 0:
                break
            self.turns.append(turns)
            left -= len(turns)

    def prompt(self, conversation: int, turn: TraceRequest) -> Tokens:
        """A block is one number over and over: the simulated model reads no token."""
        repeat, self._own_tokens = conversation // self._originals, self._own_tokens + 1
        names = turn.hash_ids[: ceil_div(turn.input_length, self._block)]
        numbers = [self._names.setdefault((repeat, name), len(self._names) + 1) for name in names]
        tokens = np.full(turn.input_length, -self._own_tokens, np.int32)
        known = np.repeat(np.array(numbers, np.int32), self._block)[: turn.input_length]
        tokens[: len(known)] = known
        return array("i", tokens.tobytes())

    def summary(self, reuses: bool) -> TrafficSummary:
        seen, rows = set[tuple[int, int]](), []
        for number, turns in enumerate(self.turns):
            for turn in turns:
                names = [(number // self._originals, name) for name in turn.hash_ids]
                shared = next((index for index, name in enumerate(names) if name not in seen), len(names)) * reuses
                seen.update(names)
                rows.append((turn.input_length, max(1, turn.input_length - shared * self._block), turn.output_length))
        prompt, fresh, reply = np.array(rows, float).T
        contexts = np.average(prompt - fresh / 2, weights=fresh), np.average(prompt + reply / 2, weights=reply)
        means = map(float, (prompt.mean(), fresh.mean(), reply.mean(), *contexts))
        return TrafficSummary(int((prompt + reply).max()), *means)
