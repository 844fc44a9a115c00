"""A request's output as a sequence of reasoning, text and tool call parts. Every API builds its response from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, TypeVar, cast

from pydantic import BaseModel, ValidationError

from headrace.core.errors import ParseError, describe_validation_error
from headrace.core.plan import TokenLogprobs
from headrace.core.request import FinishReason, PromptProgress
from headrace.text.conversation import ToolCall

PartKind = Literal["reasoning", "text", "call"]
Parsed = TypeVar("Parsed", bound=BaseModel)


@dataclass(frozen=True)
class OutputPart:
    """One part of an output, or in a delta the new text of that part. A part is finished when the next one begins."""

    index: int  # The part's position in the whole output.
    kind: PartKind
    text: str  # For a tool call, this is its arguments.
    name: str = ""  # The tool's name, for a call.
    id: str = field(default="", compare=False)  # The call's id, for a call.


class _LazilyJoinedParts:
    """The descriptor behind `Output.parts`.

    New text of the last part is collected in a list and joined only when `parts` is read. So adding many deltas takes
    linear time.
    """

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
    """A request's whole output, or one delta of a stream. Joining the deltas with `extend` gives the whole."""

    parts: _LazilyJoinedParts = _LazilyJoinedParts()
    token_ids: list[int] = field(default_factory=list)  # Every generated token, including reasoning and the stop token.
    logprobs: Sequence[TokenLogprobs] = field(default_factory=list)  # One for each of `token_ids`, if asked for.
    reasoning_tokens: int = 0  # How many of the first `token_ids` are reasoning, including the think tags.
    # In a stream, only the first delta has the three fields about the prompt.
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: Sequence[TokenLogprobs] = field(default_factory=list)  # One for each token but the first.
    cached_tokens: int = field(default=0, compare=False)  # How many prompt tokens came from the prefix cache.
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_string: str | None = None  # The stop string that ended the output, if one did.
    # With `return_progress`, a stream begins with deltas that have only this. They do not count as its first delta.
    prompt_progress: PromptProgress | None = field(default=None, compare=False)

    if TYPE_CHECKING:
        _parts: list[OutputPart] = field(init=False)
        _appended: list[str] = field(init=False)  # Text that has yet to be joined to the last part.

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(part.id, part.name, part.text) for part in self.parts if part.kind == "call"]

    def parse(self, model: type[Parsed]) -> Parsed:
        """Returns the answer's JSON as an instance of a pydantic class, or raises a ParseError that says why not."""
        try:
            return model.model_validate_json(self.text)
        except ValidationError as error:
            reason = describe_validation_error(error)
            if self.finish_reason == "length":
                reason = f"max_tokens or the context cut it off after {len(self.token_ids):,} tokens"
            elif self.finish_reason == "tool_calls":
                reason = "the model called a tool instead"
            raise ParseError(f"the output is not a valid {model.__name__}: {reason}") from error

    def begins_part(self, part: OutputPart) -> bool:
        """Returns whether `part` would start a new part, and not continue the last one."""
        return not self._parts or self._parts[-1].index != part.index

    def add(self, part: OutputPart) -> None:
        if self.begins_part(part):
            self.parts.append(part)
        else:
            self._appended.append(part.text)

    def extend(self, piece: "Output") -> None:
        """Appends the next delta of a stream."""
        for part in piece.parts:
            self.add(part)
        self.token_ids += piece.token_ids
        logprobs = self.logprobs if isinstance(self.logprobs, list) else list(self.logprobs)
        logprobs.extend(piece.logprobs)
        self.logprobs = logprobs
        self.reasoning_tokens += piece.reasoning_tokens
        self.prompt_token_ids += piece.prompt_token_ids
        self.prompt_logprobs = self.prompt_logprobs or piece.prompt_logprobs
        self.cached_tokens += piece.cached_tokens
        self.finish_reason = piece.finish_reason
        self.stop_string = piece.stop_string
