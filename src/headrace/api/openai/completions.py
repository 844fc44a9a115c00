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
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    has_single_prompt = False

    def make_jobs(self) -> list[GenerationJob]:
        body = self.body
        body.reject_unsupported({"tools": ([],)})
        wanted = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
        choices = body.choices(logprobs=body.logprobs, prompt_logprobs=max(wanted, default=None))
        prompts = [
            self.service.input_processor.process_prompt(prompt, add_special_tokens=body.add_special_tokens)
            for prompt in body.prompts
        ]
        if body.echo:
            check_text_size(body.n * sum(self.tokenizer.count_bytes(prompt.tokens) for prompt in prompts))
        self._characters = [0] * len(prompts) * body.n  # in each choice so far
        return self.jobs_of(prompts, choices)

    def entries_a_prompt_token(self, job: GenerationJob) -> int:
        return max(super().entries_a_prompt_token(job), self.body.echo)

    def choice(self, index: int, piece: Output, is_first: bool) -> Json:
        is_echoed = self.body.echo and is_first
        prompt = self.jobs[index].prompt.tokens if is_echoed else array("i")
        text = self.tokenizer.decode(prompt) + piece.text
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}

        def entries() -> Iterator[TokenLogprobs | None]:
            if is_echoed:
                yield None
                yield from piece.prompt_logprobs
            yield from piece.logprobs

        reply_bytes = (b"" if self.is_hidden(token) else self.tokenizer.token_bytes(token) for token in piece.token_ids)
        logprobs = {
            "tokens": map(self.token_text, chain(prompt, piece.token_ids)),
            "token_logprobs": (entry and entry.logprob for entry in entries()),
            "top_logprobs": (entry and self._alternatives(entry) for entry in entries()),
            "text_offset": self._offsets(index, chain(map(self.tokenizer.token_bytes, prompt), reply_bytes)),
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, entry: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens, and the chosen one if it is not among them."""
        listed = (*entry.top[: self.body.logprobs], (entry.token, entry.logprob))
        return {self.token_text(token): logprob for token, logprob in listed}

    def _offsets(self, index: int, tokens: Iterator[bytes]) -> Iterator[int]:
        """How many characters of the choice begin before each token. A UTF-8 byte 10xxxxxx begins none."""
        for data in tokens:
            yield self._characters[index]
            self._characters[index] += sum(byte >> 6 != 0b10 for byte in data)
