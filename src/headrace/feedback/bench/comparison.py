"""Statistics for A/B comparisons on a noisy machine: interleaved rounds, paired ratios and an A/A control."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from headrace.feedback.report import Row

CONFIDENCE = 0.99
MIN_COMPARISON_ROUNDS = 3
# The names of the variants, as reports show them. The control is a second instance of A, which measures the noise.
A = "A"
CONTROL = "A again"
B = "B"

Key = TypeVar("Key")
Value = TypeVar("Value")


def interleave(variants: Mapping[Key, Callable[[], Value]], rounds: int) -> dict[Key, list[Value]]:
    """Call every variant once in each round, and return each variant's results in the order of the rounds."""
    results: dict[Key, list[Value]] = {key: [] for key in variants}
    for round_index in range(rounds):
        for key in round_order(list(variants), round_index):
            results[key].append(variants[key]())
    return results


def round_order(keys: list[Key], round_index: int) -> list[Key]:
    """Return the order in which the variants run in a round.

    It is reversed in every odd round and rotated after every two, so no variant always runs first or after another.
    """
    shift = round_index // 2 % len(keys)
    order = keys[shift:] + keys[:shift]
    if round_index % 2 == 1:
        order.reverse()
    return order


def sample_deviation(values: Sequence[float]) -> float:
    """Return what `statistics.stdev` does, but in floating point. Its exact fractions are far slower."""
    mean = statistics.fmean(values)
    return math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1)


@dataclass(frozen=True)
class Ratio:
    """The geometric mean of the rounds' ratios, with its confidence interval from Student's t."""

    mean: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float], baseline: Sequence[float], confidence: float = CONFIDENCE) -> "Ratio":
        """Each value is divided by the baseline of the same round, which cancels slow drift in the machine's speed."""
        log_ratios = [math.log(value / base) for value, base in zip(values, baseline, strict=True)]
        mean = statistics.fmean(log_ratios)
        margin = critical_t(len(log_ratios) - 1, confidence) * sample_deviation(log_ratios) / len(log_ratios) ** 0.5
        return Ratio(mean=math.exp(mean), low=math.exp(mean - margin), high=math.exp(mean + margin))

    def __str__(self) -> str:
        return f"{self.mean:.3f} ({self.low:.3f} to {self.high:.3f})"


@dataclass(frozen=True)
class Comparison:
    ratio: Ratio  # B divided by A.
    control: Ratio  # The second instance of A divided by the first.
    higher_is_better: bool

    @staticmethod
    def of(values: Mapping[str, Sequence[float]], higher_is_better: bool) -> "Comparison":
        """`values` has one measurement for each round, under each of the keys A, B and CONTROL."""
        return Comparison(Ratio.of(values[B], values[A]), Ratio.of(values[CONTROL], values[A]), higher_is_better)

    @property
    def verdict(self) -> str:
        """B differs from A only if its whole interval is further from 1 than the control's mean is.

        Two instances of one server can differ by a constant factor, and more rounds do not average that away.
        """
        offset = max(self.control.mean, 1 / self.control.mean)
        if self.ratio.low > offset:
            return "B is better" if self.higher_is_better else "B is worse"
        if self.ratio.high < 1 / offset:
            return "B is worse" if self.higher_is_better else "B is better"
        return "no difference"

    @property
    def kind(self) -> str:
        """The `kind` of the finding that reports this comparison."""
        return "no difference" if self.verdict == "no difference" else "difference"

    @property
    def columns(self) -> Row:
        return {
            "b_over_a": self.ratio.mean,
            "low": self.ratio.low,
            "high": self.ratio.high,
            "control": self.control.mean,
            "verdict": self.verdict,
        }

    def row(self, metric: str) -> Row:
        return {"metric": metric, **self.columns}

    @property
    def regression_bounds(self) -> tuple[float, float]:
        """The confidence interval of how much worse B is, as a fraction of A. A negative value means better."""
        if self.higher_is_better:
            return 1 - self.ratio.high, 1 - self.ratio.low
        return self.ratio.low - 1, self.ratio.high - 1


@cache
def critical_t(degrees_of_freedom: int, confidence: float = CONFIDENCE) -> float:
    """Return the two-sided critical value of Student's t.

    With t = sqrt(degrees_of_freedom) * tan(angle), the density is a power of cos(angle) between 0 and pi / 2, which
    is integrated by the midpoint rule.
    """
    steps = 20_000
    densities = [math.cos((step + 0.5) * math.pi / 2 / steps) ** (degrees_of_freedom - 1) for step in range(steps)]
    remaining = confidence * sum(densities)
    for step, density in enumerate(densities):
        if remaining < density:
            angle = (step + remaining / density) * math.pi / 2 / steps
            return math.sqrt(degrees_of_freedom) * math.tan(angle)
        remaining -= density
    return math.inf
