"""Finds the calls at the end of a thought that the model never closes, as Qwen3.5 writes in long conversations."""

from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.text.tools.formats import TOOL_CALL_END
from headrace.text.tools.parser import ToolCallListener, ToolCallParser


@dataclass
class HeldCall:
    name: str
    arguments: list[str] = field(default_factory=list)  # Pieces of JSON.


class ReasoningToolCallParser:
    """Passes a thought on as reasoning, but holds back each run of calls until it is known what follows it.

    Calls count only if they have their closing tags and the reply then ends. If more words follow, or the thought is
    closed, or the reply is cut short, the thought has only mentioned them, and their text is reasoning.
    """

    def __init__(
        self, make_parser: Callable[[ToolCallListener], ToolCallParser], on_reasoning: Callable[[str], None]
    ) -> None:
        self._on_reasoning = on_reasoning
        self._parser = make_parser(self)
        self._calls: list[HeldCall] = []
        self._sources: list[str] = []  # The text of those calls.

    @property
    def may_be_in_call(self) -> bool:
        return bool(self._calls) or self._parser.has_open_tag

    def feed(self, text: str) -> None:
        self._parser.feed(text)

    def finish(self, ends_reply: bool) -> list[HeldCall]:
        """Returns the calls to deliver. `ends_reply` says that the model itself ended its reply inside the thought."""
        if ends_reply:
            self._parser.finish(is_whole=True)
            return self._calls
        self._release(self._parser.held_text())
        return []

    # The parser calls the next four.

    def text(self, text: str) -> None:
        if self._calls and not text.strip():
            self._sources.append(text)
        else:
            self._release(text)

    def call(self, name: str) -> None:
        self._calls.append(HeldCall(name))

    def arguments(self, text: str) -> None:
        self._calls[-1].arguments.append(text)

    def call_ended(self, source: str) -> None:
        if source.rstrip().endswith(TOOL_CALL_END):
            self._sources.append(source)
        else:
            self._release(source)

    def _release(self, following: str) -> None:
        self._on_reasoning("".join([*self._sources, following]))
        self._calls = []
        self._sources = []
