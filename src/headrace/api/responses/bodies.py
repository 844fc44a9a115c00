"""The body of a Responses request, and its conversion to a conversation and sampling parameters."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from headrace.api.bodies import GenerationBody
from headrace.api.responses.history import History
from headrace.api.responses.items import InputItem, Reasoning, TextOptions, UnknownInputItem
from headrace.api.responses.tools import AnyTool, ToolReference, reject_unsupported_tools
from headrace.core.errors import RequestError
from headrace.core.fields import FailFastList, RequestModel, TemplateKwargs, string_as_list
from headrace.core.sampling import SamplingParams
from headrace.text.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Message, ToolChoice

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "context_management": ([],),
    "moderation": (),
    "multi_agent": ({"enabled": False},),
}
INCLUDE_LOGPROBS = "message.output_text.logprobs"


class AllowedToolsChoice(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[FailFastList[ToolReference], Field(max_length=MAX_TOOLS)]


def _limit_namespaced_tools(tools: Any) -> Any:
    """Refuses too many tools in namespaces before a pydantic model is built for each."""
    if isinstance(tools, list):
        members = [tool.get("tools") for tool in tools if isinstance(tool, dict)]
        if sum(len(each) for each in members if isinstance(each, list)) > MAX_TOOLS:
            raise ValueError(f"the namespaces may hold at most {MAX_TOOLS:,} tools together")
    return tools


class ResponsesBody(GenerationBody):
    input: Annotated[
        FailFastList[InputItem], Field(max_length=MAX_MESSAGES), string_as_list(InputItem, "content", role="user")
    ]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=-1)] | None = None
    tools: Annotated[FailFastList[AnyTool], Field(max_length=MAX_TOOLS), BeforeValidator(_limit_namespaced_tools)] = []
    tool_choice: Annotated[ToolChoice | AllowedToolsChoice | ToolReference, Field(union_mode="left_to_right")] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: FailFastList[str] = []
    chat_template_kwargs: TemplateKwargs = {}

    @cached_property
    def history(self) -> History:
        return History(self.input, self.tools)

    def conversation(self) -> Conversation:
        self._reject_unsupported_features()
        history = self.history
        groups = history.groups
        choice = self.tool_choice
        instruction_messages = [Message("system", [self.instructions])] if self.instructions else []
        conversation = Conversation(
            messages=[*instruction_messages, *history.messages],
            tools=history.toolset.listed,
            tool_choice=choice if isinstance(choice, str) else "auto",
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=history.effort or self.reasoning.effort,
            template_kwargs=self.chat_template_kwargs,
            added_tools=history.toolset.added,
            allowed_tools=history.toolset.allowed(groups),
        )
        if isinstance(choice, ToolReference):
            return replace(conversation, tool_choice="required", forced_tool=choice.key or choice.type)
        if isinstance(choice, AllowedToolsChoice):
            keys = {reference.key for reference in choice.tools}
            names = {name for name in history.offered if name in keys or groups.get(name) in keys}
            return conversation.restricted_to(names, is_required=choice.mode == "required")
        return conversation

    def sampling_params(self) -> SamplingParams:
        format = self.history.format or self.text.format
        structured_outputs = format.read() if format else None
        return self.build_sampling_params(max_tokens=self.max_output_tokens, structured_outputs=structured_outputs)

    def _reject_unsupported_features(self) -> None:
        self.reject_unsupported(UNSUPPORTED)
        reject_unsupported_tools(self.tools)
        if INCLUDE_LOGPROBS in self.include:
            raise RequestError(f"{INCLUDE_LOGPROBS} is not supported", "include", "unsupported_parameter")
        last = self.input[-1] if self.input else None
        if isinstance(last, UnknownInputItem) and last.kind == "compaction_trigger":
            raise RequestError("compaction_trigger is not supported", "input", "unsupported_parameter")
