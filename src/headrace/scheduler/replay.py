"""Decides whether plain decoding uses ReplaySSM, which replays the last few state updates instead of writing the state.

Replaying wins where many cores share the memory's bandwidth, and loses where each core has plenty. So both ways are
timed on real steps. They give the same bits. Draft tokens always go through the replay buffers.
"""

from collections import defaultdict

from headrace.core.state import REPLAY_BUFFER_TOKENS

STEPS_PER_ROUND = 2 * (REPLAY_BUFFER_TOKENS + 1)  # The replay buffer fills and is committed twice in a round.
ROUNDS_PER_TRIAL = 8  # The last round of each trial tries the way that is not in use.
AVERAGED_TRIALS = 24
MIN_WIN_RATE = 0.75  # Replaying is adopted once it wins this share of recent trials.


class ReplayTuner:
    """Starts without replaying. Batch sizes are grouped by powers of two, and each group is decided separately."""

    def __init__(self) -> None:
        self._win_rates: dict[int, float] = defaultdict(lambda: 0.5)
        self._num_steps = 0
        self._round: list[tuple[int, float]] = []  # The batch size and the seconds of each step in this round.
        self._previous_round: list[tuple[int, float]] = []

    def max_replay_tokens(self, batch_size: int) -> int:
        """How many decoded tokens may wait in the replay buffers in the next step."""
        replays = self._win_rates[batch_size.bit_length()] > MIN_WIN_RATE
        if self._is_trial_round:
            replays = not replays
        return REPLAY_BUFFER_TOKENS if replays else 0

    def observe(self, batch_size: int, seconds: float) -> None:
        """Records a step's time. `batch_size` is 0 for a step that did anything but decode one token a sequence."""
        self._round.append((batch_size, seconds))
        if len(self._round) == STEPS_PER_ROUND:
            is_comparable = batch_size > 0 and all(size == batch_size for size, _ in self._previous_round + self._round)
            if self._is_trial_round and is_comparable:
                self._score_trial(batch_size)
            self._previous_round = self._round
            self._round = []
        self._num_steps += 1

    def _score_trial(self, batch_size: int) -> None:
        was_faster = sum(seconds for _, seconds in self._round) < sum(seconds for _, seconds in self._previous_round)
        tried_replaying = self.max_replay_tokens(batch_size) > 0
        replay_score = 1.0 if was_faster == tried_replaying else 0.0
        group = batch_size.bit_length()
        self._win_rates[group] += (replay_score - self._win_rates[group]) / AVERAGED_TRIALS

    @property
    def _is_trial_round(self) -> bool:
        return self._num_steps // STEPS_PER_ROUND % ROUNDS_PER_TRIAL == ROUNDS_PER_TRIAL - 1
