"""POST /v1/responses. Each part of the model's output becomes one output item."""

import itertools
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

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

# A response repeats these fields of its request.
_ECHOED_FIELDS = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "top_p"}


class _ItemForm(NamedTuple):
    """How one type of output item is streamed."""

    id_prefix: str
    event_name: str  # Its text is sent in the events `response.<event_name>.delta` and `response.<event_name>.done`.
    text_field: str  # The field of the `done` event that holds the whole text.


_ITEM_FORMS = {
    "reasoning": _ItemForm("rs", "reasoning_text", "text"),
    "message": _ItemForm("msg", "output_text", "text"),
    "function_call": _ItemForm("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": _ItemForm("ctc", "custom_tool_call_input", "input"),
}


class ResponsesHandler(GenerationHandler[ResponsesBody]):
    body_type = ResponsesBody

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body)
        self._id = uuid.uuid4().hex
        self._created_at = int(time.time())
        self._output = Output()
        self._sequence_numbers = itertools.count()

    def make_jobs(self) -> list[GenerationJob]:
        # The echoed fields may be large, so they are copied here, off the event loop.
        self._echoed_tools = [as_sent(tool) for tool in self.body.tools]
        self._echoed_fields = self.body.model_dump(include=_ECHOED_FIELDS)
        params = self.body.sampling_params()
        prompt = self.service.input_processor.process_chat(self.body.conversation())
        return [GenerationJob(prompt, params)]

    async def respond(self, request: Request) -> Response:
        try:
            return await super().respond(request)
        except ContextLengthError as error:
            if not self.body.stream:
                raise
            request.scope["request_record"].error = error
            # Whatever made the prompt too long may be too large to echo from the event loop.
            self._echoed_tools = []
            self._echoed_fields["instructions"] = None
            # Codex shortens its conversation only if this error comes as a `response.failed` event, and not as a 400.
            events = b"".join([*self.opening(), *self.closing(error)])
            return sse_response([events])

    def full_response(self, outputs: OutputsByJob) -> Json:
        self._output = outputs[0]
        return self._final_response()

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self._empty_response("in_progress") | {"tools": self._echoed_tools})
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[bytes]:
        # An SSE comment would not reset Codex's idle timer. Only a real event does.
        yield self._event("in_progress", response=self._empty_response("in_progress"))

    def delta_events(self, deltas: OutputsByJob) -> Iterator[bytes]:
        for delta in deltas.values():
            for part in delta.parts:
                is_built_in = self._built_in_type(part) is not None
                if self._output.begins_part(part):
                    yield from self._close_item("completed")
                    if not is_built_in:
                        yield from self._open_item(part)
                self._output.add(part)
                # A custom tool's input must first be taken out of its JSON, and a built-in tool's item is sent whole.
                if part.text and self._item_type(part) != "custom_tool_call" and not is_built_in:
                    yield self._text_event(part, "delta", delta=part.text)
            self._output.finish_reason = delta.finish_reason

    def closing(self, error: HeadraceError | None) -> Iterator[bytes]:
        if error:
            code = "server_error" if isinstance(error, EngineError) else "context_length_exceeded"
            response = self._empty_response("failed") | {"error": {"code": code, "message": str(error)}}
            yield self._event("failed", response=response)
            return
        response = self._final_response()
        yield from self._close_item(response["status"])
        yield self._event(response["status"], response=response)

    def _open_item(self, part: OutputPart) -> Iterator[bytes]:
        """Yields the events that announce this part's item, with no text yet."""
        item = self._item(replace(part, text=""), "in_progress")
        if part.kind == "call":
            yield self._event("output_item.added", output_index=part.index, item=item)
        else:
            yield self._event("output_item.added", output_index=part.index, item=item | {"content": []})
            yield self._event("content_part.added", **self._location(part), part=item["content"][0])

    def _close_item(self, status: str) -> Iterator[bytes]:
        """Yields the events that end the current item, if there is one, after any that were held back."""
        if not self._output.parts:
            return
        part = self._output.parts[-1]
        item = self._item(part, status)
        if item["type"] not in _ITEM_FORMS:  # It is a built-in tool's own type of item, which has no deltas.
            yield self._event("output_item.added", output_index=part.index, item=item | {"status": "in_progress"})
            yield self._event("output_item.done", output_index=part.index, item=item)
            return
        text_field = _ITEM_FORMS[item["type"]].text_field
        text = item.get(text_field, part.text)
        is_built_in = self._built_in_type(part) is not None
        if is_built_in:  # Its arguments did not fit the tool's own type of item, so it is sent as a function call.
            yield from self._open_item(part)
        if is_built_in or item["type"] == "custom_tool_call":
            yield self._text_event(part, "delta", delta=text)
        yield self._text_event(part, "done", **{text_field: text})
        if part.kind != "call":
            yield self._event("content_part.done", **self._location(part), part=item["content"][0])
        yield self._event("output_item.done", output_index=part.index, item=item)

    def _text_event(self, part: OutputPart, stage: str, **fields: Any) -> bytes:
        """Returns an event about the text of this part's item. `stage` is "delta" or "done"."""
        if part.kind == "text":
            fields["logprobs"] = []
        event_name = _ITEM_FORMS[self._item_type(part)].event_name
        return self._event(f"{event_name}.{stage}", **self._location(part), **fields)

    def _event(self, name: str, **fields: Any) -> bytes:
        return typed_sse_event(f"response.{name}", sequence_number=next(self._sequence_numbers), **fields)

    def _location(self, part: OutputPart) -> Json:
        """Returns the fields by which an event says which item it is about."""
        location = {"item_id": self._item_id(part), "output_index": part.index}
        if part.kind != "call":
            location["content_index"] = 0
        return location

    def _item_type(self, part: OutputPart) -> str:
        """Returns the part's key in _ITEM_FORMS. A built-in tool's call counts as a function call here."""
        if part.kind == "reasoning":
            return "reasoning"
        if part.kind == "text":
            return "message"
        offered = self.body.history.offered.get(part.name)
        return "custom_tool_call" if offered and offered.type == "custom" else "function_call"

    def _built_in_type(self, part: OutputPart) -> str | None:
        """Returns the tool's type, such as `shell`, if this is a call of a built-in tool."""
        offered = self.body.history.offered.get(part.name)
        return offered.type if offered and offered.type not in ("function", "custom") else None

    def _item_id(self, part: OutputPart) -> str:
        return f"{_ITEM_FORMS[self._item_type(part)].id_prefix}_{self._id}{part.index}"

    def _item(self, part: OutputPart, status: str) -> Json:
        item_type = self._item_type(part)
        item: Json = {"id": self._item_id(part), "type": item_type, "status": status}
        if item_type == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": part.text}]}
        if item_type == "message":
            content = [{"type": "output_text", "text": part.text, "annotations": []}]
            return item | {"role": "assistant", "content": content}

        item["call_id"] = f"call_{part.id}"
        built_in_type = self._built_in_type(part)
        if built_in_type and status == "completed":
            fields = built_in_call(built_in_type, parse_arguments(part.text))
            if fields:
                return item | {"type": f"{built_in_type}_call"} | fields
        item["name"] = part.name
        offered = self.body.history.offered.get(part.name)
        if offered and offered.namespace:
            item["name"] = offered.name
            item["namespace"] = offered.namespace
        if item_type == "function_call":
            return item | {"arguments": part.text}
        custom_input = parse_arguments(part.text).get(CUSTOM_INPUT)
        return item | {"input": custom_input if isinstance(custom_input, str) else part.text}

    def _empty_response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "model": self.service.name,
            "store": False,
            "output": [],
            "tools": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            **self._echoed_fields,
        }

    def _final_response(self) -> Json:
        is_truncated = self._output.finish_reason == "length"
        status = "incomplete" if is_truncated else "completed"
        parts = self._output.parts
        response = self._empty_response(status)
        response["tools"] = self._echoed_tools
        # Only the last item can be incomplete.
        response["output"] = [self._item(part, status if part is parts[-1] else "completed") for part in parts]
        response["usage"] = {
            "input_tokens": self.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.num_reasoning_tokens},
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
        }
        if is_truncated:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response
