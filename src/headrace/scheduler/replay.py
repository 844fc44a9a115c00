"""Whether plain decoding uses ReplaySSM, which trades writing the recurrent state for replaying its updates.

That wins where many cores share the memory's bandwidth and loses where each has plenty, so it is measured on real
steps. Either way gives the same bits. Drafts always use the rings.
"""

from collections import defaultdict

from headrace.core.state import REPLAY_BUFFER_TOKENS

BLOCK_STEPS = 2 * (REPLAY_BUFFER_TOKENS + 1)  # two whole turns of the ring
BLOCKS_A_TRIAL = 8  # the last of which tries the other way
MEMORY = 24  # trials
SWITCH_AT = 0.75  # the share of trials that replaying must win


class ReplayTuner:
    """Starts without replaying. Each rough number of streams has its own record."""

    def __init__(self) -> None:
        self._wins: dict[int, float] = defaultdict(lambda: 0.5)
        self._steps = 0
        self._block: list[tuple[int, float]] = []  # the streams and seconds of each step
        self._before: list[tuple[int, float]] = []

    def tokens(self, streams: int) -> int:
        """How many may wait in the rings."""
        return REPLAY_BUFFER_TOKENS if (self._wins[streams.bit_length()] > SWITCH_AT) != self._is_trial else 0

    def observe(self, streams: int, seconds: float) -> None:
        """Takes each step's time. `streams` is 0 for a step that did anything but decode one token each."""
        self._block.append((streams, seconds))
        if len(self._block) == BLOCK_STEPS:
            if self._is_trial and streams and all(count == streams for count, _ in self._before + self._block):
                trial_won = sum(time for _, time in self._block) < sum(time for _, time in self._before)
                replay_won, size = trial_won == (self.tokens(streams) > 0), streams.bit_length()
                self._wins[size] += (replay_won - self._wins[size]) / MEMORY
            self._before, self._block = self._block, []
        self._steps += 1

    @property
    def _is_trial(self) -> bool:
        return self._steps // BLOCK_STEPS % BLOCKS_A_TRIAL == BLOCKS_A_TRIAL - 1
