"""The proposer behind `optimize --endpoint`: a tool-calling LLM at an OpenAI-compatible endpoint."""

import inspect
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import openai
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from headrace.agent.change import BudgetExhaustedError
from headrace.agent.optimization import OptimizationRun
from headrace.agent.record import SpendingEntry
from headrace.agent.tools import INSTRUCTIONS, TOOL_NAMES, AgentTools
from headrace.core.errors import HeadraceError, LoadError, describe_validation_error
from headrace.core.fields import Json

log = logging.getLogger(__name__)

MAX_RETRIES = 8  # The SDK waits between retries for as long as the Retry-After header says.
MAX_MALFORMED_TURNS = 8  # The run stops after this many turns in a row without a well-formed tool call.
MAX_RESULT_CHARACTERS = 20_000
CHARACTERS_PER_TOKEN = 3  # Used to estimate the tokens of a response that reports no usage.
RETRY_PROMPT = "That was not a whole tool call. Try again, more briefly."
# Servers have no common error code for a full context. This matches the messages of OpenAI, vLLM, SGLang, llama.cpp
# and Z.ai.
_CONTEXT_FULL = re.compile(r"context[_ ](length|window|size)|prompt (is )?too long|exceeds max length", re.IGNORECASE)


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None  # None selects the first model that the endpoint lists.
    key: str | None = field(default=None, repr=False)


def run(optimization: OptimizationRun, endpoint: Endpoint) -> None:
    """Let the LLM call the tools until it stops, a repair succeeds, or the budget is spent."""
    # Without an explicit key, the SDK would send OPENAI_API_KEY to this endpoint, whoever runs it.
    api_key = endpoint.key or "none"
    with openai.OpenAI(base_url=endpoint.url, api_key=api_key, max_retries=MAX_RETRIES) as client:
        try:
            model = endpoint.model
            if not model:
                listed = client.models.list(timeout=optimization.timeout())
                model = next((entry.id for entry in listed), "")
            _ToolCallingLoop(optimization, client, model).run()
        except (openai.OpenAIError, json.JSONDecodeError) as error:
            optimization.check_budget()  # A request that timed out because the budget ran out has not failed.
            message = str(error)
            if endpoint.key:
                message = message.replace(endpoint.key, "KEY")
            raise LoadError(f"{endpoint.url} failed: {message[:500]}. The same command resumes the run") from error


