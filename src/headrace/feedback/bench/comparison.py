"""Telling two variants apart on a noisy machine."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from headrace.feedback.report import Row

CONFIDENCE = 0.99
LEAST_ROUNDS = 3
A, CONTROL, B = "A", "A again", "B"

Key = TypeVar("Key")
Value = TypeVar("Value")


def interleave(variants: Mapping[Key, Callable[[], Value]], rounds: int) -> dict[Key, list[Value]]:
    """Each variant once in every round."""
    results: dict[Key, list[Value]] = {key: [] for key in variants}
    for number in range(rounds):
        for key in round_order(list(variants), number):
            results[key].append(variants[key]())
    return results


def round_order(keys: list[Key], number: int) -> list[Key]:
    """In that round. It turns and reverses, so that none always follows another or comes first."""
    turn = number // 2 % len(keys)
    return (keys[turn:] + keys[:turn])[:: -1 if number % 2 else 1]


@dataclass(frozen=True)
class Ratio:
    """The geometric mean of the rounds' ratios, with Student's interval. Pairing by round cancels slow drift."""

    mean: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float], baseline: Sequence[float]) -> "Ratio":
        logs = [math.log(value / base) for value, base in zip(values, baseline, strict=True)]
        mean, reach = statistics.fmean(logs), critical_t(len(logs) - 1) * statistics.stdev(logs) / len(logs) ** 0.5
        return Ratio(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach))

    def __str__(self) -> str:
        return f"{self.mean:.3f} ({self.low:.3f} to {self.high:.3f})"


@dataclass(frozen=True)
class Comparison:
    ratio: Ratio  # B over A
    control: Ratio  # A over itself
    higher_is_better: bool

    @staticmethod
    def of(values: Mapping[str, Sequence[float]], higher_is_better: bool) -> "Comparison":
        return Comparison(Ratio.of(values[B], values[A]), Ratio.of(values[CONTROL], values[A]), higher_is_better)

    @property
    def verdict(self) -> str:
        """Two copies of one server can differ for their whole lives, so B must clear what the control shows too."""
        offset = max(self.control.mean, 1 / self.control.mean)
        if self.ratio.low > offset or self.ratio.high < 1 / offset:
            return "B is better" if (self.ratio.mean > 1) == self.higher_is_better else "B is worse"
        return "no difference"

    @property
    def kind(self) -> str:
        """Of the finding that reports it."""
        return "no difference" if self.verdict == "no difference" else "difference"

    @property
    def columns(self) -> Row:
        figures = dict(b_over_a=self.ratio.mean, low=self.ratio.low, high=self.ratio.high, control=self.control.mean)
        return {**figures, "verdict": self.verdict}

    def row(self, metric: str) -> Row:
        return {"metric": metric, **self.columns}

    @property
    def loss(self) -> tuple[float, float]:
        """The least and the most by which B may be worse, as a share of A."""
        ratio = self.ratio
        return (1 - ratio.high, 1 - ratio.low) if self.higher_is_better else (ratio.low - 1, ratio.high - 1)


@cache
def critical_t(freedom: int) -> float:
    """Student's t, two-sided. With t = sqrt(freedom) tan(angle), the density is a power of the cosine."""
    steps = 20_000
    weights = [math.cos((step + 0.5) * math.pi / 2 / steps) ** (freedom - 1) for step in range(steps)]
    remaining = CONFIDENCE * sum(weights)
    for step, weight in enumerate(weights):
        if remaining < weight:
            return math.sqrt(freedom) * math.tan((step + remaining / weight) * math.pi / 2 / steps)
        remaining -= weight
    return math.inf
