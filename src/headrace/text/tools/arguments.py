"""Between a call's arguments and their JSON. Where a string is written without quotes, only the schema can tell it."""

import json
from typing import Any

import regex
from pydantic_core import from_json

from headrace.core.fields import Json
from headrace.core.json_input import parse_json
from headrace.core.text import replace_surrogates

ANY_TYPE = frozenset({"string", "number", "boolean", "null", "array", "object"})
MOST_SCHEMAS = 256  # that are looked at for one value: references can go round in circles
_TYPE_OF = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's template writes them
_FORMS = {
    "number": r"-?[0-9][0-9.eE+-]*\s*$",
    "boolean": r"(true|false|True|False)\s*$",
    "null": r"(null|None)\s*$",
    "array": r"\[",
    "object": r"\{",
}


def parse_arguments(text: str) -> Json:
    """Of a call in the history. What is not a JSON object is kept as text, so that the model can see its mistake."""
    try:
        arguments = parse_json(replace_surrogates(text).strip().encode() or b"{}")
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"invalid_json": text}


def argument_types(parameters: Json, key: str) -> frozenset[str]:
    """The JSON types that a tool's schema lets this argument have."""
    schemas = [_properties(each).get(key) for each in _branches(parameters, parameters)]
    listed = [schema for schema in schemas if schema is not None] or [parameters.get("additionalProperties")]
    types = {kind for schema in listed for each in _branches(schema, parameters) for kind in _own_types(each)}
    return frozenset(types & ANY_TYPE) or ANY_TYPE


def may_be_other_than_text(beginning: str, types: frozenset[str]) -> bool:
    forms = (form for kind, form in _FORMS.items() if kind in types)
    return "string" not in types or any(regex.match(rf"\s*{form}", beginning, partial=True) for form in forms)


def as_json(written: str, types: frozenset[str]) -> str:
    """Always valid: what is no value of another type is a string."""
    text = _PYTHON_WORDS.get(written.strip(), written.strip())
    try:
        kind = _type_of(from_json(text, allow_inf_nan=False))
    except ValueError:
        kind = "string"
    return text if kind != "string" and (kind in types or "string" not in types) else quoted(written)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")


def _properties(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _own_types(schema: Json) -> list[str]:
    declared = schema.get("type")
    names = [name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)]
    values = [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []
    own = [name.lower().replace("integer", "number") for name in names] or [*map(_type_of, values)]
    return own + ["null"] * (bool(own) and schema.get("nullable") is True)


def _branches(schema: Any, root: Json) -> list[Json]:
    """The schema, and those that it refers to or chooses among."""
    found = [schema] if isinstance(schema, dict) else []
    for each in found:
        lists = (each.get(name) for name in ("anyOf", "oneOf", "allOf"))
        more = [_referred(each.get("$ref"), root), *(x for items in lists if isinstance(items, list) for x in items)]
        found += [other for other in more if isinstance(other, dict)][: MOST_SCHEMAS - len(found)]
    return found


def _referred(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    schema: Any = root
    for step in reference.split("/")[1:]:
        schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema
