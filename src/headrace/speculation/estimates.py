"""Running estimates of how often draft tokens are accepted, and of what verifying them costs."""

from typing import NamedTuple

PRIOR_WEIGHT = 3  # An acceptance rate's prior counts as much as this many observed drafts.


class AcceptanceRate:
    """The share of recent draft tokens that were accepted. It starts from a prior, and averages `window` drafts."""

    def __init__(self, prior: float, window: int) -> None:
        self.probability = prior
        self.count = 0
        self._window = window

    def observe(self, was_accepted: bool) -> None:
        self.count += 1
        outcome = 1.0 if was_accepted else 0.0
        self.probability += (outcome - self.probability) / min(self.count + PRIOR_WEIGHT, self._window)


class DraftToken(NamedTuple):
    token: int
    acceptance: AcceptanceRate  # The rate for drafts of its kind, given that all drafts before it are accepted.


class StepCosts:
    """Fits `seconds = base + slope * rows` to recent decoding steps of about one batch size.

    The time that steps wait for experts from disk is kept out of the fit, and counted as proportional to the rows. A
    draft's row reads its own experts, and those that it shares with the row before would have been cached anyway.
    """

    WINDOW = 64  # The number of steps that the running averages cover.
    # Until steps have differed in their rows, the prior is that a step's fixed cost equals the cost of this many rows.
    PRIOR_FIXED_ROWS = 5
    # The prior weighs as much as this variance of rows. Once all steps are alike it slowly prevails again, so a
    # decision against speculating is tested anew every few hundred steps.
    PRIOR_VARIANCE = 0.002

    def __init__(self, batch_size: int) -> None:
        self._count = 0
        self._mean_sequences = float(batch_size)
        self._mean_rows = float(batch_size)
        self._mean_tokens = float(batch_size)
        self._mean_seconds = 1.0
        self._mean_drafting_seconds = 0.0
        self._mean_disk_seconds = 0.0
        self._rows_variance = 0.0
        self._covariance = 0.0

    def observe(
        self, sequences: int, rows: int, tokens: int, seconds: float, disk_seconds: float, drafting_seconds: float
    ) -> None:
        """Records a step that ran this many rows and yielded this many tokens. `seconds` includes `disk_seconds`."""
        self._count += 1
        weight = 1 / min(self._count, self.WINDOW)
        self._mean_disk_seconds += weight * (disk_seconds - self._mean_disk_seconds)
        seconds -= disk_seconds
        if self._count > 1:
            # A stall of the machine says nothing about the cost of a row, so outliers are clipped.
            seconds = min(seconds, 2 * self._mean_seconds * max(1.0, rows / self._mean_rows))
        rows_deviation = rows - self._mean_rows
        seconds_deviation = seconds - self._mean_seconds
        self._mean_rows += weight * rows_deviation
        self._mean_seconds += weight * seconds_deviation
        self._rows_variance = (1 - weight) * (self._rows_variance + weight * rows_deviation**2)
        self._covariance = (1 - weight) * (self._covariance + weight * rows_deviation * seconds_deviation)
        self._mean_sequences += weight * (sequences - self._mean_sequences)
        self._mean_tokens += weight * (tokens - self._mean_tokens)
        self._mean_drafting_seconds += weight * (drafting_seconds - self._mean_drafting_seconds)

    def tokens_per_draft(self, drafting_seconds: float) -> float:
        """The cost of one more draft token, in the tokens that the same time would yield at the present speed.

        A draft is worth verifying if its probability of acceptance is higher than this.
        """
        prior = self._mean_seconds / (self._mean_rows + self.PRIOR_FIXED_ROWS)
        slope = (self._covariance + self.PRIOR_VARIANCE * prior) / (self._rows_variance + self.PRIOR_VARIANCE)
        slope = min(max(slope, prior / 8), self._mean_seconds / self._mean_rows)
        row_seconds = slope + self._mean_disk_seconds / self._mean_rows
        step_seconds = self._mean_seconds + self._mean_disk_seconds
        present_speed = self._mean_tokens / (step_seconds + self._mean_drafting_seconds)
        # Rejected drafts lower the present speed, which must not make further drafts look cheap.
        num_drafts = self._mean_rows - self._mean_sequences
        speed_without_drafts = self._mean_sequences / (step_seconds - num_drafts * row_seconds)
        return (row_seconds + drafting_seconds) * max(present_speed, speed_without_drafts)
