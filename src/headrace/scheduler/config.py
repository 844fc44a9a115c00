"""The scheduler's limits."""

from dataclasses import dataclass

from headrace.core.plan import MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_batched_tokens: int = MAX_NUM_BATCHED_TOKENS
    # The prefill tokens in a step that also decodes. This bounds the gap between a decoding request's tokens.
    max_prefill_tokens_beside_decode: int = 128
    max_num_seqs: int = MAX_NUM_SEQS
    # How many decoded tokens may wait in the replay buffers before the state is written. None decides by measurement.
    replay_tokens: int | None = None

    @property
    def max_running(self) -> int:
        """Every running sequence must be able to decode one token in the same step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)
