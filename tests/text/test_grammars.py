"""Grammars without a model: which texts they allow, what they refuse up front, and that they hold to the end."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Literal

import numpy as np
import pydantic
import pytest

from headrace import RequestError, StructuredOutputs
from headrace.core.request import GrammarSpec
from headrace.text.conversation import Conversation, Message, Tool
from headrace.text.grammar import candidate_grammars
from headrace.text.structured_output_manager import StructuredOutputManager, StructuredOutputMatcher
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.formats import GLM, HERMES, QWEN
from standins import TOY

TOKENIZER = Tokenizer(TOY)
END = TOKENIZER.token_id("<|user|>")
MANAGER = StructuredOutputManager(TOKENIZER, 512, {END})
TOKEN_BYTES = {token: TOKENIZER.token_bytes(token) for token in range(512) if token != END}


def grammar_spec(conversation=None, format=HERMES, manager=MANAGER, **form):
    grammars = candidate_grammars(StructuredOutputs(**form) if form else None, conversation, format, TOKENIZER)
    assert manager.first_valid_grammar(grammars) == grammars[0]
    return GrammarSpec(grammars[0], budget=None, is_chat=False, thinking=False)


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.allowed(()), np.uint8), bitorder="little")).tolist()


def accepts(spec, text, manager=MANAGER):
    matcher = StructuredOutputMatcher(manager, spec)
    rest = text.encode()
    while rest:
        fitting = [
            token for token in allowed(matcher) if TOKEN_BYTES.get(token) and rest.startswith(TOKEN_BYTES[token])
        ]
        if not fitting:
            return False
        token = max(fitting, key=lambda token: len(TOKEN_BYTES[token]))
        matcher.note(token)
        rest = rest[len(TOKEN_BYTES[token]) :]
    may_end = END in allowed(matcher)
    matcher.note(END)
    return may_end and not matcher.failure


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


ID4 = "9f1c2d3e-1111-4222-8333-abcdefabcdef"
# A type, a value that pydantic takes, and one that the grammar must forbid.
TYPES = {
    "numbers": (set[int], [3, 1], ["a"]),
    "colours": (frozenset[Color], ["blue", "red"], ["red", "red"]),
    "path": (pathlib.Path, "a/b", 1),
    "id": (pydantic.UUID4, ID4, ID4.replace("-4", "-1")),
    "bytes": (bytes, "a", 1),
    "secret": (pydantic.SecretStr, "a", 1),
    "base64": (pydantic.Base64Str, "YQ==", "YQ="),
    "decimal": (decimal.Decimal, 1.5, []),
    "regex": (re.Pattern, "a+", 1),
    "day": (datetime.date, "2020-02-03", "2020-13-03"),
    "address": (pydantic.IPvAnyAddress, "fe80::1", "1::2::3"),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8", "10.0.0.0/33"),
    "by_colour": (dict[Color, int], {"blue": 1}, {"green": 1}),
    "by_name": (dict[Literal["x", "y"], int], {"x": 1, "y": 2}, {"x": "a"}),
    "by_id": (dict[uuid.UUID, int], {ID4: 1}, {"a": 1}),
}


def check_fields(schema, cases):
    """All the fields are in one schema, so that there is only one grammar to compile."""
    form = grammar_spec(json=schema)
    for name, (right, wrong) in cases.items():
        assert accepts(form, json.dumps({name: right})), name
        assert not accepts(form, json.dumps({name: wrong})), name


def test_pydantics_types():
    fields = {name: (kind, None) for name, (kind, _, _) in TYPES.items()}
    model = pydantic.create_model("All", __config__={"extra": "forbid"}, **fields)
    model.model_validate_json(json.dumps({name: right for name, (_, right, _) in TYPES.items()}))
    check_fields(model.model_json_schema(), {name: case[1:] for name, case in TYPES.items()})


def test_zods_types():
    """The schemas are as zod 4.6 and zod-to-json-schema write them."""

    def record(**keys):
        return {
            "type": "object",
            "propertyNames": {"type": "string"} | keys,
            "additionalProperties": {"type": "number"},
        }

    host = r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$"  # noqa: E501
    cases = {
        "record": (record(), {"a": 1}, {"a": "b"}),
        "by_enum": (record(enum=["a", "b"]) | {"required": ["a", "b"]}, {"a": 1, "b": 2}, {"a": 1}),
        "by_regex": (record(pattern=r"^k\d$"), {"k1": 1, "k2": 2}, {"kk": 1}),
        "by_length": (record(minLength=2, maxLength=4), {"abc": 1}, {"a": 1}),
        "optional": ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        "cuid": ({"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]+$"}, "a1", "A"),
        "host": ({"type": "string", "format": "hostname", "pattern": host}, "a.b", "a b"),
    }
    properties = {name: case[0] for name, case in cases.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    check_fields(schema, {name: case[1:] for name, case in cases.items()})


NESTED = r"""
# A comment, then names that differ only in their case and their dashes.
root ::= a-b | a_b
a-b  ::=
    "(" ( root ("," ws root)* )? ")"  # A list.
