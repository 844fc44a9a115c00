"""Finds tool calls at the end of reasoning that the model never closes. Qwen3.5 does this in long conversations."""

from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.text.tools.formats import TOOL_CALL_END
from headrace.text.tools.parser import ToolCallListener, ToolCallParser


@dataclass
class PendingCall:
    name: str
    arguments: list[str] = field(default_factory=list)  # The pieces of its JSON.


class ReasoningToolCallParser:
    """Passes reasoning on, but holds back each run of tool calls in it until it is known what follows them.

    The calls count only if they have their closing tags and the output then ends. If more words or </think> follow, or
    the output is cut short, the model has only mentioned them, and their text is passed on as reasoning.
    """

    def __init__(
        self, make_parser: Callable[[ToolCallListener], ToolCallParser], on_reasoning: Callable[[str], None]
    ) -> None:
        self._on_reasoning = on_reasoning
        self._parser = make_parser(self)
        self._calls: list[PendingCall] = []
        self._call_sources: list[str] = []  # The pending calls as the model wrote them.

    @property
    def may_be_in_call(self) -> bool:
        """Whether the latest text is being held back, because it may belong to a call."""
        return bool(self._calls) or self._parser.has_open_tag

    def feed(self, text: str) -> None:
        self._parser.feed(text)

    def finish(self, is_end_of_output: bool) -> list[PendingCall]:
        """Returns the calls that count. `is_end_of_output` says that the model itself stopped inside its reasoning."""
        if is_end_of_output:
            self._parser.finish(is_complete=True)
            return self._calls
        self._release_as_reasoning(self._parser.held_text())
        return []

    # The next four methods are the ToolCallListener.

    def on_text(self, text: str) -> None:
        if self._calls and not text.strip():
            self._call_sources.append(text)
        else:
            self._release_as_reasoning(text)

    def on_call_start(self, name: str) -> None:
        self._calls.append(PendingCall(name))

    def on_arguments(self, text: str) -> None:
        self._calls[-1].arguments.append(text)

    def on_call_end(self, source: str) -> None:
        if source.rstrip().endswith(TOOL_CALL_END):
            self._call_sources.append(source)
        else:
            self._release_as_reasoning(source)

    def _release_as_reasoning(self, following_text: str) -> None:
        self._on_reasoning("".join([*self._call_sources, following_text]))
        self._calls = []
        self._call_sources = []
