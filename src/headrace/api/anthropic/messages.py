"""POST /v1/messages, and its count of tokens."""

import hashlib
import uuid
from collections.abc import Iterator

from pydantic_core import from_json

from headrace.api.anthropic.bodies import MessagesBody
from headrace.api.errors import anthropic_error
from headrace.api.handler import GenerationHandler, OutputsByJob
from headrace.api.http import typed_sse_event
from headrace.core.errors import EngineError
from headrace.core.fields import Json
from headrace.service.service import GenerationJob, Service
from headrace.text.output import Output, OutputPart

_DELTAS = {"reasoning": ("thinking_delta", "thinking"), "text": ("text_delta", "text")}
_DELTAS |= {"call": ("input_json_delta", "partial_json")}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class MessagesHandler(GenerationHandler[MessagesBody]):
    body_type = MessagesBody

    def __init__(self, service: Service, body: MessagesBody) -> None:
        super().__init__(service, body)
        self._id, self._reply, self._has_started = f"msg_{uuid.uuid4().hex}", Output(), False
        self._blocks = 0  # How many the stream has begun.

    def make_jobs(self) -> list[GenerationJob]:
        params = self.body.sampling()
        return [GenerationJob(self.service.input_processor.process_chat(self.body.conversation()), params)]

    def whole(self, outputs: OutputsByJob) -> Json:
        return self._message() | _ending(outputs[0]) | {"content": [*map(_block, self._shown(outputs[0]))]}

    def events(self, arrived: OutputsByJob) -> Iterator[bytes]:
        for piece in arrived.values():
            yield from self._start()
            for part in self._shown(piece):
                if self._reply.begins_part(part):
                    yield from self._close_block()
                    empty = _block(OutputPart(part.index, part.kind, "", part.name, part.id))
                    yield typed_sse_event("content_block_start", index=self._blocks, content_block=empty)
                    self._blocks += 1
                self._reply.add(part)
                if part.text:
                    yield self._delta(*_DELTAS[part.kind], part.text)
            self._reply.finish_reason, self._reply.stop_string = piece.finish_reason, piece.stop_string

    def keep_alive(self) -> Iterator[bytes]:
        yield from self._start()
        yield typed_sse_event("ping")

    def closing(self, error: EngineError | None) -> Iterator[bytes]:
        if error:
            yield typed_sse_event("error", error=anthropic_error(error)["error"])
            return
        yield from self._close_block()
        yield typed_sse_event("message_delta", delta=_ending(self._reply), usage=self._usage())
        yield typed_sse_event("message_stop")

    def _start(self) -> Iterator[bytes]:
        """As late as it can be: how much of the prompt is cached is known only with the first token."""
        if not self._has_started:
            self._has_started = True
            yield typed_sse_event(
                "message_start", message=self._message() | {"stop_reason": None, "stop_sequence": None}
            )

    def _close_block(self) -> Iterator[bytes]:
        if blocks := self._reply.parts:
            if blocks[-1].kind == "reasoning":
                yield self._delta("signature_delta", "signature", _signature(blocks[-1].text))
            yield typed_sse_event("content_block_stop", index=len(blocks) - 1)

    def _delta(self, kind: str, field: str, text: str) -> bytes:
        return typed_sse_event("content_block_delta", index=self._blocks - 1, delta={"type": kind, field: text})

    def _shown(self, output: Output) -> list[OutputPart]:
        return [part for part in output.parts if part.kind != "reasoning" or self.body.shows_thinking]

    def _message(self) -> Json:
        fields = {"id": self._id, "type": "message", "role": "assistant", "model": self.service.name}
        return fields | {"content": [], "usage": self._usage()}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated,
        }


def count_tokens(service: Service, body: MessagesBody) -> Json:
    return {"input_tokens": len(service.input_processor.process_chat(body.conversation(), count_only=True).tokens)}


def _ending(reply: Output) -> Json:
    reason = _STOP_REASONS.get(reply.finish_reason or "", "stop_sequence" if reply.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop_string if reason == "stop_sequence" else None}


def _block(part: OutputPart) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": _input(part.text)}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": part.text and _signature(part.text)}
    return {"type": "text", "text": part.text}


def _signature(thinking: str) -> str:
    """Clients drop a thought that has none. It vouches for nothing, and is not checked when it comes back."""
    return hashlib.sha256(thinking.encode()).hexdigest()


def _input(arguments: str) -> Json:
    """Of a call that was cut short, what is whole: as the SDKs make of its stream."""
    try:
        value = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
