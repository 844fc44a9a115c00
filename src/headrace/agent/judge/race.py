"""The sequential test that decides, round by round, whether a candidate is better on one workload and worse on none.

A clear gain is accepted after a few rounds, and a close one gets many. Testing after every round would accept too many
changes that do nothing, so a gain is tested for only at fixed looks. The looks and the workloads share
FALSE_ACCEPT_RATE equally, which is Bonferroni's correction. Giving up cannot accept anything, so it is always allowed.

Two servers of one build can differ by a few percent for as long as they run, and no number of rounds averages that
away. So a small gain must show again in a rerun, on servers that are started afresh.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from headrace.feedback.bench.comparison import CONTROL, A, B, Ratio, critical_t, sample_deviation

MIN_GAIN = 1.02
SMALL_GAIN = 1.08  # A gain needs a rerun unless its whole interval is above this.
MAX_LOSS = 1.05  # A workload that does not gain must be shown to lose less than this factor.
LOOKS = (5, 8, 12, 18, 27, 40)  # The numbers of rounds after which a candidate can be accepted.
FALSE_ACCEPT_RATE = 0.01
RERUN_FALSE_ACCEPT_RATE = 0.15  # The race has ruled out the noise of the rounds, so a rerun can be less strict.
NO_LOSS_CONFIDENCE = 0.9  # This is two-sided, so the lower end alone holds with 95%.
SCREENING_ROUNDS = 3  # Screening takes up to twice as many, while the gain is close to MIN_GAIN.
OBVIOUS_GAIN = 1.3  # Screening stops early at a gain or a loss of this factor.

# The rules that can decide a race, as verdicts quote them.
GAIN_RULE = (
    f"a gain must be at least {MIN_GAIN - 1:.0%}, and clear of the noise and of the control within {LOOKS[-1]} rounds"
)
LOSS_RULE = f"no workload may lose over {MIN_GAIN - 1:.0%}, and each must be shown to lose under {MAX_LOSS - 1:.0%}"
RERUN_RULE = f"a gain that may be under {SMALL_GAIN - 1:.0%} must show again on new servers"

Scores = Mapping[str, Sequence[float]]  # One score for each round, by variant. A higher score is better.


@dataclass(frozen=True)
class RaceResult:
    rule: str  # The rule that decided it.
    workload: str  # The workload that decided it.
    is_won: bool = False


def mean_gain(scores: Scores, variant: str = B) -> float:
    """Return the geometric mean of a variant's score over A's."""
    return math.exp(statistics.fmean(_log_gains(scores, variant)))


def is_screened(scores: Scores) -> bool:
    """Return whether these rounds are enough to say if a race is worth running."""
    num_rounds = len(scores[B])
    gain = mean_gain(scores)
    if not 1 / OBVIOUS_GAIN < gain < OBVIOUS_GAIN or num_rounds >= 2 * SCREENING_ROUNDS:
        return True
    return num_rounds >= SCREENING_ROUNDS and not gain < MIN_GAIN < _optimistic_gain(scores)


def needs_rerun(scores: Scores) -> bool:
    return Ratio.of(scores[B], scores[A]).low < SMALL_GAIN


def race(
    workloads: Sequence[str], run_round: Callable[[str], Scores], false_accept_rate: float = FALSE_ACCEPT_RATE
) -> RaceResult:
    """Run rounds until the race is decided. `run_round` adds one to a workload, and returns all its scores so far.

    A workload gets no more rounds once they could not change the result.
    """
    confidence = 1 - 2 * false_accept_rate / (len(LOOKS) * len(workloads))
    scores: dict[str, Scores] = {}
    may_gain = list(workloads)
    may_lose = list(workloads)
    winner = None
    for num_rounds in range(1, LOOKS[-1] + 1):
        for name in workloads:
            if name in may_gain or name in may_lose:
                scores[name] = run_round(name)
        if num_rounds < LOOKS[0]:
            continue

        if num_rounds in LOOKS:
            gaining = [name for name in may_gain if _gains(scores[name], confidence)]
            if gaining:
                winner = max(gaining, key=lambda name: mean_gain(scores[name]))
                may_gain = []
            for name in may_lose:
                if _loses(scores[name], confidence):
                    return RaceResult(LOSS_RULE, name)
            may_lose = [name for name in may_lose if name in may_gain or not _holds(scores[name])]
            if winner is not None and not may_lose:
                return RaceResult(f"{GAIN_RULE}; {LOSS_RULE}" if len(workloads) > 1 else GAIN_RULE, winner, is_won=True)

        may_gain = [name for name in may_gain if not _is_hopeless(scores[name], confidence)]
        if winner is None and not may_gain:
            break
    if winner is not None:
        return RaceResult(LOSS_RULE, may_lose[0])
    return RaceResult(GAIN_RULE, max(workloads, key=lambda name: mean_gain(scores[name])))


def _gains(scores: Scores, confidence: float) -> bool:
    ratio = Ratio.of(scores[B], scores[A], confidence)
    return ratio.mean >= MIN_GAIN and ratio.low > _control_offset(scores)


def _loses(scores: Scores, confidence: float) -> bool:
    ratio = Ratio.of(scores[B], scores[A], confidence)
    return ratio.mean < 1 / MIN_GAIN and ratio.high < 1 / _control_offset(scores)


def _holds(scores: Scores) -> bool:
    """Return whether the candidate is shown to be about as good as the baseline, or better."""
    ratio = Ratio.of(scores[B], scores[A], NO_LOSS_CONFIDENCE)
    return ratio.mean > 1 / MIN_GAIN and ratio.low > 1 / MAX_LOSS


def _is_hopeless(scores: Scores, confidence: float) -> bool:
    """Return whether even an optimistic estimate of the gain would be too small to accept at the last look."""
    last_margin = critical_t(LOOKS[-1] - 1, confidence) * sample_deviation(_log_gains(scores)) / math.sqrt(LOOKS[-1])
    return _optimistic_gain(scores) < max(MIN_GAIN, math.exp(last_margin))


def _optimistic_gain(scores: Scores) -> float:
    """Return the mean gain plus one and a half standard errors."""
    log_gains = _log_gains(scores)
    return mean_gain(scores) * math.exp(1.5 * sample_deviation(log_gains) / math.sqrt(len(log_gains)))


def _control_offset(scores: Scores) -> float:
    """Return the factor, at least 1, by which two servers of the baseline differ."""
    gain = mean_gain(scores, CONTROL)
    return max(gain, 1 / gain)


def _log_gains(scores: Scores, variant: str = B) -> list[float]:
    return [math.log(new / old) for new, old in zip(scores[variant], scores[A], strict=True)]
