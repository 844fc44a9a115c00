"""POST /v1/chat/completions."""

from headrace.api.openai.bodies import ChatBody
from headrace.api.openai.choices import ChoicesHandler
from headrace.core.fields import Json
from headrace.core.plan import TokenLogprobs
from headrace.service.service import GenerationJob
from headrace.text.conversation import ToolCall
from headrace.text.output import Output


class ChatHandler(ChoicesHandler[ChatBody]):
    body_type = ChatBody
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    has_single_prompt = True

    def make_jobs(self) -> list[GenerationJob]:
        body = self.body
        limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        choices = body.choices(max_tokens=limit, logprobs=body.top_logprobs if body.logprobs else None)
        body.reject_unsupported({"add_generation_prompt": (not body.continue_final_message,)})
        self._calls: list[list[str]] = [[] for _ in choices]  # the ids of each one's so far
        return self.jobs_of([self.service.input_processor.process_chat(body.conversation())], choices)

    def choice(self, index: int, piece: Output, is_first: bool) -> Json:
        text, calls = piece.text, piece.tool_calls
        message: Json = {"role": "assistant"} if is_first else {}
        if text or is_first:
            message["content"] = text or (None if calls else "")
        if reasoning := piece.reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [self._call(call, self._calls[index]) for call in calls]
        logprobs = {"content": map(self._entry, piece.logprobs)} if self.body.logprobs else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _call(self, call: ToolCall, begun: list[str]) -> Json:
        fields: Json = {"function": {"arguments": call.arguments}}
        if begun[-1:] != [call.id]:
            begun.append(call.id)
            fields = {"id": f"call_{call.id}", "type": "function", "function": {"name": call.name} | fields["function"]}
        return ({"index": len(begun) - 1} if self.body.stream else {}) | fields

    def _entry(self, entry: TokenLogprobs) -> Json:
        return self._token(entry.token, entry.logprob) | {"top_logprobs": [self._token(*top) for top in entry.top]}

    def _token(self, token: int, logprob: float) -> Json:
        # Every token has an entry, but the markers have no bytes: joined, the bytes are the reasoning and the answer.
        data = (
            b""
            if self.is_hidden(token) or token in self.tokenizer.reasoning_token_ids
            else self.tokenizer.token_bytes(token)
        )
        return {"token": self.token_text(token), "logprob": logprob, "bytes": list(data)}
