"""What an answer must look like, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from typing import Any

import llguidance

from headrace.core.errors import RequestError
from headrace.core.fields import Json
from headrace.core.structured_outputs import MAX_SCHEMA_CHARACTERS, SizeBudget, StructuredOutputs
from headrace.core.text import replace_surrogates
from headrace.text.conversation import Conversation, Tool
from headrace.text.gbnf import gbnf_to_lark
from headrace.text.json_schema import rewrite_schema
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.arguments import argument_types, quoted
from headrace.text.tools.formats import TOOL_CALL_TAGS, TaggedFormat, ToolCallFormat, tag_token_ids

MAX_GRAMMAR_CHARACTERS = 16 * MAX_SCHEMA_CHARACTERS

# One way of spacing, which is the commonest. Given the choice, a small model can write white space for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = r"/(.|\n)*/"


def candidate_grammars(
    structure: StructuredOutputs | None, conversation: Conversation | None, format: ToolCallFormat, tokenizer: Tokenizer
) -> list[str]:
    """Empty if the answer is free. A tool's schema may have what no grammar can, so a second one then does without."""
    tools = conversation.callable_tools if conversation else []
    must_call = bool(conversation and conversation.tool_choice == "required")
    if not structure and not must_call:
        return []
    grammars = []
    for with_schemas in (True, False) if tools else (False,):
        lark = _Lark(tokenizer)
        choices = [lark.structure(structure)] if structure and not must_call else []
        if conversation and tools:
            choices.append(lark.calls(format, tools, conversation.allows_parallel_calls, with_schemas))
        grammars.append(replace_surrogates("\n".join([f"start: {' | '.join(choices)}", *lark.rules])))
    return grammars


class _Lark:
    """Each method gives an expression. What came from a caller gets into the grammar only as JSON or as a regex."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.rules: list[str] = []
        self._tokens = tag_token_ids(tokenizer.token_id)
        self._rule_names: dict[tuple[str, str], str] = {}
        too_large = RequestError("the schemas are too large to be enforced", "tools")
        self._read = SizeBudget(MAX_GRAMMAR_CHARACTERS, too_large)
        self._written = SizeBudget(MAX_GRAMMAR_CHARACTERS, too_large)

    def structure(self, s: StructuredOutputs) -> str:
        if s.choice is not None:
            return self._one_of(s.choice)
        if s.grammar is not None:
            root, definitions = gbnf_to_lark(s.grammar)
            self.rules += definitions
            return root
        if s.regex is not None:
            return self._rule(f"/{llguidance.regex_to_lark(s.regex, 'd')}/" if s.regex else '""')
        return self._json({"type": "object"} if s.json is None else rewrite_schema(s.json, self._read))

    def calls(self, format: ToolCallFormat, tools: Sequence[Tool], several: bool, with_schemas: bool) -> str:
        bodies = []
        for tool in tools:
            schema = rewrite_schema(tool.parameters, self._read) if with_schemas else {}
            if isinstance(format, TaggedFormat):
                arguments = " ".join(self._tagged(format, tool, schema) if with_schemas else [self._any_tagged(format)])
            else:
                arguments = self._json(schema | {"type": "object"}, lenient=True)
            bodies.append(f"{self._spelt(format.before_name + tool.name + format.after_name)} {arguments}")
        call = self._rule(f"({' | '.join(bodies)}) {self._spelt(format.end)}")
        return f"{call} ({self._spelt(format.between_calls)} {call})*" if several else call

    def _tagged(self, f: TaggedFormat, tool: Tool, parameters: Json) -> list[str]:
        """In the schema's order. A string is held to its `enum`, and to nothing else."""
        properties, required = parameters.get("properties"), parameters.get("required")
        if not isinstance(properties, dict):
            return [self._any_tagged(f)] if tool.parameters.keys() - {"type"} else []
        arguments = []
        for key, schema in properties.items():
            schema = schema if isinstance(schema, dict) else {}  # `true` is a schema too
            if isinstance(listed := schema.get("enum"), list) and listed:
                values = [each if isinstance(each, str) else json.dumps(each) for each in listed]
                value = f"({' | '.join(map(quoted, values))}) {self._spelt(f.after_value)}"
            elif "string" in argument_types(tool.parameters, key):
                value = self._text_up_to(f.after_value)
            else:
                shared = {name: parameters[name] for name in ("$defs", "definitions") if name in parameters}
                if "$ref" in json.dumps(schema):
                    schema = schema | shared
                value = f"{self._json(schema, lenient=True)} {self._spelt(f.after_value)}"
            argument = f"({self._spelt(f.before_key)} {quoted(key)} {self._spelt(f.after_key)} {value})"
            arguments.append(argument if isinstance(required, list) and key in required else f"{argument}?")
        return arguments

    def _any_tagged(self, f: TaggedFormat) -> str:
        return (
            f"({self._spelt(f.before_key)} /[^<>\\n]+/ {self._spelt(f.after_key)} {self._text_up_to(f.after_value)})*"
        )

    def _text_up_to(self, ending: str) -> str:
        if ending in self._tokens:
            return f"{_ANY_TEXT} {self._spelt(ending)}"
        return self._rule(f"{_ANY_TEXT} {quoted(ending)}", "[lazy]")

    def _spelt(self, text: str) -> str:
        """A format's own text, with its markers as tokens."""
        pieces = filter(None, re.split(f"({'|'.join(TOOL_CALL_TAGS)})", text))
        return " ".join(f"<[{self._tokens[piece]}]>" if piece in self._tokens else quoted(piece) for piece in pieces)

    def _json(self, schema: Any, lenient: bool = False) -> str:
        options = _STYLE | {"lenient": lenient, "coerce_one_of": lenient}
        return self._rule(f"%json {json.dumps(dict(schema) | {'x-guidance': options}, ensure_ascii=False)}")

    def _one_of(self, texts: Sequence[str]) -> str:
        """One lexeme for all of them. As alternatives of a rule, each would be an item for the parser to carry."""
        name = f"CHOICE{len(self.rules)}"
        self.rules.append(f"{name}: {' | '.join(map(quoted, texts))}")
        return name

    def _rule(self, body: str, attributes: str = "") -> str:
        """Equal rules are written once, which saves compiling `{"type": "integer"}` for each of a thousand tools."""
        self._written.spend(body)
        if (body, attributes) not in self._rule_names:
            name = f"rule{len(self.rules)}"
            self._rule_names[body, attributes] = name
            self.rules.append(f"{name}{attributes}: {body}")
        return self._rule_names[body, attributes]
