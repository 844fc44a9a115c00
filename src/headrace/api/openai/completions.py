"""POST /v1/completions."""

from array import array
from collections.abc import Iterator
from itertools import chain

from headrace.api.openai.bodies import CompletionBody
from headrace.api.openai.choices import ChoicesHandler
from headrace.api.tokens import check_text_size
from headrace.core.fields import Json
from headrace.core.plan import TokenLogprobs
from headrace.service.service import GenerationJob
from headrace.text.output import Output


class CompletionHandler(ChoicesHandler[CompletionBody]):
    body_type = CompletionBody
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"
    has_single_prompt = False
    empty_choice_fields = {"text": ""}

    def make_jobs(self) -> list[GenerationJob]:
        body = self.body
        body.reject_unsupported({"tools": ([],)})
        prompt_logprobs = body.prompt_logprobs
        if body.echo and body.logprobs is not None:  # With `echo`, `logprobs` covers the prompt too.
            prompt_logprobs = max(body.logprobs, prompt_logprobs or 0)
        choices = body.params_per_choice(logprobs=body.logprobs, prompt_logprobs=prompt_logprobs)
        processor = self.service.input_processor
        prompts = [processor.process_prompt(prompt, body.add_special_tokens) for prompt in body.prompts]
        if body.echo:
            check_text_size(body.n * sum(self.tokenizer.count_bytes(prompt.tokens) for prompt in prompts))
        self._text_offsets = [0] * (len(prompts) * body.n)  # For each choice, the number of characters so far.
        return self.jobs_for(prompts, choices)

    def entries_per_prompt_token(self, job: GenerationJob) -> int:
        entries = super().entries_per_prompt_token(job)
        return max(entries, 1) if self.body.echo else entries

    def choice_fields(self, index: int, delta: Output, is_first: bool) -> Json:
        echoes_prompt = self.body.echo and is_first
        echoed_tokens = self.jobs[index].prompt.tokens if echoes_prompt else array("i")
        text = self.tokenizer.decode(echoed_tokens) + delta.text
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}

        def entries() -> Iterator[TokenLogprobs | None]:
            if echoes_prompt:
                yield None  # The first token of a prompt has no log-probability.
                yield from delta.prompt_logprobs
            yield from delta.logprobs

        # These lists can be very long, so they are iterators, which json_output.py serialises in batches.
        token_bytes = chain(map(self.tokenizer.token_bytes, echoed_tokens), map(self._visible_bytes, delta.token_ids))
        logprobs = {
            "tokens": map(self.token_text, chain(echoed_tokens, delta.token_ids)),
            "token_logprobs": (entry.logprob if entry else None for entry in entries()),
            "top_logprobs": (self._top_logprobs(entry) if entry else None for entry in entries()),
            "text_offset": self._iter_text_offsets(index, token_bytes),
        }
        return {"text": text, "logprobs": logprobs}

    def _visible_bytes(self, token: int) -> bytes:
        return b"" if self.is_skipped(token) else self.tokenizer.token_bytes(token)

    def _top_logprobs(self, entry: TokenLogprobs) -> dict[str, float]:
        """Returns the likeliest tokens at one position, and the actual token if it is not among them."""
        listed = (*entry.top[: self.body.logprobs], (entry.token, entry.logprob))
        return {self.token_text(token): logprob for token, logprob in listed}

    def _iter_text_offsets(self, index: int, token_bytes: Iterator[bytes]) -> Iterator[int]:
        """Yields, for each token, how many characters of the choice's text begin before it."""
        for data in token_bytes:
            yield self._text_offsets[index]
            # Every byte of UTF-8 begins a character, except for the continuation bytes, which are 10xxxxxx.
            self._text_offsets[index] += sum(1 for byte in data if byte >> 6 != 0b10)