a_b  ::= [a-z]+ "s" | A_B{2,3}
A_B  ::= [0-9]
ws   ::= | " "
"""


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        (NESTED, ["cats", "(12, (ss,123),())"], ["cat", "1", "1234", "(ss", "(ss,  ss)"]),
        (r'root ::= "\u00e9\x41" . [^a-c\]] [&&/^-]{2} "/ | /"', ["éA\nd&-/ | /"], ["éA\n]&-/ | /", "éA\nd&./ | /"]),
    ],
    ids=["nested", "escapes"],
)
def test_gbnf(grammar, right, wrong):
    form = grammar_spec(grammar=grammar)
    assert [accepts(form, text) for text in right + wrong] == [True] * len(right) + [False] * len(wrong)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"grammar": 'a ::= "b"'}, "root is not defined"),
        ({"grammar": 'root ::= "a"\nb ::= ("c"'}, r"expected \), on line 2"),
        ({"grammar": "root ::= <think>"}, "tokens"),
        ({"grammar": "root ::= " + "(" * 5000}, "nest 64 deep"),
        ({"regex": "b?((a{1000}){1000}){1000}"}, "cannot be enforced"),
        ({"json": {"type": "integer", "multipleOf": 999983}}, "too much memory"),
        (
            {"json": {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)}}},
            "nest too deep",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_or_costly_grammar_is_refused_up_front(form, cause):
    with pytest.raises(RequestError, match=cause):
        grammar_spec(**form)


def test_thousands_of_choices():
    form = grammar_spec(choice=["", *(f"label {number}" for number in range(3000))])
    assert [accepts(form, text) for text in ("", "label 29", "label 2999", "label 3000")] == [True, True, True, False]


@pytest.mark.parametrize(
    ("format", "call"),
    [
        (GLM, "<tool_call>f2047<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>"),
        (QWEN, "<tool_call>\n<function=f2047>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>"),
        (HERMES, '<tool_call>\n{"name": "f2047", "arguments": {"n": 7}}\n</tool_call>'),
    ],
    ids=["glm", "qwen", "hermes"],
)
def test_the_most_tools_with_a_required_call(format, call):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tools = [Tool(f"f{number}", "", schema) for number in range(2048)]
    form = grammar_spec(Conversation([Message("user", ["a"])], tools, "required"), format)
    assert accepts(form, call)
    assert not accepts(form, call.replace("2047", "2048"))


def test_one_output_that_exhausts_the_lexer_does_not_fail_the_others():
    """Only a long opening leads to the costly part, so validation does not reach it."""
    form = grammar_spec(regex="(x{1,9}|y[yz]{400}w?((a{1000}){1000}){1000})")
    bystander = StructuredOutputMatcher(MANAGER, form)
    (x,) = TOKENIZER.encode("x")
    assert x in allowed(bystander)
    bystander.note(x)
    assert not accepts(form, "y" * 401 + "aa")
    assert x in allowed(bystander)
    assert accepts(form, "xxx")
