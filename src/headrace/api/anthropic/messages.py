"""POST /v1/messages and /v1/messages/count_tokens."""

import hashlib
import uuid
from collections.abc import Iterator
from dataclasses import replace

from pydantic_core import from_json

from headrace.api.anthropic.bodies import MessagesBody
from headrace.api.errors import anthropic_error
from headrace.api.handler import GenerationHandler, OutputsByJob
from headrace.api.http import typed_sse_event
from headrace.core.errors import EngineError
from headrace.core.fields import Json
from headrace.service.service import GenerationJob, Service
from headrace.text.output import Output, OutputPart

# For each kind of part, the type of its `content_block_delta` and the field that holds the new text.
_DELTA_FORMS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesHandler(GenerationHandler[MessagesBody]):
    body_type = MessagesBody

    def __init__(self, service: Service, body: MessagesBody) -> None:
        super().__init__(service, body)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._streamed = Output()  # What has been streamed so far. Each of its parts is one content block.
        self._num_blocks = 0
        self._has_started = False

    def make_jobs(self) -> list[GenerationJob]:
        params = self.body.sampling_params()
        prompt = self.service.input_processor.process_chat(self.body.conversation())
        return [GenerationJob(prompt, params)]

    def full_response(self, outputs: OutputsByJob) -> Json:
        output = outputs[0]
        content = [_content_block(part) for part in self._visible_parts(output)]
        return self._empty_message() | _stop_fields(output) | {"content": content}

    def delta_events(self, deltas: OutputsByJob) -> Iterator[bytes]:
        for delta in deltas.values():
            yield from self._start_message()
            for part in self._visible_parts(delta):
                if self._streamed.begins_part(part):
                    yield from self._stop_block()
                    empty_block = _content_block(replace(part, text=""))
                    yield typed_sse_event("content_block_start", index=self._num_blocks, content_block=empty_block)
                    self._num_blocks += 1
                self._streamed.add(part)
                if part.text:
                    delta_type, field = _DELTA_FORMS[part.kind]
                    yield self._block_delta({"type": delta_type, field: part.text})
            self._streamed.finish_reason = delta.finish_reason
            self._streamed.stop_string = delta.stop_string

    def keep_alive(self) -> Iterator[bytes]:
        yield from self._start_message()
        yield typed_sse_event("ping")

    def closing(self, error: EngineError | None) -> Iterator[bytes]:
        if error:
            yield typed_sse_event("error", error=anthropic_error(error)["error"])
            return
        yield from self._stop_block()
        yield typed_sse_event("message_delta", delta=_stop_fields(self._streamed), usage=self._usage())
        yield typed_sse_event("message_stop")

    def _start_message(self) -> Iterator[bytes]:
        """Yields `message_start`, once. It waits, because the count of cached tokens comes with the first token."""
        if not self._has_started:
            self._has_started = True
            message = self._empty_message() | {"stop_reason": None, "stop_sequence": None}
            yield typed_sse_event("message_start", message=message)

    def _stop_block(self) -> Iterator[bytes]:
        """Yields the events that end the current content block, if there is one."""
        parts = self._streamed.parts
        if not parts:
            return
        if parts[-1].kind == "reasoning":
            yield self._block_delta({"type": "signature_delta", "signature": _signature(parts[-1].text)})
        yield typed_sse_event("content_block_stop", index=self._num_blocks - 1)

    def _block_delta(self, delta: Json) -> bytes:
        return typed_sse_event("content_block_delta", index=self._num_blocks - 1, delta=delta)

    def _visible_parts(self, output: Output) -> list[OutputPart]:
        """Returns the output's parts, without the reasoning if the request disabled thinking."""
        return [part for part in output.parts if part.kind != "reasoning" or self.body.shows_thinking]

    def _empty_message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.service.name,
            "content": [],
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.num_prompt_tokens - self.num_cached_tokens,
            "cache_read_input_tokens": self.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_output_tokens,
        }


def count_tokens(service: Service, body: MessagesBody) -> Json:
    prompt = service.input_processor.process_chat(body.conversation(), count_only=True)
    return {"input_tokens": len(prompt.tokens)}


def _stop_fields(output: Output) -> Json:
    if output.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if output.finish_reason == "tool_calls":
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if output.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_string}
    return {"stop_reason": "end_turn", "stop_sequence": None}


def _content_block(part: OutputPart) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": _tool_input(part.text)}
    if part.kind == "reasoning":
        signature = _signature(part.text) if part.text else ""
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "text", "text": part.text}


def _signature(thinking: str) -> str:
    """Returns a signature, because clients drop a thinking block without one. It is not checked when it comes back."""
    return hashlib.sha256(thinking.encode()).hexdigest()


def _tool_input(arguments: str) -> Json:
    """Parses a call's arguments. If they were cut short, it keeps the complete part, as the SDKs do with a stream."""
    try:
        value = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
