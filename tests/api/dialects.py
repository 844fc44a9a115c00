"""One conversation through each official SDK. Streams are joined by the SDKs' own helpers, and replies sent back."""

import base64
import json
import uuid
from dataclasses import dataclass

from standins.media import data_url


@dataclass
class Reply:
    reasoning: str
    text: str
    calls: list  # of (name, arguments)
    ids: list
    ending: str  # stop, length or tool_calls
    prompt_tokens: int
    cached_tokens: int
    tokens: int


def tool(name, required=(), **properties):
    return name, {"type": "object", "properties": properties, "required": list(required)}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("get_weather", ["city"], city=TEXT),
    tool("add", ["a", "b"], a=NUMBER, b=NUMBER),
    tool("echo", ["text"], text=TEXT),
]


class Talk:
    """Content is strings, and bytes for pictures. `choice` is auto, none, required or a tool's name."""

    def __init__(self, client, stream):
        self.client, self.stream, self.history = client, stream, []
        self.extra = {"cache_salt": uuid.uuid4().hex, "temperature": 0}

    def say(self, *content, role="user", **options):
        self.add(role, *content)
        return self.reply(**options)

    def add(self, role, *content):
        self.history.append({"role": role, "content": self.parts(content)})

    def parts(self, content):
        return [self.image(part) if isinstance(part, bytes) else self.words(part) for part in content]

    def words(self, text):
        return {"type": "text", "text": text}


class Chat(Talk):
    def image(self, data):
        return {"type": "image_url", "image_url": {"url": data_url(data)}}

    def answer(self, call_id, *content):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": self.parts(content)})

    def reply(self, tools=(), choice="auto", parallel=True, schema=None, effort=None, limit=200, **extra):
        fields = dict(model="toy", messages=self.history, max_completion_tokens=limit, reasoning_effort=effort)
        if tools:
            fields["tools"] = [{"type": "function", "function": dict(name=n, parameters=p)} for n, p in tools]
            named = {"type": "function", "function": {"name": choice}}
            fields |= dict(tool_choice=choice if choice in ("auto", "none", "required") else named)
        if schema:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        fields |= dict(parallel_tool_calls=parallel, extra_body=self.extra | extra)
        if self.stream:
            with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                whole = stream.until_done().current_completion_snapshot
        else:
            whole = self.client.chat.completions.create(**fields)
        message, usage = whole.choices[0].message, whole.usage
        self.history.append(message)
        calls = message.tool_calls or []
        return Reply(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, loads(call.function.arguments)) for call in calls],
            [call.id for call in calls],
            whole.choices[0].finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
        )


class Messages(Talk):
    def image(self, data):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
        return {"type": "image", "source": source}

    def answer(self, call_id, *content):
        result = {"type": "tool_result", "tool_use_id": call_id, "content": self.parts(content)}
        self.history.append({"role": "user", "content": [result | {"cache_control": {"type": "ephemeral"}}]})

    def reply(self, tools=(), choice="auto", parallel=True, schema=None, effort=None, limit=200, **extra):
        kinds = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
        fields = dict(model="toy", messages=self.history, max_tokens=limit, thinking={"type": "adaptive"})
        fields["tools"] = [dict(name=name, input_schema=parameters) for name, parameters in tools]
        fields["tool_choice"] = kinds.get(choice, {"type": "tool", "name": choice})
        fields["tool_choice"] |= {"disable_parallel_tool_use": not parallel}
        config = {"effort": effort, "format": schema and {"type": "json_schema", "schema": schema}}
        fields["extra_body"] = self.extra | extra | {"output_config": config}
        if self.stream:
            with self.client.messages.stream(**fields) as stream:
                whole = stream.get_final_message()
        else:
            whole = self.client.messages.create(**fields)
        self.history.append({"role": "assistant", "content": whole.content})
        thoughts, texts, calls = ([b for b in whole.content if b.type == t] for t in ("thinking", "text", "tool_use"))
        assert all(block.signature for block in thoughts)
        return Reply(
            "".join(block.thinking for block in thoughts),
            "".join(block.text for block in texts),
            [(call.name, call.input) for call in calls],
            [call.id for call in calls],
            {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}[whole.stop_reason],
            whole.usage.input_tokens + whole.usage.cache_read_input_tokens,
            whole.usage.cache_read_input_tokens,
            whole.usage.output_tokens,
        )


class Responses(Talk):
    def words(self, text):
        return {"type": "input_text", "text": text}

    def image(self, data):
        return {"type": "input_image", "image_url": data_url(data)}

    def answer(self, call_id, *content):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": self.parts(content)})

    def reply(self, tools=(), choice="auto", parallel=True, schema=None, effort=None, limit=200, **extra):
        fields = dict(model="toy", input=self.history, max_output_tokens=limit, reasoning={"effort": effort})
        fields["tools"] = [dict(type="function", name=name, parameters=parameters) for name, parameters in tools]
        named = {"type": "function", "name": choice}
        fields["tool_choice"] = choice if choice in ("auto", "none", "required") else named
        fields |= dict(text={"format": {"type": "json_schema", "name": "x", "schema": schema}}) if schema else {}
        fields |= dict(parallel_tool_calls=parallel, store=False, extra_body=self.extra | extra)
        if self.stream:
            with self.client.responses.stream(**fields) as stream:
                *events, last = stream
            whole = last.response
            deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
            assert deltas == "".join(getattr(i, "arguments", None) or i.content[0].text for i in whole.output)
        else:
            whole = self.client.responses.create(**fields)
        self.history += [json.loads(item.model_dump_json(warnings=False)) for item in whole.output]
        calls = [item for item in whole.output if item.type == "function_call"]
        return Reply(
            "".join(item.content[0].text for item in whole.output if item.type == "reasoning"),
            whole.output_text,
            [(call.name, loads(call.arguments)) for call in calls],
            [call.call_id for call in calls],
            "length" if whole.status == "incomplete" else "tool_calls" if calls else "stop",
            whole.usage.input_tokens,
            whole.usage.input_tokens_details.cached_tokens,
            whole.usage.output_tokens,
        )


def loads(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


DIALECTS = {"chat": Chat, "messages": Messages, "responses": Responses}
