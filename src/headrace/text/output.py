"""A reply as one stream of parts, from which every dialect writes its own."""

from dataclasses import dataclass, field, replace
from typing import Literal

from headrace.core.plan import TokenLogprobs
from headrace.core.request import FinishReason
from headrace.text.conversation import ToolCall

PartKind = Literal["reasoning", "text", "call"]


@dataclass(frozen=True)
class Part:
    """Some more of the reply's part with this index. Parts never overlap: one is over when the next begins."""

    index: int
    kind: PartKind
    text: str  # for a call, its arguments
    name: str = ""
    id: str = field(default="", compare=False)


@dataclass
class Output:
    """A reply, or a piece of a streamed one. The pieces, joined, equal the whole."""

    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # every token generated: reasoning and the closing one too
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each of them, if asked for
    reasoning_tokens: int = 0  # how many of them, from the first, are the reasoning and its markers
    prompt_token_ids: list[int] = field(default_factory=list)  # this and the next two: in a stream's first piece
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # for every prompt token but the first
    cached_tokens: int = field(default=0, compare=False)  # prompt tokens that came from the prefix cache
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_string: str | None = None  # that ended it

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(part.id, part.name, part.text) for part in self.parts if part.kind == "call"]

    def add(self, part: Part) -> None:
        if self.parts and (last := self.parts[-1]).index == part.index:
            self.parts[-1] = replace(last, text=last.text + part.text)
        else:
            self.parts.append(part)

    def extend(self, piece: "Output") -> None:
        for part in piece.parts:
            self.add(part)
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs
        self.reasoning_tokens += piece.reasoning_tokens
        self.prompt_token_ids += piece.prompt_token_ids
        self.prompt_logprobs += piece.prompt_logprobs
        self.cached_tokens += piece.cached_tokens
        self.finish_reason, self.stop_string = piece.finish_reason, piece.stop_string
