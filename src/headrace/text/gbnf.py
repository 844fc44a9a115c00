"""Translates llama.cpp's GBNF into llguidance's variant of Lark.

llguidance has a converter, but it garbles `\\u` escapes, keeps `.` from matching a newline, and splits even a regular
grammar into greedy lexemes, so that `[a-z]+ "s"` can never end. Here every part without recursion is one lexeme.
"""

import re
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from headrace.core.errors import RequestError
from headrace.core.fields import MAX_NESTING

_NAME = re.compile(r"[A-Za-z0-9_-]+")
_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*")
_SPACE_AND_NEWLINES = re.compile(r"(?:\s|#[^\r\n]*)*")
_REPETITION = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(,\s*([0-9]{1,9})?\s*)?\}")
_HEX_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}


@dataclass(slots=True)
class _GbnfNode:
    kind: Literal["regex", "rule", "sequence", "choice", "repetition"]
    text: str = ""  # Depending on `kind`, this is the regex, the rule's name or the repetition's operator.
    children: list["_GbnfNode"] = field(default_factory=list)

    def references(self) -> set[str]:
        """Returns the names of the rules that this expression refers to directly."""
        if self.kind == "rule":
            return {self.text}
        return {name for child in self.children for name in child.references()}


def gbnf_to_lark(source: str) -> tuple[str, list[str]]:
    """Returns the name of the root rule, and the Lark definitions. No part of the source is copied unescaped."""
    writer = _LarkWriter(_GbnfParser(source).rules())
    return writer.names["root"], writer.definitions


