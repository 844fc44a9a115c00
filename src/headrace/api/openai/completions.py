"""POST /v1/completions."""

from itertools import accumulate

from headrace.api.openai.bodies import CompletionBody
from headrace.api.openai.choices import Choices
from headrace.core.fields import Json
from headrace.core.plan import TokenLogprobs
from headrace.service.service import Job
from headrace.text.output import Output


class Completion(Choices[CompletionBody]):
    body_type = CompletionBody
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    has_one_prompt = False

    def make_jobs(self) -> list[Job]:
        body = self.body
        body.refuse({"tools": ([],)})
        wanted = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
        choices = body.choices(logprobs=body.logprobs, prompt_logprobs=max(wanted, default=None))
        prompts = [self.service.prompts.raw(prompt, framed=body.add_special_tokens) for prompt in body.prompts]
        self._characters = [0] * len(prompts) * body.n  # in each choice so far
        return self.jobs_of(prompts, choices)

    def entries_a_prompt_token(self, job: Job) -> int:
        return max(super().entries_a_prompt_token(job), self.body.echo)

    def choice(self, index: int, piece: Output, is_first: bool) -> Json:
        text, tokens = piece.text, piece.token_ids
        entries: list[TokenLogprobs | None] = [*piece.logprobs]
        shown = [b"" if self.is_hidden(token) else self.tokenizer.token_bytes(token) for token in tokens]
        if self.body.echo and is_first:
            prompt = self.jobs[index].prompt.tokens.tolist()
            text, shown = self.tokenizer.decode(prompt) + text, [*map(self.tokenizer.token_bytes, prompt), *shown]
            tokens, entries = prompt + tokens, [None, *piece.prompt_logprobs, *entries]
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = {
            "tokens": [self.token_text(token) for token in tokens],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
            "text_offset": self._offsets(index, shown),
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, entry: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens, and the chosen one if it is not among them."""
        listed = (*entry.top[: self.body.logprobs], (entry.token, entry.logprob))
        return {self.token_text(token): logprob for token, logprob in listed}

    def _offsets(self, index: int, shown: list[bytes]) -> list[int]:
        """How many characters of the choice begin before each token. A UTF-8 byte 10xxxxxx begins none."""
        begun = (sum(byte >> 6 != 0b10 for byte in data) for data in shown)
        *offsets, self._characters[index] = accumulate(begun, initial=self._characters[index])
        return offsets
