"""An A/B benchmark of sandboxed servers, which take turns at the same requests.

Each round has new random prompts and seeds, so a candidate cannot cache its answers. The client does the timing, so
a candidate cannot change the clock.
"""

import contextlib
import math
import secrets
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from headrace.agent.change import RejectedError
from headrace.agent.objective import Objective
from headrace.agent.sandbox.builds import Build
from headrace.agent.sandbox.processes import Sandbox
from headrace.agent.sandbox.serving import SandboxedServer
from headrace.feedback.bench.comparison import A, B, Comparison, critical_t, round_order
from headrace.feedback.bench.load import RoundMetrics, SampledOutput, send_workload, summarize_timings
from headrace.feedback.units import direction

MIN_ROUNDS = 4
MAX_ROUNDS = 12
MIN_NOISE = 0.05  # A floor on the standard deviation of a round's log gain, because a few rounds can agree by luck.
HANG_FACTOR = 10  # A server is taken to hang when its round takes this many times as long as the baseline's.


@dataclass(frozen=True)
class RoundResult:
    metrics: RoundMetrics
    outputs: list[SampledOutput]  # Sorted by seed, so the order is the same for every server.


class InterleavedBenchmark:
    def __init__(self, stack: contextlib.ExitStack, sandbox: Sandbox, objective: Objective, vocab_size: int) -> None:
        """The servers that it starts are killed when `stack` closes."""
        self._stack = stack
        self._sandbox = sandbox
        self._objective = objective
        self._vocab_size = vocab_size
        self._conversations = objective.workload.conversations()
        # Both are keyed by variant: A, B or CONTROL.
        self.servers: dict[str, SandboxedServer] = {}
        self.rounds: dict[str, list[RoundResult]] = defaultdict(list)

    def start_servers(self, builds: Mapping[str, Build]) -> None:
        """Start and warm up a server for each build. The rounds so far are discarded, since these took no part."""
        new_servers = {
            variant: SandboxedServer(self._stack, self._sandbox, build, self._vocab_size)
            for variant, build in builds.items()
        }
        self.servers |= new_servers
        for sandboxed in new_servers.values():
            sandboxed.wait_until_ready()
        warm_up = self._objective.workload.warm_up()
        for sandboxed in new_servers.values():
            with sandboxed.resumed() as server:
                send_workload(server, warm_up, warm_up.conversations())
        self.rounds.clear()

    def run_round(self) -> None:
        """Send the same new requests to each server in turn."""
        salt = secrets.token_hex(16)
        workload = self._objective.workload
        for variant in round_order(list(self.servers), len(self.rounds[B])):
            baseline_seconds = max((result.metrics["seconds"] or 0 for result in self.rounds[A]), default=math.inf)
            with self.servers[variant].resumed(timeout=HANG_FACTOR * (baseline_seconds + 1)) as server:
                timings = send_workload(server, workload, self._conversations, salt)
            outputs = sorted((timing.output for timing in timings if timing.output), key=lambda output: output.seed)
            self.rounds[variant].append(RoundResult(summarize_timings(timings, workload), outputs))

    def outputs(self, variant: str) -> list[SampledOutput]:
        return [output for result in self.rounds[variant] for output in result.outputs]

    def scores(self, variant: str) -> list[float]:
        """Return the objective's metric for each round. A latency is inverted, so that higher is always better."""
        column = self._objective.column
        scores = []
        for result in self.rounds[variant]:
            value = result.metrics[column]
            if value is None:
                raise RejectedError(f"the workload's replies are too short to measure {self._objective.metric}")
            scores.append(max(value, 1e-9) ** direction(column))
        return scores

    def gains(self) -> list[float]:
        """Return B's score over A's for each round."""
        return [new / old for new, old in zip(self.scores(B), self.scores(A), strict=True)]

    def comparison(self) -> Comparison:
        return Comparison.of({variant: self.scores(variant) for variant in self.servers}, higher_is_better=True)

    def medians(self, variant: str) -> dict[str, float]:
        """Return the median of each metric over the rounds, and the server's peak memory."""
        values_by_column = defaultdict(list)
        for result in self.rounds[variant]:
            for column, value in result.metrics.items():
                if value is not None:
                    values_by_column[column].append(value)
        medians = {column: statistics.median(values) for column, values in values_by_column.items()}
        return medians | {"peak_bytes": self.servers[variant].peak_bytes}


def rounds_to_confirm(screening_gains: list[float]) -> int:
    """Return how many new rounds would show a significant gain, if the true gain is half what screening suggests.

    The number is fixed before any of those rounds runs, which keeps the significance test valid.
    """
    log_gains = [math.log(gain) for gain in screening_gains]
    effect = statistics.fmean(log_gains) / 2
    noise = MIN_NOISE
    if len(log_gains) > 1:
        noise = max(noise, statistics.stdev(log_gains))
    for num_rounds in range(MIN_ROUNDS, MAX_ROUNDS):
        if critical_t(num_rounds - 1) * noise / num_rounds**0.5 < effect:
            return num_rounds
    return MAX_ROUNDS