class _ToolCallingLoop:
    def __init__(self, optimization: OptimizationRun, client: openai.OpenAI, model: str) -> None:
        self._optimization = optimization
        self._client = client
        self._model = model
        self._tools = AgentTools(optimization)
        self._argument_models = {name: _argument_model(getattr(self._tools, name)) for name in TOOL_NAMES}
        self._status = ""  # The output of the `status` tool, which is sent as the first user message.
        self._turns: list[list[Json]] = []  # Each turn is an assistant message followed by its tool results.

    def run(self) -> None:
        optimization = self._optimization
        token_budget = optimization.objective.budget.tokens
        malformed_turns = 0
        self._status = self._tools.status()
        while not optimization.is_repaired:
            if optimization.record.tokens >= token_budget:
                raise BudgetExhaustedError(f"the budget of {token_budget:,} tokens is spent")
            message, was_truncated = self._next_message()
            calls = message.get("tool_calls") or []
            has_unparsed_call = "<tool_call>" in message["content"]
            if not calls and not was_truncated and not has_unparsed_call:
                log.info("The model has finished: %s", message["content"][:500])
                return

            turn = [message]
            malformed_turns += 1
            for call in calls:
                result, is_well_formed = self._execute(call)
                turn.append({"role": "tool", "tool_call_id": call["id"], "content": result[:MAX_RESULT_CHARACTERS]})
                if is_well_formed:
                    malformed_turns = 0
            if not calls:
                turn.append({"role": "user", "content": RETRY_PROMPT})
            self._turns.append(turn)
            if malformed_turns == MAX_MALFORMED_TURNS:
                raise LoadError(f"{self._model} made no well-formed tool call in {malformed_turns} turns")

    def _next_message(self) -> tuple[Json, bool]:
        """Return the LLM's next message, and whether a length limit truncated it."""
        tools: Any = [
            {
                "type": "function",
                "function": dict(name=name, description=model.__doc__, parameters=model.model_json_schema()),
            }
            for name, model in self._argument_models.items()
        ]
        while True:
            messages: Any = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": self._status}]
            for turn in self._turns:
                messages += turn
            try:
                response = self._client.chat.completions.with_raw_response.create(
                    model=self._model, messages=messages, tools=tools, timeout=self._optimization.timeout()
                )
                break
            except openai.APIStatusError as error:
                is_context_full = error.status_code == 413 or _CONTEXT_FULL.search(str(error))
                if not is_context_full or not self._turns:
                    raise
                self._compact_history()

        try:
            completion = _EndpointCompletion.model_validate_json(response.text)
            choice = completion.choices[0]
        except (ValidationError, IndexError) as error:
            raise LoadError(f"{self._client.base_url} answered with something other than a chat completion") from error
        if completion.usage and completion.usage.total_tokens:
            num_tokens = completion.usage.total_tokens
        else:
            num_tokens = (len(json.dumps(messages)) + len(response.text)) // CHARACTERS_PER_TOKEN
        record = self._optimization.record
        record.add(SpendingEntry(tokens=num_tokens))
        was_truncated = choice.finish_reason == "length"
        if was_truncated:
            self._compact_history()
        return choice.message.to_history(turn_id=len(record.entries)), was_truncated

    def _compact_history(self) -> None:
        """Drop the older half of the turns. A fresh `status` shows their attempts and pending edits in less space."""
        log.info("The model's context is full")
        del self._turns[: (len(self._turns) + 1) // 2]
        self._status = self._tools.status()

    def _execute(self, call: Json) -> tuple[str, bool]:
        """Run one tool call. Returns the text to send back, and whether the call was well formed."""
        name = call["function"]["name"]
        is_well_formed = False
        try:
            if name not in self._argument_models:
                raise LoadError(f"there is no tool {name[:100]!r}; there are {', '.join(TOOL_NAMES)}")
            arguments = self._argument_models[name].model_validate_json(call["function"]["arguments"])
            is_well_formed = True
            log.info("The model calls %s", name)
            result = getattr(self._tools, name)(**dict(arguments))
        except ValidationError as error:
            result = f"Error: {describe_validation_error(error)}"
            call["function"]["arguments"] = "{}"  # Servers refuse a history in which arguments are not valid JSON.
        except BudgetExhaustedError:
            raise
        except HeadraceError as error:
            result = f"Error: {error}"
        return result, is_well_formed


def _argument_model(tool: Callable[..., str]) -> type[BaseModel]:
    """Build a pydantic model of a tool's parameters, which gives its JSON schema and validates its arguments."""
    fields: Any = {}
    for parameter in inspect.signature(tool).parameters.values():
        is_required = parameter.default is parameter.empty
        fields[parameter.name] = (parameter.annotation, ... if is_required else parameter.default)
    return create_model(tool.__name__, __doc__=tool.__doc__, __config__=ConfigDict(extra="forbid"), **fields)


# The classes below parse a chat completion more leniently than the SDK's types, because servers leave out fields.


class _EndpointFunction(BaseModel):
    name: str | None = None
    arguments: str | Json | None = None  # Some servers send a JSON object where the API has a string.


class _EndpointToolCall(BaseModel):
    id: str | None = None
    function: _EndpointFunction = _EndpointFunction()


class _EndpointMessage(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None  # GLM models expect their reasoning to be sent back between tool calls.
    tool_calls: list[_EndpointToolCall] | None = None

    def to_history(self, turn_id: int) -> Json:
        """Return the message in the form to send back. `turn_id` makes unique ids for tool calls that have none."""
        calls = []
        for index, call in enumerate(self.tool_calls or []):
            arguments = call.function.arguments or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments)
            function = dict(name=call.function.name or "", arguments=arguments)
            calls.append(dict(id=call.id or f"call_{turn_id}_{index}", type="function", function=function))
        message: Json = dict(role="assistant", content=self.content or "")
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if calls:
            message["tool_calls"] = calls
        return message


class _EndpointChoice(BaseModel):
    message: _EndpointMessage
    finish_reason: str | None = None


class _EndpointUsage(BaseModel):
    total_tokens: int = 0


class _EndpointCompletion(BaseModel):
    choices: list[_EndpointChoice]
    usage: _EndpointUsage | None = None
