"""Converts a tool call's arguments to and from JSON.

The tagged formats write a string without quotes. So only the tool's schema can tell the string "12" from the number 12.
"""

import json
from typing import Any

import regex
from pydantic_core import from_json

from headrace.core.fields import Json
from headrace.core.json_input import parse_json
from headrace.core.text import replace_surrogates

ALL_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
MAX_SUBSCHEMAS = 256  # At most this many are looked at for one value, because references can form a cycle.
_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template writes Python's spellings.
# What the start of a value looks like, for each type other than string.
_VALUE_PATTERNS = {
    "number": r"-?[0-9][0-9.eE+-]*\s*$",
    "boolean": r"(true|false|True|False)\s*$",
    "null": r"(null|None)\s*$",
    "array": r"\[",
    "object": r"\{",
}


def parse_arguments(text: str) -> Json:
    """Parses a call's arguments. Text that is not a JSON object is kept, so that the model can see its mistake."""
    try:
        arguments = parse_json(replace_surrogates(text).strip().encode() or b"{}")
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"invalid_json": text}


def argument_types(parameters: Json, key: str) -> frozenset[str]:
    """Returns the JSON types that a tool's schema allows for the argument `key`, or all types if it does not say."""
    schemas = []
    for branch in _expand_branches(parameters, root=parameters):
        properties = branch.get("properties")
        if isinstance(properties, dict) and properties.get(key) is not None:
            schemas.append(properties[key])
    if not schemas:
        schemas.append(parameters.get("additionalProperties"))
    types: set[str] = set()
    for schema in schemas:
        for branch in _expand_branches(schema, root=parameters):
            types.update(_declared_types(branch))
    return frozenset(types & ALL_TYPES) or ALL_TYPES


def may_be_non_string(prefix: str, types: frozenset[str]) -> bool:
    """Returns whether a value that begins with `prefix` may still turn out to have a type other than string."""
    if "string" not in types:
        return True
    patterns = (pattern for kind, pattern in _VALUE_PATTERNS.items() if kind in types)
    return any(regex.match(rf"\s*{pattern}", prefix, partial=True) for pattern in patterns)


def value_to_json(written: str, types: frozenset[str]) -> str:
    """Converts a value in a tagged format to valid JSON. Whatever is not a value of another type becomes a string."""
    text = written.strip()
    text = _PYTHON_CONSTANTS.get(text, text)
    try:
        kind = _json_type(from_json(text, allow_inf_nan=False))
    except ValueError:
        kind = "string"
    if kind != "string" and (kind in types or "string" not in types):
        return text
    return quoted(written)


def quoted(text: str) -> str:
    """Returns the text as a JSON string."""
    return json.dumps(text, ensure_ascii=False)


def _json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def _declared_types(schema: Json) -> list[str]:
    """Returns the types that a schema names in `type`, or else those of the values in its `const` or `enum`."""
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    types = [name.lower().replace("integer", "number") for name in names if isinstance(name, str)]
    if not types and "const" in schema:
        types = [_json_type(schema["const"])]
    elif not types and isinstance(schema.get("enum"), list):
        types = [_json_type(value) for value in schema["enum"]]
    if types and schema.get("nullable") is True:
        types.append("null")
    return types


def _expand_branches(schema: Any, root: Json) -> list[Json]:
    """Returns the schema and all that it reaches through `$ref`, `anyOf`, `oneOf` and `allOf`, breadth first."""
    found = [schema] if isinstance(schema, dict) else []
    for branch in found:  # The list grows during the loop.
        children = [_resolve_reference(branch.get("$ref"), root)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(branch.get(keyword), list):
                children += branch[keyword]
        room = MAX_SUBSCHEMAS - len(found)
        found += [child for child in children if isinstance(child, dict)][:room]
    return found


def _resolve_reference(reference: Any, root: Json) -> Any:
    """Follows a JSON pointer such as `#/$defs/name` within `root`. Returns None if it leads nowhere."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    schema: Any = root
    for step in reference.split("/")[1:]:
        if not isinstance(schema, dict):
            return None
        schema = schema.get(step.replace("~1", "/").replace("~0", "~"))
    return schema
