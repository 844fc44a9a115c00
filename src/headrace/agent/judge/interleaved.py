"""Servers take turns at the same requests, which are made up afresh for each round and timed from outside."""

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
from headrace.feedback.bench.load import SampledOutput, send_workload, summarize_timings
from headrace.feedback.units import direction

LEAST_ROUNDS, MOST_ROUNDS = 4, 12
LEAST_NOISE = 0.05  # of one round's ratio; a few rounds can agree by luck
SLOWEST = 10  # times the best's round, after which a candidate is taken to hang


@dataclass(frozen=True)
class Round:
    figures: dict[str, float | None]
    replies: list[SampledOutput]  # in the same order for every server


class InterleavedBenchmark:
    def __init__(self, stack: contextlib.ExitStack, sandbox: Sandbox, objective: Objective, vocabulary: int) -> None:
        self._stack, self._sandbox, self._objective, self._vocabulary = stack, sandbox, objective, vocabulary
        self._conversations = objective.workload.conversations()
        self.servers: dict[str, SandboxedServer] = {}
        self.rounds: dict[str, list[Round]] = defaultdict(list)

    def enter(self, builds: Mapping[str, Build]) -> None:
        """The rounds so far no longer count."""
        new = {
            name: SandboxedServer(self._stack, self._sandbox, build, self._vocabulary) for name, build in builds.items()
        }
        self.servers, warm_up = self.servers | new, self._objective.workload.warm_up()
        for served in new.values():
            served.await_ready()
        for served in new.values():
            with served.turn() as server:
                send_workload(server, warm_up, warm_up.conversations())
        self.rounds.clear()

    def run(self) -> None:
        salt, workload = secrets.token_hex(16), self._objective.workload
        for name in round_order(list(self.servers), len(self.rounds[B])):
            usual = max((each.figures["seconds"] or 0 for each in self.rounds[A]), default=math.inf)
            with self.servers[name].turn(SLOWEST * (usual + 1)) as server:
                timings = send_workload(server, workload, self._conversations, salt)
            replies = sorted((each.reply for each in timings if each.reply), key=lambda reply: reply.seed)
            self.rounds[name].append(Round(summarize_timings(timings, workload), replies))

    def replies(self, name: str) -> list[SampledOutput]:
        return [reply for each in self.rounds[name] for reply in each.replies]

    def scores(self, name: str) -> list[float]:
        """Higher is better."""
        column = self._objective.column
        values = [each.figures[column] for each in self.rounds[name]]
        if None in values:
            raise RejectedError(f"the workload's replies are too short to measure {self._objective.metric}")
        return [max(value or 0, 1e-9) ** direction(column) for value in values]

    def gains(self) -> list[float]:
        return [new / old for new, old in zip(self.scores(B), self.scores(A), strict=True)]

    def comparison(self) -> Comparison:
        return Comparison.of({name: self.scores(name) for name in self.servers}, higher_is_better=True)

    def medians(self, name: str) -> dict[str, float]:
        rounds = [each.figures for each in self.rounds[name]]
        known = {column: [value for each in rounds if (value := each[column]) is not None] for column in rounds[0]}
        medians = {column: statistics.median(values) for column, values in known.items() if values}
        return medians | {"peak_bytes": self.servers[name].peak_bytes}


def rounds_to_confirm(gains: list[float]) -> int:
    """Enough to show a gain of half the size that these suggest. It is fixed before any of them is run."""
    logs = list(map(math.log, gains))
    effect, noise = statistics.fmean(logs) / 2, max(LEAST_NOISE, statistics.stdev(logs) if logs[1:] else 0)
    counts = range(LEAST_ROUNDS, MOST_ROUNDS)
    return next((count for count in counts if critical_t(count - 1) * noise / count**0.5 < effect), MOST_ROUNDS)
