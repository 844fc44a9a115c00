"""POST /v1/completions."""

from itertools import accumulate

from headrace.api.openai.bodies import CompletionBody
from headrace.api.openai.exchange import Exchange, Json
from headrace.core.plan import TokenLogprobs
from headrace.service.service import Job
from headrace.text.reply import Output


class Completion(Exchange[CompletionBody]):
    body_type = CompletionBody
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def make_jobs(self) -> list[Job]:
        body = self.body
        wanted = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
        choices = body.choices(logprobs=body.logprobs, prompt_logprobs=max(wanted, default=None))
        prompts = [self.service.encode(prompt, framed=body.add_special_tokens) for prompt in body.prompts]
        self._characters = [0] * len(prompts) * body.n  # in each choice so far
        return [
            Job(prompt, params, keep_special=not body.skip_special_tokens) for prompt in prompts for params in choices
        ]

    def choice(self, index: int, piece: Output) -> Json:
        text, tokens = piece.text, piece.token_ids
        entries: list[TokenLogprobs | None] = [*piece.logprobs]
        if self.body.echo and piece.prompt_token_ids:
            prompt = self.body.prompts[index // self.body.n]
            text = (prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)) + text
            tokens, entries = piece.prompt_token_ids + tokens, [None, *piece.prompt_logprobs, *entries]
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs = {
            "tokens": [self.token_text(token) for token in tokens],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
            "text_offset": self._offsets(index, tokens),
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, entry: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens, and the chosen one if it is not among them."""
        listed = (*entry.top[: self.body.logprobs], (entry.token, entry.logprob))
        return {self.token_text(token): logprob for token, logprob in listed}

    def _offsets(self, index: int, tokens: list[int]) -> list[int]:
        """How many characters of the choice begin before each token. A UTF-8 byte 10xxxxxx begins none."""
        begun = (sum(byte >> 6 != 0b10 for byte in self.tokenizer.token_bytes(token)) for token in tokens)
        *offsets, self._characters[index] = accumulate(begun, initial=self._characters[index])
        return offsets
