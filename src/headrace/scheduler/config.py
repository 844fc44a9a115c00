"""The scheduler's limits."""

from dataclasses import dataclass

from headrace.core.plan import DEFAULT_MAX_NUM_SEQS, DEFAULT_STEP_TOKENS
from headrace.core.sizes import round_up
from headrace.core.state import PAGE_TOKENS

# A step that also decodes gives prefill a quarter of the token budget, which bounds the gap between a stream's tokens.
PREFILL_DIVISOR_BESIDE_DECODE = 4
MIN_PREFILL_TOKENS_BESIDE_DECODE = 128
# While a pipeline fills and drains, each stage is idle for one chunk of every other stage. So prompts are cut into this
# many chunks for each stage, as long as the chunks stay large enough to be efficient.
PREFILL_CHUNKS_PER_STAGE = 8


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
        """The most prefill tokens in one batch of a pipeline, while prompts of this total length are computed."""
        chunk_tokens = round_up(num_prompt_tokens // (PREFILL_CHUNKS_PER_STAGE * self.num_pipeline_stages), PAGE_TOKENS)
        return max(chunk_tokens, self.max_prefill_tokens_beside_decode)
