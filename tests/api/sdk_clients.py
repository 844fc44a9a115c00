"""Holds one conversation through each official SDK, behind one interface, so that a test can run on every API.

Streams are joined by the SDKs' own helpers, and each reply goes back into the history as the SDK returned it.
"""

import base64
import json
import uuid
from dataclasses import dataclass

from standins.media import data_url


@dataclass
class Reply:
    reasoning: str
    text: str
    calls: list  # The name and the arguments of each tool call.
    call_ids: list
    finish_reason: str  # In OpenAI's words: stop, length or tool_calls.
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def tool(name, required=(), **properties):
    """Returns a tool's name and its schema."""
    return name, {"type": "object", "properties": properties, "required": list(required)}


TEXT = {"type": "string"}
NUMBER = {"type": "integer"}
TOOLS = [
    tool("get_weather", ["city"], city=TEXT),
    tool("add", ["a", "b"], a=NUMBER, b=NUMBER),
    tool("echo", ["text"], text=TEXT),
]
TOOL_CHOICE_MODES = ("auto", "none", "required")


class SdkSession:
    """A conversation. In a message's content, a string is text and bytes are an image.

    A subclass has `add_tool_result` and `generate`. The `choice` of `generate` is a mode or a tool's name.
    """

    def __init__(self, client, stream):
        self.client = client
        self.stream = stream
        self.history = []
        self.extra_body = {"cache_salt": uuid.uuid4().hex, "temperature": 0}

    def send(self, *content, role="user", **options):
        """Adds a message, and returns the model's reply."""
        self.history.append({"role": role, "content": self.parts(content)})
        return self.generate(**options)

    def parts(self, content):
        return [self.image_part(part) if isinstance(part, bytes) else self.text_part(part) for part in content]

    def text_part(self, text):
        return {"type": "text", "text": text}


class ChatSession(SdkSession):
    def image_part(self, data):
        return {"type": "image_url", "image_url": {"url": data_url(data)}}

    def add_tool_result(self, call_id, *content):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": self.parts(content)})

    def generate(self, tools=(), choice="auto", parallel=True, schema=None, effort=None, max_tokens=200, **extra):
        fields = dict(
            model="toy",
            messages=self.history,
            max_completion_tokens=max_tokens,
            reasoning_effort=effort,
            parallel_tool_calls=parallel,
            extra_body=self.extra_body | extra,
        )
        if tools:
            functions = [dict(name=name, parameters=parameters) for name, parameters in tools]
            fields["tools"] = [{"type": "function", "function": function} for function in functions]
            named_choice = {"type": "function", "function": {"name": choice}}
            fields["tool_choice"] = choice if choice in TOOL_CHOICE_MODES else named_choice
        if schema:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        if self.stream:
            with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                response = stream.until_done().current_completion_snapshot
        else:
            response = self.client.chat.completions.create(**fields)
        message = response.choices[0].message
        self.history.append(message)
        calls = message.tool_calls or []
        return Reply(
            reasoning=getattr(message, "reasoning_content", ""),
            text=message.content or "",
            calls=[(call.function.name, parse_if_json(call.function.arguments)) for call in calls],
            call_ids=[call.id for call in calls],
            finish_reason=response.choices[0].finish_reason,
            prompt_tokens=response.usage.prompt_tokens,
            cached_tokens=response.usage.prompt_tokens_details.cached_tokens,
            output_tokens=response.usage.completion_tokens,
        )


class MessagesSession(SdkSession):
    FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}

    def image_part(self, data):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
        return {"type": "image", "source": source}

    def add_tool_result(self, call_id, *content):
        result = {"type": "tool_result", "tool_use_id": call_id, "content": self.parts(content)}
        self.history.append({"role": "user", "content": [result | {"cache_control": {"type": "ephemeral"}}]})

    def generate(self, tools=(), choice="auto", parallel=True, schema=None, effort=None, max_tokens=200, **extra):
        modes = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
        tool_choice = modes.get(choice, {"type": "tool", "name": choice})
        output_format = {"type": "json_schema", "schema": schema} if schema else None
        fields = dict(
            model="toy",
            messages=self.history,
            max_tokens=max_tokens,
            thinking={"type": "adaptive"},
            tools=[dict(name=name, input_schema=parameters) for name, parameters in tools],
            tool_choice=tool_choice | {"disable_parallel_tool_use": not parallel},
            extra_body=self.extra_body | extra | {"output_config": {"effort": effort, "format": output_format}},
        )
        if self.stream:
            with self.client.messages.stream(**fields) as stream:
                response = stream.get_final_message()
        else:
            response = self.client.messages.create(**fields)
        self.history.append({"role": "assistant", "content": response.content})
        thinking_blocks = [block for block in response.content if block.type == "thinking"]
        calls = [block for block in response.content if block.type == "tool_use"]
        assert all(block.signature for block in thinking_blocks)
        return Reply(
            reasoning="".join(block.thinking for block in thinking_blocks),
            text="".join(block.text for block in response.content if block.type == "text"),
            calls=[(call.name, call.input) for call in calls],
            call_ids=[call.id for call in calls],
            finish_reason=self.FINISH_REASONS[response.stop_reason],
            prompt_tokens=response.usage.input_tokens + response.usage.cache_read_input_tokens,
            cached_tokens=response.usage.cache_read_input_tokens,
            output_tokens=response.usage.output_tokens,
        )


class ResponsesSession(SdkSession):
    def text_part(self, text):
        return {"type": "input_text", "text": text}

    def image_part(self, data):
        return {"type": "input_image", "image_url": data_url(data)}

    def add_tool_result(self, call_id, *content):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": self.parts(content)})

    def generate(self, tools=(), choice="auto", parallel=True, schema=None, effort=None, max_tokens=200, **extra):
        fields = dict(
            model="toy",
            input=self.history,
            max_output_tokens=max_tokens,
            reasoning={"effort": effort},
            tools=[dict(type="function", name=name, parameters=parameters) for name, parameters in tools],
            tool_choice=choice if choice in TOOL_CHOICE_MODES else {"type": "function", "name": choice},
            parallel_tool_calls=parallel,
            store=False,
            extra_body=self.extra_body | extra,
        )
        if schema:
            fields["text"] = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
        if self.stream:
            with self.client.responses.stream(**fields) as stream:
                *events, last = stream
            response = last.response
            deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
            item_texts = [getattr(item, "arguments", None) or item.content[0].text for item in response.output]
            assert deltas == "".join(item_texts)
        else:
            response = self.client.responses.create(**fields)
        self.history += [json.loads(item.model_dump_json(warnings=False)) for item in response.output]
        calls = [item for item in response.output if item.type == "function_call"]
        finish_reason = "tool_calls" if calls else "stop"
        if response.status == "incomplete":
            finish_reason = "length"
        return Reply(
            reasoning="".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            text=response.output_text,
            calls=[(call.name, parse_if_json(call.arguments)) for call in calls],
            call_ids=[call.call_id for call in calls],
            finish_reason=finish_reason,
            prompt_tokens=response.usage.input_tokens,
            cached_tokens=response.usage.input_tokens_details.cached_tokens,
            output_tokens=response.usage.output_tokens,
        )


def parse_if_json(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


APIS = {"chat": ChatSession, "messages": MessagesSession, "responses": ResponsesSession}
