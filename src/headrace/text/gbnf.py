"""Translates llama.cpp's GBNF into llguidance's dialect of Lark.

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
    text: str = ""  # A regex, a rule's name, or a repetition's operator.
    children: list["_GbnfNode"] = field(default_factory=list)

    def references(self) -> set[str]:
        if self.kind == "rule":
            return {self.text}
        return {name for child in self.children for name in child.references()}


def gbnf_to_lark(source: str) -> tuple[str, list[str]]:
    """The name of the root, and the definitions. No name or character of the source is copied unescaped."""
    writer = _LarkWriter(_GbnfParser(source).rules())
    return writer.names["root"], writer.definitions


class _GbnfParser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._position = 0

    def rules(self) -> dict[str, _GbnfNode]:
        rules = {}
        self._take(_SPACE_AND_NEWLINES)
        while self._next:
            name = self._take(_NAME)
            self._take(_SPACE)
            if not name or not self._skip("::="):
                raise self._error("expected a rule, as in root ::= ...")
            self._take(_SPACE_AND_NEWLINES)
            rules[name[0]] = self._choice(depth=0)
            if self._next not in ("", "\r", "\n"):
                raise self._error("expected the end of the rule")
            self._take(_SPACE_AND_NEWLINES)
        return rules

    def _choice(self, depth: int) -> _GbnfNode:
        alternatives = [self._sequence(depth)]
        while self._skip("|"):
            self._take(_SPACE_AND_NEWLINES)
            alternatives.append(self._sequence(depth))
        return alternatives[0] if len(alternatives) == 1 else _GbnfNode("choice", children=alternatives)

    def _sequence(self, depth: int) -> _GbnfNode:
        space = _SPACE_AND_NEWLINES if depth else _SPACE  # Outside parentheses, a newline ends the rule.
        items = []
        while item := self._item(depth):
            self._take(space)
            repetitions = 0
            while operator := self._take(_REPETITION):
                repetitions += 1
                if repetitions > 2:
                    raise self._error("too many repetition operators in a row")
                item = _GbnfNode("repetition", _lark_operator(operator), [item])
                self._take(space)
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
            self._take(_SPACE_AND_NEWLINES)
            group = self._choice(depth + 1)
            if not self._skip(")"):
                raise self._error("expected )")
            return group
        if self._next in ("<", "!"):
            raise self._error("tokens, as in <think> or <[1000]>, are not supported")
        name = self._take(_NAME)
        return _GbnfNode("rule", name[0]) if name else None

    def _character_class(self) -> _GbnfNode:
        regex = "^" if self._skip("^") else ""
        while not self._skip("]"):
            regex += self._character()
            if not self._source.startswith("-]", self._position) and self._skip("-"):
                regex += "-" + self._character()
        return _GbnfNode("regex", f"[{regex}]")

    def _character(self) -> str:
        """Reads one character, and spells it for a regex."""
        if escape := self._take(_HEX_ESCAPE):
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

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._source, self._position)
        if match:
            self._position = match.end()
        return match

    def _error(self, fault: str) -> RequestError:
        line = self._source.count("\n", 0, self._position) + 1
        return _refusal(f"{fault}, on line {line}")


class _LarkWriter:
    """In Lark, a name in capitals is a lexeme, which is matched as a regex. The others are the parser's rules."""

    def __init__(self, rules: dict[str, _GbnfNode]) -> None:
        references = {name: body.references() for name, body in rules.items()}
        if undefined := {"root"}.union(*references.values()) - rules.keys():
            raise _refusal(f"the rule {min(undefined)[:100]} is not defined")
        self._regular = _without_recursion(references)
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
        children = node.children if in_lexeme or node.kind != "sequence" else self._merged(node.children)
        parts = [self._expression(child, in_lexeme) for child in children]
        if node.kind == "repetition":
            return f"({parts[0]}{node.text})"
        separator = " | " if node.kind == "choice" else " "
        return f"({separator.join(parts)})" if parts else '""'

    def _merged(self, items: list[_GbnfNode]) -> list[_GbnfNode]:
        """Joins neighbours that have no recursion, so that the lexer need not guess where one of them ends."""
        merged = []
        for is_regular, run in groupby(items, self._is_regular):
            neighbours = list(run)
            merged += [_GbnfNode("sequence", children=neighbours)] if is_regular else neighbours
        return merged

    def _is_regular(self, node: _GbnfNode) -> bool:
        return node.references() <= self._regular


def _without_recursion(references: dict[str, set[str]]) -> set[str]:
    """The rules from which no cycle can be reached."""
    users: dict[str, list[str]] = {name: [] for name in references}
    for name, used in references.items():
        for other in used:
            users[other].append(name)
    unresolved = {name: len(used) for name, used in references.items()}
    resolved = [name for name, count in unresolved.items() if count == 0]
    for name in resolved:
        for user in users[name]:
            unresolved[user] -= 1
            if unresolved[user] == 0:
                resolved.append(user)
    return set(resolved)


def _lark_operator(match: re.Match[str]) -> str:
    least, comma, most = match.groups()
    if least is None:
        return match[0]
    return f"{{{least},{most or ''}}}" if comma else f"{{{least},{least}}}"


def _refusal(fault: str) -> RequestError:
    return RequestError(f"the grammar is not valid GBNF: {fault}", "grammar")
