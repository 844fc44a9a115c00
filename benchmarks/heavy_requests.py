"""The heaviest requests that the stated limits allow, and some just past them, for `benchmarks.isolation`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from headrace.api.http import MAX_BODY_BYTES
from headrace.core.json_input import MAX_BACKSLASHES, MAX_NODES, MAX_OBJECTS, MAX_TEXT_CHARACTERS, MAX_VALUES
from standins.media import data_url, encode_image, video_file

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
COUNT = "/v1/messages/count_tokens"
RESPONSES = "/v1/responses"
TOKENIZE = "/tokenize"

VOCABULARY = 49_152
HELLO = [{"role": "user", "content": "Hello"}]
BODY = MAX_BODY_BYTES - 1000
NODES = MAX_NODES - 100
OBJECTS = MAX_OBJECTS - 100
VALUES = MAX_VALUES - 100
CHARACTERS = MAX_TEXT_CHARACTERS - 1000
Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    route: str
    make_body: Callable[[], Json | bytes]
    pixels: int = 0

    def body(self) -> bytes:
        body = self.make_body()
        if isinstance(body, bytes):
            return body
        return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def repeated(unit: str, size: int) -> str:
    return unit * (size // len(unit))


def unknown_field(value: str) -> bytes:
    return f'{{"prompt":"Hello","max_tokens":1,"unknown":{value}}}'.encode()


def listed(item: str, count: int) -> str:
    return f"[{','.join([item] * count)}]"


def tool(name: str = "f", **fields: Any) -> Json:
    return {"type": "function", "function": {"name": name, **fields}}


def call(arguments: str = "{}", id: str = "1") -> Json:
    return {"id": id, "function": {"name": "f", "arguments": arguments}}


def turn(role: str, **fields: Any) -> Json:
    return {"messages": [*HELLO, {"role": role, **fields}, *HELLO]}


def json_cases() -> Iterator[Case]:
    values = {
        "60 MB of []": lambda: listed("[]", 20_000_000),
        "most arrays": lambda: listed("[]", NODES),
        "most objects": lambda: listed('{"a":0}', OBJECTS),
        "most keys": lambda: json.dumps(dict.fromkeys(map(str, range(NODES)), 0)),
        "most integers": lambda: listed("300", VALUES),
        "most floats": lambda: listed("0.1", VALUES),
        "long integers": lambda: listed("9" * 4000, 3900),
        "20-digit integers": lambda: listed("9" * 20, 790_000),
        "escapes": lambda: '"' + ("a" * 13 + "\\n") * MAX_BACKSLASHES + '🙂"',
        "too many escapes": lambda: '"' + repeated("a\\n", BODY) + '🙂"',
        "half emoji": lambda: '"' + "\\ud83d" * MAX_BACKSLASHES + '"',
        "ASCII with one emoji": lambda: '"' + repeated("a", BODY) + '🙂"',
        "Chinese": lambda: '"' + repeated("你", BODY // 3) + '"',
        "white space": lambda: repeated(" ", BODY) + "0",
        "nesting": lambda: "[" * 200_000 + "]" * 200_000,
    }
    for name, make in values.items():
        yield Case("JSON", name, COMPLETIONS, lambda make=make: unknown_field(make()))


TEXTS = {
    "`<`": lambda: repeated("<", CHARACTERS),
    "markers": lambda: repeated("<think>", CHARACTERS * 7 // 10) + "🙂",
    "words with one emoji": lambda: repeated("The same tokens under any load. ", CHARACTERS - 10) + "🙂 <think>",
    "spaces": lambda: repeated(" ", CHARACTERS) + "a",
    "emoji": lambda: repeated("🙂", CHARACTERS // 4),
    "a whole body of ASCII": lambda: repeated("a", BODY - 1000),
    "a whole body": lambda: repeated("a", BODY - 1000) + "🙂",
}

# Each gives a body that holds the text in one field.
TEXT_FIELDS: dict[str, tuple[str, Callable[[str], Json]]] = {
    "chat content": (CHAT, lambda text: turn("user", content=text)),
    "chat reasoning": (CHAT, lambda text: turn("assistant", reasoning_content=text)),
    "chat answer": (CHAT, lambda text: turn("assistant", content=text)),
    "chat arguments": (CHAT, lambda text: turn("assistant", tool_calls=[call(f'{{"a":"{text}"}}')])),
    "chat broken arguments": (CHAT, lambda text: turn("assistant", tool_calls=[call(text)])),
    "chat result": (CHAT, lambda text: turn("tool", content=text)),
    "chat call id": (CHAT, lambda text: turn("tool", tool_call_id=text)),
    "chat tool": (CHAT, lambda text: {"messages": HELLO, "tools": [tool(description=text)]}),
    "chat tool name": (CHAT, lambda text: {"messages": HELLO, "tools": [tool(text)]}),
    "chat tool choice": (CHAT, lambda text: {"messages": HELLO, "tools": [tool()], "tool_choice": tool(text)}),
    "chat variable": (CHAT, lambda text: {"messages": HELLO, "chat_template_kwargs": {"a": text}}),
    "chat role": (CHAT, lambda text: turn(text)),
    "chat part type": (CHAT, lambda text: turn("user", content=[{"type": text}])),
    "chat image": (
        CHAT,
        lambda text: turn("user", content=[{"type": "image_url", "image_url": "data:;base64," + text}]),
    ),
    "chat model": (CHAT, lambda text: {"messages": HELLO, "model": text}),
    "chat stop": (CHAT, lambda text: {"messages": HELLO, "stop": text}),
    "chat regex": (CHAT, lambda text: {"messages": HELLO, "guided_regex": text}),
    "prompt": (COMPLETIONS, lambda text: {"prompt": text}),
    "prompts": (COMPLETIONS, lambda text: {"prompt": [text[: len(text) // 1024]] * 1024}),
    "tokenize": (TOKENIZE, lambda text: {"prompt": text, "return_token_strs": True}),
    "Messages system": (MESSAGES, lambda text: {"messages": HELLO, "system": text}),
    "Messages count": (COUNT, lambda text: turn("user", content=text)),
    "Messages input": (
        MESSAGES,
        lambda text: turn("assistant", content=[{"type": "tool_use", "id": "1", "name": "f", "input": {"a": text}}]),
    ),
    "Responses input": (RESPONSES, lambda text: {"input": text}),
    "Responses instructions": (RESPONSES, lambda text: {"input": "a", "instructions": text, "stream": True}),
    "Responses hosted tool": (
        RESPONSES,
        lambda text: {"input": "a", "tools": [{"type": "web_search", "a": text}], "stream": True},
    ),
}


def text_cases(thorough: bool) -> Iterator[Case]:
    """Every field gets the costliest texts, and a few fields get them all."""
    for field, (route, body_with) in TEXT_FIELDS.items():
        gets_all = thorough or field in ("chat reasoning", "tokenize")
        for name in TEXTS if gets_all else ("words with one emoji", "a whole body"):
            make = partial(lambda body_with, text: body_with(text()), body_with, TEXTS[name])
            yield Case("Text", f"{field}: {name}", route, make)
    yield Case("Text", "4 MB of `<`", CHAT, lambda: turn("assistant", reasoning_content="<" * 4_000_000))
    yield Case("Text", "4,000,000 tokens", TOKENIZE, lambda: {"prompt": "1" * 4_000_000, "return_token_strs": True})


def list_cases() -> Iterator[Case]:
    calls = [call(id=str(number)) for number in range(10_000)]
    results = [{"role": "tool", "tool_call_id": each["id"]} for each in calls]
    functions = [{"name": f"f{number}"} for number in range(2048)]
    function_call = {"type": "function_call", "call_id": "1", "name": "f"}
    bodies: dict[str, tuple[str, Callable[[], Json]]] = {
        "messages": (CHAT, lambda: {"messages": HELLO * 20_000}),
        "parts": (CHAT, lambda: turn("user", content=[{"type": "text", "text": ""}] * (NODES // 5))),
        "calls": (CHAT, lambda: turn("assistant", tool_calls=[{"function": {"name": ""}}] * (OBJECTS // 2))),
        "calls and results": (
            CHAT,
            lambda: {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]},
        ),
        "arrays in arguments": (CHAT, lambda: turn("assistant", tool_calls=[call(f'{{"a":{listed("[]", NODES)}}}')])),
        "numbers in arguments": (
            CHAT,
            lambda: turn("assistant", tool_calls=[call(f'{{"a":{listed("300", 199_000)}}}')]),
        ),
        "arrays in a schema": (CHAT, lambda: {"messages": HELLO, "tools": [tool(parameters={"a": [[]] * NODES})]}),
        "numbers in a schema": (CHAT, lambda: {"messages": HELLO, "tools": [tool(parameters={"a": [300] * 199_000})]}),
        "arrays in a schema as text": (CHAT, lambda: {"messages": HELLO, "guided_json": listed("[]", 20_000_000)}),
        "variables": (CHAT, lambda: {"messages": HELLO, "chat_template_kwargs": dict.fromkeys(range(NODES), 0)}),
        "thinking blocks": (MESSAGES, lambda: turn("assistant", content=[{"type": "thinking"}] * OBJECTS)),
        "unknown blocks": (MESSAGES, lambda: turn("user", content=[{"type": "a"}] * OBJECTS)),
        "system blocks": (MESSAGES, lambda: {"messages": HELLO, "system": [{"text": "a"}] * OBJECTS}),
        "items": (RESPONSES, lambda: {"input": [*HELLO, *[function_call] * 19_999]}),
        "namespaces": (
            RESPONSES,
            lambda: {
                "input": "a",
                "tools": [{"type": "namespace", "name": f"n{n}", "tools": functions} for n in range(48)],
            },
        ),
        "token ids": (COMPLETIONS, lambda: {"prompt": [[300] * 1_000_000] * 2}),
        "token ids, n 1024": (COMPLETIONS, lambda: {"prompt": [300] * 1_000_000, "n": 1024, "repetition_penalty": 1.1}),
        "1,024 prompts": (COMPLETIONS, lambda: {"prompt": [[300 + n] * 2000 for n in range(1024)]}),
        "detokenize": ("/detokenize", lambda: {"tokens": [3000] * VALUES}),
        "echo, n 1024": (COMPLETIONS, lambda: {"prompt": [300] * 180, "n": 1024, "echo": True, "logprobs": 20}),
        "token ids back, n 1024": (
            COMPLETIONS,
            lambda: {"prompt": [300] * 3900, "n": 1024, "return_token_ids": True, "max_tokens": 1},
        ),
    }
    for name, (route, make) in bodies.items():
        yield Case("Lists", name, route, make)


def sampling_cases() -> Iterator[Case]:
    endless = {"prompt": "Hello", "max_tokens": 1_000_000, "ignore_eos": True}
    stops = ["a" * 1023 + str(number % 10) for number in range(64)]
    fields: dict[str, Callable[[], Json]] = {
        "n 256, endless": lambda: {"n": 256},
        "n 1024, endless, streamed with log-probabilities": lambda: {"n": 1024, "logprobs": 20, "stream": True},
        "n 1024, endless, with log-probabilities": lambda: {"n": 1024, "logprobs": 20},
        "whole-vocabulary logit_bias, n 64": lambda: {"n": 64, "logit_bias": dict.fromkeys(range(VOCABULARY), 1)},
        "whole-vocabulary logit_bias, n 1024, seeded": lambda: {
            "n": 1024,
            "seed": 1,
            "frequency_penalty": 1,
            "logit_bias": dict.fromkeys(range(VOCABULARY), 1),
        },
        "stop tokens, n 1024": lambda: {"n": 1024, "min_tokens": 1000, "stop_token_ids": [*range(VOCABULARY - 9)] * 40},
        "stop strings, n 1024": lambda: {"n": 1024, "stop": stops, "logit_bias": {81: 100}},
    }
    for name, make in fields.items():
        yield Case("Sampling", name, COMPLETIONS, lambda make=make: endless | make())


def grammar_cases() -> Iterator[Case]:
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    optional = {"type": "object", "properties": {f"property{number}": {"const": 1} for number in range(3000)}}
    tools = [tool(f"f{number}", parameters=schema) for number in range(2048)]
    fields: dict[str, Callable[[], Json]] = {
        "nested repeats, n 32": lambda: {"n": 32, "guided_regex": "((a{1000}){1000}){1000}"},
        "2,000 choices, n 1024": lambda: {"n": 1024, "guided_choice": [f"choice {n}" for n in range(2000)]},
        "2,048 tools, required, n 1024": lambda: {"n": 1024, "tools": tools, "tool_choice": "required"},
        "a costly regex late in the reply, n 4": lambda: {"n": 4, "guided_regex": "[bc]{110}d?((a{1000}){1000}){1000}"},
        "a regex with many states, n 1024": lambda: {"n": 1024, "guided_regex": r"(\w*[aeiou ]\w{20}\W*){500}"},
        "an ambiguous grammar, n 4": lambda: {"n": 4, "grammar": "root ::= [bc]{130} s\ns ::= s s | ."},
        "3,000 optional properties, n 1024": lambda: {"n": 1024, "json_schema": optional},
        "a large multipleOf": lambda: {"json_schema": {"type": "integer", "multipleOf": 999_983}},
        "any JSON, n 1024": lambda: {"n": 1024, "response_format": {"type": "json_object"}},
    }
    for name, make in fields.items():
        yield Case("Grammars", name, CHAT, lambda make=make: {"messages": HELLO, "thinking_token_budget": 0} | make())


def media_cases() -> Iterator[Case]:
    def showing(files: Callable[[], list[bytes]], kind: str = "image") -> Callable[[], Json]:
        return lambda: turn("user", content=[{"type": f"{kind}_url", f"{kind}_url": data_url(f)} for f in files()])

    def blank(mode: str, size: tuple[int, int], format: str, **options: Any) -> Callable[[], list[bytes]]:
        return lambda: [encode_image(Image.new(mode, size), format, **options)]

    def noise() -> list[bytes]:
        return [
            encode_image(Image.fromarray(np.random.default_rng(0).integers(0, 255, (3900, 4000, 3), np.uint8)), "BMP")
        ]

    turned = Image.Exif()
    turned[0x0112] = 6
    largest = (10_000, 8000)
    for name, files, pixels in (
        ("largest transparent PNG", blank("RGBA", largest, "PNG"), 80_000_000),
        ("largest 16-bit PNG", blank("I;16", largest, "PNG"), 80_000_000),
        ("largest palette GIF", blank("P", largest, "GIF", transparency=0), 80_000_000),
        ("largest turned JPEG", blank("RGB", largest, "JPEG", exif=turned), 80_000_000),
        ("largest WebP", blank("RGBA", largest, "WEBP", method=0), 80_000_000),
        ("one row", blank("L", (80_000_000, 1), "PNG"), 80_000_000),
        ("one column", blank("L", (1, 80_000_000), "PNG"), 80_000_000),
        ("largest file", noise, 15_600_000),
        ("1,024 images of a pixel", lambda: blank("RGB", (1, 1), "PNG")() * 1024, 1024),
        ("1,024 images", lambda: blank("RGB", (448, 448), "PNG")() * 1024, 1024 * 448 * 448),
    ):
        yield Case("Media", name, CHAT, showing(files), pixels)
    longest = showing(lambda: [video_file([Image.new("RGB", (320, 240))] * 1200, 2)], "video")
    yield Case("Media", "longest video", CHAT, longest, 1200 * 320 * 240)


def all_cases(thorough: bool) -> list[Case]:
    return [*json_cases(), *text_cases(thorough), *list_cases(), *sampling_cases(), *grammar_cases(), *media_cases()]
