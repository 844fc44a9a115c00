"""POST /v1/responses."""

import itertools
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastapi import Request, Response

from headrace.api.handler import GenerationHandler, OutputsByJob
from headrace.api.http import sse_response, typed_sse_event
from headrace.api.responses.bodies import ResponsesBody
from headrace.api.responses.tools import as_sent, built_in_call
from headrace.core.errors import ContextLengthError, EngineError, HeadraceError
from headrace.core.fields import Json
from headrace.service.service import GenerationJob, Service
from headrace.text.messages import CUSTOM_INPUT
from headrace.text.output import Output, OutputPart
from headrace.text.tools.arguments import parse_arguments

_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "top_p"}
# For each type of item: the start of its id, the name of its events, and the field that its last one has.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesHandler(GenerationHandler[ResponsesBody]):
    body_type = ResponsesBody

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body)
        self._id, self._created, self._reply, self._numbers = (
            uuid.uuid4().hex,
            int(time.time()),
            Output(),
            itertools.count(),
        )

    def make_jobs(self) -> list[GenerationJob]:
        self._tools = [as_sent(tool) for tool in self.body.tools]  # They may be large, and this is off the event loop.
        self._echoed = self.body.model_dump(include=_ECHOED)
        params = self.body.sampling()
        return [GenerationJob(self.service.input_processor.process_chat(self.body.conversation()), params)]

    async def respond(self, request: Request) -> Response:
        try:
            return await super().respond(request)
        except ContextLengthError as error:
            if not self.body.stream:
                raise
            # What made the prompt too long may be too large to send back from the event loop.
            self._tools = []
            self._echoed["instructions"] = None
            # Codex shortens its conversation only when it hears of this as an event.
            return sse_response([b"".join([*self.opening(), *self.closing(error)])])

    def whole(self, outputs: OutputsByJob) -> Json:
        self._reply = outputs[0]
        return self._finished()

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self._response("in_progress") | {"tools": self._tools})
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[bytes]:
        """Only a real event resets Codex's timer."""
        yield self._event("in_progress", response=self._response("in_progress"))

    def events(self, arrived: OutputsByJob) -> Iterator[bytes]:
        for piece in arrived.values():
            for part in piece.parts:
                if self._reply.begins_part(part):
                    yield from self._close_item("completed")
                    if not self._built_in_type(part):
                        yield from self._open_item(replace(part, text=""))
                self._reply.add(part)
                # A custom tool's text has yet to be taken out of JSON, and a built-in tool's item is sent whole.
                if part.text and self._type(part) != "custom_tool_call" and not self._built_in_type(part):
                    yield self._about(part, "delta", delta=part.text)
            self._reply.finish_reason = piece.finish_reason

    def closing(self, error: HeadraceError | None) -> Iterator[bytes]:
        if error:
            code = "server_error" if isinstance(error, EngineError) else "context_length_exceeded"
            yield self._event(
                "failed", response=self._response("failed") | {"error": {"code": code, "message": str(error)}}
            )
            return
        response = self._finished()
        yield from self._close_item(response["status"])
        yield self._event(response["status"], response=response)

    def _open_item(self, part: OutputPart) -> Iterator[bytes]:
        item = self._item(part, "in_progress")
        yield self._event(
            "output_item.added", output_index=part.index, item=item | ({} if part.name else {"content": []})
        )
        if not part.name:
            yield self._event("content_part.added", **self._place(part), part=item["content"][0])

    def _close_item(self, status: str) -> Iterator[bytes]:
        for part in self._reply.parts[-1:]:
            item = self._item(part, status)
            if item["type"] not in _ITEMS:
                added = item | {"status": "in_progress"}
                yield self._event("output_item.added", output_index=part.index, item=added)
                yield self._event("output_item.done", output_index=part.index, item=item)
                return
            field = _ITEMS[item["type"]][2]
            if self._built_in_type(part):  # Its arguments did not fit, so it is sent as a function's call.
                yield from self._open_item(replace(part, text=""))
            if field == "input" or self._built_in_type(part):
                yield self._about(part, "delta", delta=item[field])
            yield self._about(part, "done", **{field: item.get(field, part.text)})
            if not part.name:
                yield self._event("content_part.done", **self._place(part), part=item["content"][0])
            yield self._event("output_item.done", output_index=part.index, item=item)

    def _about(self, part: OutputPart, stage: str, **fields: Any) -> bytes:
        extra: Json = {"logprobs": []} if part.kind == "text" else {}
        return self._event(f"{_ITEMS[self._type(part)][1]}.{stage}", **self._place(part), **fields, **extra)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return typed_sse_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _place(self, part: OutputPart) -> Json:
        return {"item_id": self._item_id(part), "output_index": part.index} | (
            {} if part.name else {"content_index": 0}
        )

    def _type(self, part: OutputPart) -> str:
        if part.kind != "call":
            return "message" if part.kind == "text" else "reasoning"
        offered = self.body.history.offered.get(part.name)
        return "custom_tool_call" if offered and offered.type == "custom" else "function_call"

    def _built_in_type(self, part: OutputPart) -> str | None:
        """Such as `shell`, if this is a call of a tool whose calls have a type of item of their own."""
        offered = self.body.history.offered.get(part.name)
        return offered.type if offered and offered.type not in ("function", "custom") else None

    def _item_id(self, part: OutputPart) -> str:
        return f"{_ITEMS[self._type(part)][0]}_{self._id}{part.index}"

    def _item(self, part: OutputPart, status: str) -> Json:
        item: Json = {"id": self._item_id(part), "type": (kind := self._type(part)), "status": status}
        if kind == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": part.text}]}
        if kind == "message":
            return item | {
                "role": "assistant",
                "content": [{"type": "output_text", "text": part.text, "annotations": []}],
            }
        item["call_id"] = f"call_{part.id}"
        built_in = self._built_in_type(part)
        if built_in and status == "completed" and (fields := built_in_call(built_in, parse_arguments(part.text))):
            return item | {"type": f"{built_in}_call"} | fields
        item["name"] = part.name
        if (offered := self.body.history.offered.get(part.name)) and offered.namespace:
            item |= {"namespace": offered.namespace, "name": offered.name}
        if kind == "function_call":
            return item | {"arguments": part.text}
        text = parse_arguments(part.text).get(CUSTOM_INPUT)
        return item | {"input": text if isinstance(text, str) else part.text}

    def _response(self, status: str) -> Json:
        fields: Json = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "status": status}
        fields |= {"model": self.service.name, "store": False, "output": [], "tools": [], "usage": None}
        return fields | {"error": None, "incomplete_details": None} | self._echoed

    def _finished(self) -> Json:
        status, parts = "incomplete" if self._reply.finish_reason == "length" else "completed", self._reply.parts
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated,
        }
        return (
            self._response(status)
            | {"tools": self._tools}
            | {
                "output": [self._item(part, status if part is parts[-1] else "completed") for part in parts],
                "usage": usage,
            }
            | ({"incomplete_details": {"reason": "max_output_tokens"}} if status == "incomplete" else {})
        )
