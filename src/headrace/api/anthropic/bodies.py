"""The body of a Messages request, and its conversion to a conversation and sampling parameters."""

from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.api.anthropic.blocks import TextBlock
from headrace.api.anthropic.history import MessageParam, read_turns
from headrace.api.anthropic.tools import OfferedTool, read_tools
from headrace.api.bodies import GenerationBody
from headrace.core.errors import RequestError
from headrace.core.fields import FailFastList, Json, RequestModel, TemplateKwargs, string_as_list
from headrace.core.sampling import SamplingParams
from headrace.core.structured_outputs import StructuredOutputs
from headrace.text.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Effort, Message
from headrace.text.tools.toolset import Toolset

# Claude Code starts its system prompt with this line. It changes with every request, and would defeat prefix caching.
BILLING_HEADER = "x-anthropic-billing-header"
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "container": (),
    "mcp_servers": ([],),
    "compaction": (),
    "thread": ({"type": "create"},),
}


class MessagesToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(RequestModel):
    type: str | None = None  # If it is absent, the chat template's default applies.
    budget_tokens: int | None = None


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(GenerationBody):
    messages: Annotated[FailFastList[MessageParam], Field(max_length=MAX_MESSAGES)]
    system: Annotated[FailFastList[TextBlock], string_as_list(TextBlock, "text")] = []
    max_tokens: int | None = None
    stop_sequences: FailFastList[str] = []
    tools: Annotated[FailFastList[OfferedTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # This is the older name of `output_config.format`.
    chat_template_kwargs: TemplateKwargs = {}

    @property
    def shows_thinking(self) -> bool:
        return self.thinking.type != "disabled"

    def conversation(self) -> Conversation:
        self.reject_unsupported(UNSUPPORTED)
        toolset = Toolset(read_tools(self.tools))
        turns = read_turns(self.messages, toolset)
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise RequestError("tool_choice of the type `tool` needs a name", "tool_choice")
        return Conversation(
            messages=[*self._system_messages(), *turns] if turns else [],
            tools=toolset.listed,
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            forced_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=self._effort(),
            continue_final_message=bool(turns) and turns[-1].role == "assistant",
            template_kwargs=self.chat_template_kwargs,
            enable_thinking=self.thinking.type not in (None, "disabled"),
            added_tools=toolset.added,
            allowed_tools=toolset.allowed({}),
        )

    def _system_messages(self) -> list[Message]:
        texts = []
        for block in self.system:
            text = block.text
            if text.startswith(BILLING_HEADER):
                _, _, text = text.partition("\n")
            if text:
                texts.append(text)
        return [Message("system", texts)] if texts else []

    def _effort(self) -> Effort | None:
        """Returns the reasoning effort. The latest message that sets one overrides the request's own."""
        if not self.shows_thinking:
            return "none"
        for turn in reversed(self.messages):
            if turn.output_config and turn.output_config.effort:
                return turn.output_config.effort
        return self.output_config.effort

    def sampling_params(self) -> SamplingParams:
        format = self.output_config.format or self.output_format
        budget = self.thinking.budget_tokens
        return self.build_sampling_params(
            stop=self.stop_sequences,
            structured_outputs=StructuredOutputs(json=format.schema_) if format else None,
            thinking_token_budget=self.thinking_token_budget if budget is None else budget,
        )
