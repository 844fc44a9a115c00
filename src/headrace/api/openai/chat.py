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
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_single_prompt = True
    empty_choice_fields = {"delta": {}}

    def make_jobs(self) -> list[GenerationJob]:
        body = self.body
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        choices = body.params_per_choice(max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
        body.reject_unsupported({"add_generation_prompt": (not body.continue_final_message,)})
        self._call_ids: list[list[str]] = [[] for _ in choices]  # For each choice, the tool calls that it has begun.
        prompt = self.service.input_processor.process_chat(body.conversation())
        return self.jobs_for([prompt], choices)

    def choice_fields(self, index: int, delta: Output, is_first: bool) -> Json:
        text = delta.text
        calls = delta.tool_calls
        message: Json = {"role": "assistant"} if is_first else {}
        if text:
            message["content"] = text
        elif is_first:
            message["content"] = None if calls else ""
        if reasoning := delta.reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [self._tool_call_fields(call, self._call_ids[index]) for call in calls]
        logprobs = {"content": map(self._logprobs_entry, delta.logprobs)} if self.body.logprobs else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _tool_call_fields(self, call: ToolCall, call_ids: list[str]) -> Json:
        """Returns a tool call or its delta, and adds a new call to `call_ids`. Only its first delta has id and name."""
        is_new = not call_ids or call_ids[-1] != call.id
        if is_new:
            call_ids.append(call.id)
        fields: Json = {"index": len(call_ids) - 1} if self.body.stream else {}
        if is_new:
            function = {"name": call.name, "arguments": call.arguments}
            return fields | {"id": f"call_{call.id}", "type": "function", "function": function}
        return fields | {"function": {"arguments": call.arguments}}

    def _logprobs_entry(self, entry: TokenLogprobs) -> Json:
        top_logprobs = [self._token_logprob(token, logprob) for token, logprob in entry.top]
        return self._token_logprob(entry.token, entry.logprob) | {"top_logprobs": top_logprobs}

    def _token_logprob(self, token: int, logprob: float) -> Json:
        # Think tags and skipped special tokens get no bytes, so that the bytes join into the reasoning and the answer.
        is_in_text = not self.is_skipped(token) and token not in self.tokenizer.reasoning_token_ids
        data = self.tokenizer.token_bytes(token) if is_in_text else b""
        return {"token": self.token_text(token), "logprob": logprob, "bytes": list(data)}
