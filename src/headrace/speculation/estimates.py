"""Running estimates: how often guesses are right, and what verifying them costs."""


class AcceptanceRate:
    """The share of recent guesses that were right, starting from a belief worth a few of them."""

    def __init__(self, belief: float, memory: int) -> None:
        self.chance, self.count, self._memory = belief, 0, memory

    def note(self, right: bool) -> None:
        self.count += 1
        self.chance += (right - self.chance) / min(self.count + 3, self._memory)


DraftToken = tuple[int, AcceptanceRate]  # a token, and the odds that it is right if the guesses before it are


class StepCosts:
    """Fits seconds = base + slope * rows to recent steps of about one number of streams."""

    MEMORY = 64
    # Until steps have differed in their rows, suppose that a step's fixed cost equals that of this many.
    FIXED_ROWS = 5
    # That belief weighs as much as this variance of rows. Once all steps are alike, it slowly prevails again, so a
    # verdict against drafting is tried anew every few hundred steps.
    BELIEF_WEIGHT = 0.002

    def __init__(self, streams: int) -> None:
        self._count = 0
        self._rows = self._tokens = float(streams)
        self._seconds = 1.0
        self._rows_variance = self._covariance = self._overhead = 0.0

    def note(self, rows: int, seconds: float, tokens: int, drafting_seconds: float) -> None:
        self._count += 1
        weight = 1 / min(self._count, self.MEMORY)
        if self._count > 1:  # a stall of the machine says nothing about rows
            seconds = min(seconds, 2 * self._seconds * max(1.0, rows / self._rows))
        more_rows, more_seconds = rows - self._rows, seconds - self._seconds
        self._rows += weight * more_rows
        self._seconds += weight * more_seconds
        self._rows_variance = (1 - weight) * (self._rows_variance + weight * more_rows**2)
        self._covariance = (1 - weight) * (self._covariance + weight * more_rows * more_seconds)
        self._tokens += weight * (tokens - self._tokens)
        self._overhead += weight * (drafting_seconds - self._overhead)

    def tokens_lost(self, drafting_seconds: float) -> float:
        """What one more row, and this time to guess it, cost at the present rate. A likelier guess than that pays."""
        belief = self._seconds / (self._rows + self.FIXED_ROWS)
        slope = (self._covariance + self.BELIEF_WEIGHT * belief) / (self._rows_variance + self.BELIEF_WEIGHT)
        slope = min(max(slope, belief / 8), self._seconds / self._rows)
        return (slope + drafting_seconds) * self._tokens / (self._seconds + self._overhead)
