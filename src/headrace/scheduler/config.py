"""The scheduler's limits."""

import math
from dataclasses import dataclass

from headrace.core.plan import DEFAULT_MAX_NUM_SEQS, DEFAULT_STEP_TOKENS
from headrace.core.sizes import round_up
from headrace.core.state import PAGE_TOKENS

# A step that also decodes gives prefill a quarter of the token budget, which bounds the gap between a stream's tokens.
PREFILL_DIVISOR_BESIDE_DECODE = 4
MIN_PREFILL_TOKENS_BESIDE_DECODE = 128
# Reading the weights takes about as long as computing this fraction of a full step, by the way that its size is chosen.
WEIGHT_READ_FRACTION = 1 / 6


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_batched_tokens: int = DEFAULT_STEP_TOKENS
    max_num_seqs: int = DEFAULT_MAX_NUM_SEQS
    # How many decoded tokens may wait in the replay buffers before the state is written. None decides by measurement.
    replay_tokens: int | None = None
    # If experts are streamed from disk, this is how many decode steps read as much as one long prefill step does. Such
    # a step costs about the same whatever its size. So it takes the whole token budget even beside decoding sequences,
    # and those then get up to this many steps without any prefill. It also ends with a snapshot, so that a request that
    # is cancelled and sent again loses only one step.
    decode_steps_per_prefill: int = 0
    num_pipeline_stages: int = 1  # The work is divided into batches that keep this many stages busy at once.

    @property
    def streams_experts(self) -> bool:
        return self.decode_steps_per_prefill > 0

    @property
    def max_running(self) -> int:
        """Every running sequence must be able to decode one token in the same step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def max_prefill_tokens_beside_decode(self) -> int:
        if self.streams_experts:
            return self.max_num_batched_tokens
        return max(self.max_num_batched_tokens // PREFILL_DIVISOR_BESIDE_DECODE, MIN_PREFILL_TOKENS_BESIDE_DECODE)

    def pipelined_chunk_tokens(self, num_prompt_tokens: int) -> int:
        """The most prefill tokens in one batch of a pipeline, while prompts of this total length are computed.

        Each chunk reads the weights again, and each stage is idle for one chunk of every other while the pipeline fills
        and drains. The time is (prompt / chunk + stages - 1) * (chunk + read), which this size minimises.
        """
        if self.streams_experts:
            return self.max_num_batched_tokens
        read_tokens = WEIGHT_READ_FRACTION * self.max_num_batched_tokens
        chunk_tokens = math.sqrt(num_prompt_tokens * read_tokens / (self.num_pipeline_stages - 1))
        return max(round_up(int(chunk_tokens), PAGE_TOKENS), MIN_PREFILL_TOKENS_BESIDE_DECODE)