class _GbnfParser:
    """A recursive-descent parser. `depth` is the number of open parentheses."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._position = 0

    def rules(self) -> dict[str, _GbnfNode]:
        rules = {}
        self._read_pattern(_SPACE_AND_NEWLINES)
        while self._next:
            name = self._read_pattern(_NAME)
            self._read_pattern(_SPACE)
            if not name or not self._skip("::="):
                raise self._error("expected a rule, as in root ::= ...")
            self._read_pattern(_SPACE_AND_NEWLINES)
            rules[name[0]] = self._choice(depth=0)
            if self._next not in ("", "\r", "\n"):
                raise self._error("expected the end of the rule")
            self._read_pattern(_SPACE_AND_NEWLINES)
        return rules

    def _choice(self, depth: int) -> _GbnfNode:
        alternatives = [self._sequence(depth)]
        while self._skip("|"):
            self._read_pattern(_SPACE_AND_NEWLINES)
            alternatives.append(self._sequence(depth))
        return alternatives[0] if len(alternatives) == 1 else _GbnfNode("choice", children=alternatives)

    def _sequence(self, depth: int) -> _GbnfNode:
        space = _SPACE_AND_NEWLINES if depth else _SPACE  # Outside parentheses, a newline ends the rule.
        items = []
        while item := self._item(depth):
            self._read_pattern(space)
            repetitions = 0
            while operator := self._read_pattern(_REPETITION):
                repetitions += 1
                if repetitions > 2:
                    raise self._error("too many repetition operators in a row")
                item = _GbnfNode("repetition", _lark_operator(operator), [item])
                self._read_pattern(space)
            items.append(item)
        return items[0] if len(items) == 1 else _GbnfNode("sequence", children=items)

    def _item(self, depth: int) -> _GbnfNode | None:
        if self._skip('"'):
            regex = ""
            while not self._skip('"'):
                regex += self._character()
            return _GbnfNode("regex", regex)
        if self._skip("["):
            return self._character_class()
        if self._skip("."):
            return _GbnfNode("regex", "(?s:.)")
        if self._skip("("):
            if depth == MAX_NESTING:
                raise self._error(f"parentheses may nest {MAX_NESTING} deep")
            self._read_pattern(_SPACE_AND_NEWLINES)
            group = self._choice(depth + 1)
            if not self._skip(")"):
                raise self._error("expected )")
            return group
        if self._next in ("<", "!"):
            raise self._error("tokens, as in <think> or <[1000]>, are not supported")
        name = self._read_pattern(_NAME)
        return _GbnfNode("rule", name[0]) if name else None

    def _character_class(self) -> _GbnfNode:
        regex = "^" if self._skip("^") else ""
        while not self._skip("]"):
            regex += self._character()
            if not self._source.startswith("-]", self._position) and self._skip("-"):
                regex += "-" + self._character()
        return _GbnfNode("regex", f"[{regex}]")

    def _character(self) -> str:
        """Reads one character, and returns it escaped for a regex."""
        if escape := self._read_pattern(_HEX_ESCAPE):
            return f"\\x{{{escape[1] or escape[2] or escape[3]}}}"
        is_escaped = self._skip("\\")
        character = self._next
        if not character:
            raise self._error("unexpected end")
        if is_escaped:
            if character not in _ESCAPES:
                raise self._error("unknown escape")
            character = _ESCAPES[character]
        self._position += 1
        return character if character.isalnum() else f"\\x{{{ord(character):x}}}"

    @property
    def _next(self) -> str:
        return self._source[self._position : self._position + 1]

    def _skip(self, text: str) -> bool:
        if not self._source.startswith(text, self._position):
            return False
        self._position += len(text)
        return True

    def _read_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._source, self._position)
        if match:
            self._position = match.end()
        return match

    def _error(self, fault: str) -> RequestError:
        line = self._source.count("\n", 0, self._position) + 1
        return _invalid_grammar(f"{fault}, on line {line}")


class _LarkWriter:
    """Writes parsed rules as Lark. There a name in capitals is a lexeme, matched as a regex, and others are rules."""

    def __init__(self, rules: dict[str, _GbnfNode]) -> None:
        references = {name: body.references() for name, body in rules.items()}
        undefined = {"root"}.union(*references.values()) - rules.keys()
        if undefined:
            raise _invalid_grammar(f"the rule {min(undefined)[:100]} is not defined")
        self._regular = _find_regular_rules(references)
        self.names = {
            name: f"GBNF{index}" if name in self._regular else f"gbnf{index}" for index, name in enumerate(rules)
        }
        self.definitions: list[str] = []
        for name, body in rules.items():
            expression = self._expression(body, in_lexeme=name in self._regular)
            self.definitions.append(f"{self.names[name]}: {expression}")

    def _expression(self, node: _GbnfNode, in_lexeme: bool) -> str:
        if node.kind == "rule":
            return self.names[node.text]
        if node.kind == "regex":
            return f"/{node.text}/" if node.text else '""'
        if not in_lexeme and self._is_regular(node):
            name = f"GBNF_PART{len(self.definitions)}"
            self.definitions.append(f"{name}: {self._expression(node, in_lexeme=True)}")
            return name
        children = (
            node.children if in_lexeme or node.kind != "sequence" else self._merge_regular_neighbors(node.children)
        )
        parts = [self._expression(child, in_lexeme) for child in children]
        if node.kind == "repetition":
            return f"({parts[0]}{node.text})"
        separator = " | " if node.kind == "choice" else " "
        return f"({separator.join(parts)})" if parts else '""'

    def _merge_regular_neighbors(self, items: list[_GbnfNode]) -> list[_GbnfNode]:
        """Joins adjacent items that have no recursion, so that the lexer need not guess where one of them ends."""
        merged = []
        for is_regular, run in groupby(items, self._is_regular):
            neighbors = list(run)
            merged += [_GbnfNode("sequence", children=neighbors)] if is_regular else neighbors
        return merged

    def _is_regular(self, node: _GbnfNode) -> bool:
        return node.references() <= self._regular


def _find_regular_rules(references: dict[str, set[str]]) -> set[str]:
    """Returns the rules from which no cycle of references can be reached. Those describe regular languages."""
    users: dict[str, list[str]] = {name: [] for name in references}
    for name, used in references.items():
        for other in used:
            users[other].append(name)
    unresolved = {name: len(used) for name, used in references.items()}
    resolved = [name for name, count in unresolved.items() if count == 0]
    for name in resolved:  # The list grows during the loop, in topological order.
        for user in users[name]:
            unresolved[user] -= 1
            if unresolved[user] == 0:
                resolved.append(user)
    return set(resolved)


def _lark_operator(match: re.Match[str]) -> str:
    minimum, comma, maximum = match.groups()
    if minimum is None:
        return match[0]
    return f"{{{minimum},{maximum or ''}}}" if comma else f"{{{minimum},{minimum}}}"


def _invalid_grammar(fault: str) -> RequestError:
    return RequestError("the grammar is not valid GBNF", "grammar", detail=fault)
