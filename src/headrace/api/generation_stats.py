"""What one HTTP request's jobs have done so far: numbers and times, and none of their text."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from headrace.core.request import PromptProgress
from headrace.service.input_processor import TokenizedPrompt
from headrace.service.service import GenerationJob
from headrace.text.output import Output


class GenerationStats:
    """One thread at a time may record, and any thread may read. The log, /status and the streams all use it."""

    def __init__(self, jobs: Sequence[GenerationJob]) -> None:
        self._jobs = jobs
        self.num_jobs = len(jobs)
        self.num_prompt_tokens = sum(len(prompt.tokens) for prompt in {job.prompt for job in jobs})
        self.progress: PromptProgress | None = None  # Over all of the prompts. It is None while the request is queued.
        self.num_output_tokens = 0
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.finish_reasons = Counter[str]()
        self._prefill_started_at = 0.0
        self._progress_by_prompt: dict[TokenizedPrompt, tuple[int, PromptProgress]] = {}  # Each has its job's index.

    @property
    def num_unfinished(self) -> int:
        return self.num_jobs - self.finish_reasons.total()

    @property
    def is_prefilled(self) -> bool:
        return self.progress is not None and self.progress.processed == self.progress.total

    @property
    def decode_seconds(self) -> float:
        return 0.0 if self.first_token_at is None else max(0.0, self.last_token_at - self.first_token_at)

    @property
    def decode_tokens_per_second(self) -> float | None:
        """The speed of all the choices together. Each one's first token comes from its prefill, and is left out."""
        num_decoded = self.num_output_tokens - self.num_jobs
        if num_decoded <= 0 or not self.decode_seconds:
            return None
        return num_decoded / self.decode_seconds

    def record(self, index: int, delta: Output) -> None:
        now = time.monotonic()
        if delta.prompt_progress:
            self._record_progress(index, delta.prompt_progress, now)
            return
        self.num_output_tokens += len(delta.token_ids)
        if delta.token_ids:
            self.last_token_at = now
        if delta.finish_reason:
            self.finish_reasons[delta.finish_reason] += 1

    def _record_progress(self, index: int, new: PromptProgress, now: float) -> None:
        """A prompt's progress is that of its furthest choice, and its cache hit is the shortest that any reports."""
        prompt = self._jobs[index].prompt
        old = PromptProgress(new.total, 0, 0, 0)
        if prompt in self._progress_by_prompt:
            furthest_index, old = self._progress_by_prompt[prompt]
            if index != furthest_index and new.processed <= old.processed:
                return
            new = replace(new, cache=min(new.cache, old.cache))
        self._progress_by_prompt[prompt] = index, new
        if self.progress is None:
            self._prefill_started_at = now - new.time_ms / 1000
        whole = self.progress or PromptProgress(self.num_prompt_tokens, 0, 0, 0)
        self.progress = PromptProgress(
            total=whole.total,
            cache=whole.cache + new.cache - old.cache,
            processed=whole.processed + new.processed - old.processed,
            time_ms=round(1000 * (now - self._prefill_started_at)),
        )
        # The step that ends a prefill samples the first token, which an unstreamed request hands over only later.
        if new.processed == new.total and self.first_token_at is None:
            self.first_token_at = now
