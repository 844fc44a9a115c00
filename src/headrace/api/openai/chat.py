"""POST /v1/chat/completions."""

from headrace.api.openai.bodies import ChatBody
from headrace.api.openai.exchange import Exchange, Json
from headrace.core.plan import TokenLogprobs
from headrace.service.service import Job
from headrace.text.reply import Output


class Chat(Exchange[ChatBody]):
    body_type = ChatBody
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    has_one_prompt = True

    def make_jobs(self) -> list[Job]:
        body = self.body
        limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        choices = body.choices(max_tokens=limit, logprobs=body.top_logprobs if body.logprobs else None)
        effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
        prompt = self.service.prompts.chat(body.messages, effort | body.chat_template_kwargs)
        return [Job(prompt, params, keep_special=not body.skip_special_tokens) for params in choices]

    def choice(self, index: int, piece: Output, is_first: bool) -> Json:
        message = {"role": "assistant"} if is_first else {}
        if piece.text or is_first:
            message["content"] = piece.text
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        logprobs = {"content": [self._entry(entry) for entry in piece.logprobs]} if self.body.logprobs else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _entry(self, entry: TokenLogprobs) -> Json:
        return self._token(entry.token, entry.logprob) | {"top_logprobs": [self._token(*top) for top in entry.top]}

    def _token(self, token: int, logprob: float) -> Json:
        # Every token has an entry, but the markers have no bytes: joined, the bytes are the reasoning and the answer.
        data = (
            b""
            if self.is_hidden(token) or token in self.tokenizer.thought_markers
            else self.tokenizer.token_bytes(token)
        )
        return {"token": self.token_text(token), "logprob": logprob, "bytes": list(data)}
