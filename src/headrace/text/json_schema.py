"""Rewrites JSON Schema keywords that pydantic and zod emit, and that llguidance lacks, into keywords that it has."""

import json
import re
from collections.abc import Mapping
from itertools import permutations
from typing import Any

from headrace.core.fields import Json
from headrace.core.structured_outputs import SizeBudget

MAX_UNIQUE_VALUES = 4  # A set of up to this many possible values is written out as its 65 possible arrays.
MAX_REFERENCES = 16  # At most this many `$ref`s in a row are followed, because they can form a cycle.

# The keywords that hold a schema or a list of schemas, and those that hold schemas by name.
_SUBSCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_VALUE_KEYWORDS = ("type", "const", "enum", "pattern", "format", "minLength", "maxLength")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "contentSchema"}

_BUILT_IN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
# An IPv6 address has eight groups, or at most seven with `::` among them.
_IPV6 = "|".join(
    [f"({_GROUP}:){{7}}{_GROUP}", f"({_GROUP}:){{7}}:", f"::(({_GROUP}:){{0,6}}{_GROUP})?"]
    + [f"({_GROUP}:){{{before}}}:(({_GROUP}:){{0,{6 - before}}}{_GROUP})?" for before in range(1, 7)]
)
_IPV4_PREFIX = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_IPV6_PREFIX = f"({_IPV6})/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_FORMAT_PATTERNS = {
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "base64": "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "base64url": "([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"ipv4{kind}": _IPV4_PREFIX for kind in ("interface", "network")},
    **{f"ipv6{kind}": _IPV6_PREFIX for kind in ("interface", "network")},
    **{f"ipvany{kind}": f"{_IPV4_PREFIX}|{_IPV6_PREFIX}" for kind in ("interface", "network")},
}
# An object's keys can be constrained only by a pattern, so for keys these built-in formats need one too.
_KEY_PATTERNS = _FORMAT_PATTERNS | {
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "date": "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
}


def rewrite_schema(schema: Mapping[str, Any], budget: SizeBudget) -> Json:
    """Returns a copy for llguidance, without annotations. An unsupported keyword is left for llguidance to refuse."""
    return _Rewriter(schema, budget).rewrite(schema)


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], budget: SizeBudget) -> None:
        self._root = root
        self._budget = budget

    def rewrite(self, schema: Mapping[str, Any]) -> Json:
        self._budget.spend({})
        result: Json = {}
        for keyword, value in schema.items():
            if keyword in _NAMED_SUBSCHEMAS and isinstance(value, Mapping):
                result[keyword] = {self._budget.spend(name): self._subschema(each) for name, each in value.items()}
            elif keyword in _SUBSCHEMAS and isinstance(value, list | tuple):
                result[keyword] = [self._subschema(each) for each in value]
            elif keyword in _SUBSCHEMAS:
                result[keyword] = self._subschema(value)
            elif keyword not in _ANNOTATIONS:
                result[self._budget.spend(keyword)] = self._budget.spend(value)
        _rewrite_format(result)
        if result.pop("uniqueItems", False):
            _rewrite_unique_items(result, self._value_constraints(schema.get("items")))
        if "propertyNames" in result:
            _rewrite_property_names(result, self._value_constraints(result.pop("propertyNames")))
        return result

    def _subschema(self, schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return self._budget.spend(schema)
        if schema.get("not") in ({}, True):  # This is how zod says that nothing is allowed.
            return False
        return self.rewrite(schema)

    def _value_constraints(self, schema: Any) -> Mapping[str, Any]:
        """Follows `$ref`s, and returns the keywords that constrain the value.

        Each use counts against the size budget again, because many sets or records can refer to one long `enum`.
        """
        target = _follow_references(schema, self._root)
        return self._budget.spend({keyword: target[keyword] for keyword in _VALUE_KEYWORDS if keyword in target})


def _rewrite_format(schema: Json) -> None:
    """Replaces a `format` that llguidance does not know with a pattern, or else drops it."""
    name = schema.get("format")
    if not isinstance(name, str):
        return
    if name in _BUILT_IN_FORMATS:
        # Beside a format, zod writes its own pattern for the same thing, in some cases with look-around.
        if _LOOK_AROUND.search(str(schema.get("pattern", ""))):
            del schema["pattern"]
    elif name == "multi-host-uri":
        schema["format"] = "uri"
    else:
        # In JSON Schema, a format that the reader does not know is only an annotation.
        del schema["format"]
        if name in _FORMAT_PATTERNS:
            schema.setdefault("pattern", f"^({_FORMAT_PATTERNS[name]})$")


def _rewrite_unique_items(schema: Json, items: Mapping[str, Any]) -> None:
    """Enforces `uniqueItems` where the items have a few known values. No grammar of a useful size can do more."""
    values = _listed_values(items)
    max_items = schema.get("maxItems", len(values))
    if not values or "prefixItems" in schema or schema.get("type") != "array" or not isinstance(max_items, int):
        return
    schema["maxItems"] = min(max_items, len(values))
    if len(values) <= MAX_UNIQUE_VALUES:
        arrays = [list(array) for length in range(len(values) + 1) for array in permutations(values, length)]
        schema.setdefault("enum", arrays)


def _rewrite_property_names(schema: Json, keys: Mapping[str, Any]) -> None:
    """Expresses `propertyNames`, whose schema is `keys`, as `properties` or `patternProperties`."""
    others = schema.get("additionalProperties", True)
    properties = schema.get("properties", {})
    if others is False or not isinstance(properties, dict):
        return
    names = [name for name in _listed_values(keys) if isinstance(name, str)]
    if names:
        schema["properties"] = {name: properties.get(name, others) for name in names}
        schema["additionalProperties"] = False
    elif pattern := _key_pattern(keys):
        schema.setdefault("patternProperties", {pattern: others})
        schema["additionalProperties"] = False


def _key_pattern(keys: Mapping[str, Any]) -> str | None:
    pattern = keys.get("pattern")
    if isinstance(pattern, str):
        return pattern
    if pattern := _KEY_PATTERNS.get(str(keys.get("format"))):
        return f"^({pattern})$"
    if "minLength" in keys or "maxLength" in keys:
        return f"^(?s:.){{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    return None


def _listed_values(schema: Mapping[str, Any]) -> list[Any]:
    """Returns the distinct values that a schema allows, or none if it does not list them."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    if isinstance(values, list | tuple):
        return list({json.dumps(value, sort_keys=True): value for value in values}.values())
    return [True, False] if schema.get("type") == "boolean" else []


def _follow_references(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns what a schema refers to within its own document, or an empty schema if that cannot be found."""
    for _ in range(MAX_REFERENCES):
        if not isinstance(schema, Mapping):
            break
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return schema
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
    return {}
