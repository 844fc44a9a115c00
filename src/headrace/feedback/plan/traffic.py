"""The requests that the planner simulates, and their averages."""

import re
from array import array
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from headrace.core.errors import LoadError
from headrace.core.sizes import ceil_div
from headrace.core.tokens import Tokens
from headrace.feedback.bench.workload import Conversations, TraceRequest

_MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_DEMAND = re.compile(
    r"(?P<tokens>[0-9]{1,18}(?:\.[0-9]+)?) ?(?P<multiplier>[kmbgt]?) ?/"
    r" ?(?P<duration>[0-9]{1,9}(?:\.[0-9]+)?)? ?(?P<unit>s|min|h|d)"
)


def parse_demand(demand: str) -> float:
    """Convert the value of `--demand`, such as "62T/6d", to tokens a second."""
    match = _DEMAND.fullmatch(demand.strip().lower())
    if match:
        num_tokens = float(match["tokens"]) * _MULTIPLIERS[match["multiplier"]]
        seconds = float(match["duration"] or 1) * _UNIT_SECONDS[match["unit"]]
        if num_tokens > 0 and seconds > 0:
            return num_tokens / seconds
    raise LoadError(f"--demand takes tokens over a time, such as 62T/6d or 5000/s, not {demand!r}")


@dataclass(frozen=True)
class TrafficSummary:
    max_length: int  # The prompt and output tokens of the longest request.
    # These three are means over the requests.
    prompt_tokens: float
    uncached_tokens: float  # The prompt tokens that a prefix cache of unlimited size would miss.
    output_tokens: float
    # These two are means over the tokens that are computed.
    prefill_context: float  # The position of an uncached prompt token.
    decode_context: float  # The position of an output token.


class Traffic:
    """A workload's conversations, cut or repeated to reach `min_requests`. Repeats share no prefix with each other."""

    def __init__(self, source: Conversations, min_requests: int | None = None) -> None:
        self._block_size = source.block_size
        self._conversations_per_repeat = len(source.turns)
        self._block_tokens: dict[tuple[int, int], int] = {}  # The token id that fills each (repeat, hash id) block.
        self._num_prompts_made = 0
        self.turns: list[list[TraceRequest]] = []  # Indexed by conversation, and then by turn.
        self.num_requests = 0
        min_requests = min_requests or source.num_requests
        for turns in cycle(source.turns):
            if self.num_requests >= min_requests:
                break
            self.turns.append(turns)
            self.num_requests += len(turns)

    def prompt(self, conversation: int, turn: TraceRequest) -> Tokens:
        """Return a turn's prompt. Only the prefix cache reads it, so each block is just one token id, repeated.

        Shared blocks have positive ids. The tokens after them have a negative id that no other prompt uses.
        """
        repeat = conversation // self._conversations_per_repeat
        hash_ids = turn.hash_ids[: ceil_div(turn.input_length, self._block_size)]
        block_tokens = [
            self._block_tokens.setdefault((repeat, hash_id), len(self._block_tokens) + 1) for hash_id in hash_ids
        ]
        shared = np.repeat(np.array(block_tokens, np.int32), self._block_size)[: turn.input_length]
        self._num_prompts_made += 1
        tokens = np.full(turn.input_length, -self._num_prompts_made, np.int32)
        tokens[: len(shared)] = shared
        return array("i", tokens.tobytes())

    def summarize(self, prefix_cache: bool) -> TrafficSummary:
        seen_blocks = set[tuple[int, int]]()
        lengths = []
        for conversation, turns in enumerate(self.turns):
            repeat = conversation // self._conversations_per_repeat
            for turn in turns:
                blocks = [(repeat, hash_id) for hash_id in turn.hash_ids]
                num_cached_blocks = 0
                while num_cached_blocks < len(blocks) and blocks[num_cached_blocks] in seen_blocks:
                    num_cached_blocks += 1
                if prefix_cache:
                    seen_blocks.update(blocks)
                num_uncached_tokens = max(1, turn.input_length - num_cached_blocks * self._block_size)
                lengths.append((turn.input_length, num_uncached_tokens, turn.output_length))

        prompt, uncached, output = np.array(lengths, float).T  # Each is [requests].
        return TrafficSummary(
            max_length=int((prompt + output).max()),
            prompt_tokens=float(prompt.mean()),
            uncached_tokens=float(uncached.mean()),
            output_tokens=float(output.mean()),
            prefill_context=float(np.average(prompt - uncached / 2, weights=uncached)),
            decode_context=float(np.average(prompt + output / 2, weights=output)),
        )
