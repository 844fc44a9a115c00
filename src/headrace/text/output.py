"""A reply as one stream of parts, from which every dialect writes its own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, cast

from headrace.core.plan import TokenLogprobs
from headrace.core.request import FinishReason
from headrace.text.conversation import ToolCall

PartKind = Literal["reasoning", "text", "call"]


@dataclass(frozen=True)
class OutputPart:
    """Some more of the reply's part with this index. Parts never overlap: one is over when the next begins."""

    index: int
    kind: PartKind
    text: str  # for a call, its arguments
    name: str = ""
    id: str = field(default="", compare=False)


class _JoinedOnRead:
    """The `parts` of an Output. Text is appended to a list, and joined when it is read, so that adding is linear."""

    def __get__(self, output: "Output | None", owner: type) -> list[OutputPart]:
        if output is None:
            return cast(list[OutputPart], ())  # The dataclass is asking for the default, which must be immutable.
        if output._appended:
            last = output._parts[-1]
            output._parts[-1] = replace(last, text="".join([last.text, *output._appended]))
            output._appended.clear()
        return output._parts

    def __set__(self, output: "Output", parts: Iterable[OutputPart]) -> None:
        output._parts = list(parts)
        output._appended = []


@dataclass
class Output:
    """A reply, or a piece of a streamed one. The pieces, joined, equal the whole."""

    parts: _JoinedOnRead = _JoinedOnRead()
    token_ids: list[int] = field(default_factory=list)  # every token generated: reasoning and the closing one too
    logprobs: Sequence[TokenLogprobs] = field(default_factory=list)  # one for each of them, if asked for
    reasoning_tokens: int = 0  # how many of them, from the first, are the reasoning and its markers
    prompt_token_ids: list[int] = field(default_factory=list)  # this and the next two: in a stream's first piece
    prompt_logprobs: Sequence[TokenLogprobs] = field(default_factory=list)  # for every prompt token but the first
    cached_tokens: int = field(default=0, compare=False)  # prompt tokens that came from the prefix cache
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_string: str | None = None  # that ended it

    if TYPE_CHECKING:
        _parts: list[OutputPart] = field(init=False)
        _appended: list[str] = field(init=False)  # More text of the last part.

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(part.id, part.name, part.text) for part in self.parts if part.kind == "call"]

    def begins_part(self, part: OutputPart) -> bool:
        """Whether this would be a new part, and not more of the last one."""
        return not self._parts or self._parts[-1].index != part.index

    def add(self, part: OutputPart) -> None:
        if self.begins_part(part):
            self.parts.append(part)
        else:
            self._appended.append(part.text)

    def extend(self, piece: "Output") -> None:
        for part in piece.parts:
            self.add(part)
        self.token_ids += piece.token_ids
        if not isinstance(self.logprobs, list):
            self.logprobs = list(self.logprobs)
        self.logprobs.extend(piece.logprobs)
        self.reasoning_tokens += piece.reasoning_tokens
        self.prompt_token_ids += piece.prompt_token_ids
        self.prompt_logprobs = self.prompt_logprobs or piece.prompt_logprobs
        self.cached_tokens += piece.cached_tokens
        self.finish_reason, self.stop_string = piece.finish_reason, piece.stop_string
