"""Builds the grammar for a structured output or a required tool call, in llguidance's variant of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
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
from headrace.text.tools.formats import TOOL_CALL_TAGS, JsonListFormat, TaggedFormat, ToolCallFormat, tag_token_ids

MAX_GRAMMAR_CHARACTERS = 16 * MAX_SCHEMA_CHARACTERS

# JSON gets one fixed spacing, the commonest. Given the choice, a small model can write white space for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = r"/(.|\n)*/"


def candidate_grammars(
    structured_outputs: StructuredOutputs | None,
    conversation: Conversation | None,
    tool_call_format: ToolCallFormat,
    tokenizer: Tokenizer,
) -> list[str]:
    """Returns grammars for the answer, the strictest first. The list is empty if the answer is unconstrained.

    A tool's schema may use features that no grammar can enforce. So with tools there is a second grammar to fall back
    on, which enforces the syntax of a call and not the schemas.
    """
    must_call = conversation is not None and conversation.tool_choice == "required"
    if not structured_outputs and not must_call:
        return []
    tools = conversation.callable_tools if conversation else []
    schema_modes = [True, False] if tools else [False]
    grammars = []
    for enforce_schemas in schema_modes:
        builder = _GrammarBuilder(tokenizer)
        alternatives = []
        if structured_outputs and not must_call:
            alternatives.append(builder.structured_output(structured_outputs))
        if conversation and tools:
            allow_parallel = conversation.allows_parallel_calls
            alternatives.append(builder.tool_calls(tool_call_format, tools, allow_parallel, enforce_schemas))
        lines = [f"start: {' | '.join(alternatives)}", *builder.rules]
        grammars.append(replace_surrogates("\n".join(lines)))
    return grammars


class _GrammarBuilder:
    """Each method returns a Lark expression, and adds to `rules` the rules that the expression refers to.

    A caller's text gets into the grammar only as escaped JSON or as a regex, so it cannot add rules of its own.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.rules: list[str] = []
        self._tag_token_ids = tag_token_ids(tokenizer.token_id)
        self._rule_names: dict[tuple[str, str], str] = {}
        too_large = RequestError("the schemas are too large to be enforced", "tools")
        self._input_budget = SizeBudget(MAX_GRAMMAR_CHARACTERS, too_large)
        self._output_budget = SizeBudget(MAX_GRAMMAR_CHARACTERS, too_large)

    def structured_output(self, spec: StructuredOutputs) -> str:
        if spec.choice is not None:
            return self._one_of(spec.choice)
        if spec.grammar is not None:
            root, definitions = gbnf_to_lark(spec.grammar)
            self.rules += definitions
            return root
        if spec.regex is not None:
            return self._rule(f"/{llguidance.regex_to_lark(spec.regex, 'd')}/" if spec.regex else '""')
        if isinstance(spec.json, Mapping):
            return self._json(rewrite_schema(spec.json, self._input_budget))
        return self._json({"type": "object"})

    def tool_calls(
        self, format: ToolCallFormat, tools: Sequence[Tool], allow_parallel: bool, enforce_schemas: bool
    ) -> str:
        """Matches a call of one of these tools, or with `allow_parallel` one or more calls."""
        alternatives = []
        for tool in tools:
            schema = rewrite_schema(tool.parameters, self._input_budget) if enforce_schemas else {}
            if not isinstance(format, TaggedFormat):
                arguments = self._json(schema | {"type": "object"}, lenient=True)
            elif enforce_schemas:
                arguments = self._tagged_arguments(format, tool, schema)
            else:
                arguments = self._any_tagged_arguments(format)
            opening = self._literal(format.before_name + tool.name + format.after_name)
            alternatives.append(f"{opening} {arguments}")
        call = self._rule(f"({' | '.join(alternatives)}) {self._literal(format.end)}")
        calls = f"{call} ({self._literal(format.between_calls)} {call})*" if allow_parallel else call
        if isinstance(format, JsonListFormat):
            return f"{self._literal(format.before_calls)} {calls} {self._literal(format.after_calls)}"
        return calls

    def _tagged_arguments(self, format: TaggedFormat, tool: Tool, parameters: Json) -> str:
        """Matches a tool's arguments in the order of its schema. `parameters` is that schema, rewritten."""
        properties = parameters.get("properties")
        if not isinstance(properties, dict):
            takes_arguments = bool(tool.parameters.keys() - {"type"})
            return self._any_tagged_arguments(format) if takes_arguments else ""
        required = parameters.get("required")
        arguments = []
        for key in properties:
            value = self._tagged_value(format, tool, parameters, key)
            argument = f"({self._literal(format.before_key)} {quoted(key)} {self._literal(format.after_key)} {value})"
            is_required = isinstance(required, list) and key in required
            arguments.append(argument if is_required else f"{argument}?")
        return " ".join(arguments)

    def _tagged_value(self, format: TaggedFormat, tool: Tool, parameters: Json, key: str) -> str:
        """Matches one argument's value and its closing tag. Of a string's constraints, only `enum` is enforced."""
        schema = parameters["properties"][key]
        if not isinstance(schema, dict):  # `true` is a valid schema too.
            schema = {}
        enum = schema.get("enum")
        if isinstance(enum, list) and enum:
            values = [value if isinstance(value, str) else json.dumps(value) for value in enum]
            return f"({' | '.join(map(quoted, values))}) {self._literal(format.after_value)}"
        if "string" in argument_types(tool.parameters, key):
            return self._text_up_to(format.after_value)
        if "$ref" in json.dumps(schema):
            schema = schema | {name: parameters[name] for name in ("$defs", "definitions") if name in parameters}
        return f"{self._json(schema, lenient=True)} {self._literal(format.after_value)}"

    def _any_tagged_arguments(self, format: TaggedFormat) -> str:
        """Matches any number of arguments, with any keys and values."""
        key = f"{self._literal(format.before_key)} /[^<>\\n]+/ {self._literal(format.after_key)}"
        return f"({key} {self._text_up_to(format.after_value)})*"

    def _text_up_to(self, ending: str) -> str:
        """Matches any text, up to and including the first occurrence of `ending`."""
        if ending in self._tag_token_ids:
            return f"{_ANY_TEXT} {self._literal(ending)}"
        return self._rule(f"{_ANY_TEXT} {quoted(ending)}", "[lazy]")

    def _literal(self, text: str) -> str:
        """Matches fixed text of a tool call format. A tag that has a token of its own matches only that token."""
        terms = []
        for piece in re.split(f"({'|'.join(map(re.escape, TOOL_CALL_TAGS))})", text):
            if piece in self._tag_token_ids:
                terms.append(f"<[{self._tag_token_ids[piece]}]>")
            elif piece:
                terms.append(quoted(piece))
        return " ".join(terms)

    def _json(self, schema: Any, lenient: bool = False) -> str:
        """Matches JSON that fits the schema. With `lenient`, llguidance ignores the keywords that it cannot enforce."""
        options = _JSON_STYLE | {"lenient": lenient, "coerce_one_of": lenient}
        return self._rule(f"%json {json.dumps(dict(schema) | {'x-guidance': options}, ensure_ascii=False)}")

    def _one_of(self, texts: Sequence[str]) -> str:
        """Matches any of these texts with a single lexeme. As alternatives of a rule, each would cost a parser item."""
        name = f"CHOICE{len(self.rules)}"
        self.rules.append(f"{name}: {' | '.join(map(quoted, texts))}")
        return name

    def _rule(self, body: str, attributes: str = "") -> str:
        """Returns the name of a rule with this body, and adds the rule if it is new.

        Sharing equal rules saves compiling `{"type": "integer"}` again for each of a thousand tools.
        """
        self._output_budget.spend(body)
        if (body, attributes) not in self._rule_names:
            name = f"rule{len(self.rules)}"
            self._rule_names[body, attributes] = name
            self.rules.append(f"{name}{attributes}: {body}")
        return self._rule_names[body, attributes]
