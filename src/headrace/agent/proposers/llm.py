"""A tool-calling model at an OpenAI-compatible endpoint."""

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
from headrace.agent.tools import INSTRUCTIONS, NAMES, Tools
from headrace.core.errors import HeadraceError, LoadError, describe_validation_error
from headrace.core.fields import Json

log = logging.getLogger(__name__)

RETRIES = 8  # the SDK waits between them, for as long as Retry-After says
MOST_BLUNDERS = 8  # turns in a row without one well-formed call
MOST_RESULT = 20_000  # characters
# Servers share no code for it. These are OpenAI's, vLLM's, SGLang's, llama.cpp's and Z.ai's words.
_FULL = re.compile(r"context[_ ](length|window|size)|prompt (is )?too long|exceeds max length", re.IGNORECASE)


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None  # None is the first that it lists
    key: str | None = field(default=None, repr=False)


def run(lab: OptimizationRun, endpoint: Endpoint) -> None:
    # Given no key, the SDK would take OPENAI_API_KEY and send it to whoever this is.
    with openai.OpenAI(base_url=endpoint.url, api_key=endpoint.key or "none", max_retries=RETRIES) as client:
        try:
            name = endpoint.model or next((each.id for each in client.models.list(timeout=lab.patience())), "")
            _Conversation(lab, client, name).hold()
        except (openai.OpenAIError, json.JSONDecodeError) as error:
            lab.patience()
            said = str(error).replace(endpoint.key, "KEY") if endpoint.key else str(error)
            raise LoadError(f"{endpoint.url} failed: {said[:500]}. The same command resumes the run") from error


class _Conversation:
    def __init__(self, lab: OptimizationRun, client: openai.OpenAI, model: str) -> None:
        self._lab, self._client, self._model, self._tools = lab, client, model, Tools(lab)
        self._forms = {name: _form_of(getattr(self._tools, name)) for name in NAMES}
        self._briefing = ""
        self._turns: list[list[Json]] = []  # each the model's message, with the results of its calls

    def hold(self) -> None:
        lab, blunders, self._briefing = self._lab, 0, self._tools.status()
        while not lab.is_mended:
            if lab.record.tokens >= lab.objective.budget.tokens:
                raise BudgetExhaustedError(f"the budget of {lab.objective.budget.tokens:,} tokens is spent")
            message, was_cut = self._ask()
            calls = message.get("tool_calls") or []
            if not calls and not was_cut and "<tool_call>" not in message["content"]:
                log.info("The model has finished: %s", message["content"][:500])
                return
            answers = [self._answer(call) for call in calls]
            again = {"role": "user", "content": "That was not a whole tool call. Try again, more briefly."}
            self._turns.append([message, *([answer for answer, _ in answers] or [again])])
            blunders = 0 if any(is_sound for _, is_sound in answers) else blunders + 1
            if blunders == MOST_BLUNDERS:
                raise LoadError(f"{self._model} made no well-formed tool call in {blunders} turns")

    def _ask(self) -> tuple[Json, bool]:
        """The model's next message, and whether it was cut off."""
        tools: Any = [
            {
                "type": "function",
                "function": dict(name=name, description=form.__doc__, parameters=form.model_json_schema()),
            }
            for name, form in self._forms.items()
        ]
        while True:
            opening = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": self._briefing}]
            messages: Any = opening + [message for turn in self._turns for message in turn]
            try:
                response = self._client.chat.completions.with_raw_response.create(
                    model=self._model, messages=messages, tools=tools, timeout=self._lab.patience()
                )
                break
            except openai.APIStatusError as error:
                if not self._turns or not (error.status_code == 413 or _FULL.search(str(error))):
                    raise
                self._forget()
        try:
            reply = _Reply.model_validate_json(response.text)
            choice = reply.choices[0]
        except (ValidationError, IndexError) as error:
            raise LoadError(f"{self._client.base_url} answered with something other than a chat completion") from error
        guess = (len(json.dumps(messages)) + len(response.text)) // 3
        self._lab.record.add(SpendingEntry(tokens=(reply.usage and reply.usage.total_tokens) or guess))
        if was_cut := choice.finish_reason == "length":
            self._forget()
        return choice.message.as_history(len(self._lab.record.entries)), was_cut

    def _forget(self) -> None:
        """The older half goes. What matters of it is in the record and the draft, which the new briefing shows."""
        log.info("The model's context is full")
        del self._turns[: (len(self._turns) + 1) // 2]
        self._briefing = self._tools.status()

    def _answer(self, call: Json) -> tuple[Json, bool]:
        """Also returns whether the call was well formed."""
        name, is_sound = call["function"]["name"], False
        try:
            if name not in self._forms:
                raise LoadError(f"there is no tool {name[:100]!r}; there are {', '.join(NAMES)}")
            arguments, is_sound = self._forms[name].model_validate_json(call["function"]["arguments"]), True
            log.info("The model calls %s", name)
            result = getattr(self._tools, name)(**dict(arguments))
        except ValidationError as error:
            result = f"Error: {describe_validation_error(error)}"
            call["function"]["arguments"] = "{}"  # servers refuse a history whose arguments are not JSON
        except BudgetExhaustedError:
            raise
        except HeadraceError as error:
            result = f"Error: {error}"
        return {"role": "tool", "tool_call_id": call["id"], "content": result[:MOST_RESULT]}, is_sound


def _form_of(tool: Callable[..., str]) -> type[BaseModel]:
    parameters = inspect.signature(tool).parameters.values()
    fields: Any = {p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters}
    return create_model(tool.__name__, __doc__=tool.__doc__, __config__=ConfigDict(extra="forbid"), **fields)


class _Function(BaseModel):
    name: str | None = None
    arguments: str | Json | None = None  # some servers send the object itself


class _Call(BaseModel):
    id: str | None = None
    function: _Function = _Function()


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None  # GLM wants its thoughts back between calls
    tool_calls: list[_Call] | None = None

    def as_history(self, turn: int) -> Json:
        calls = []
        for index, call in enumerate(self.tool_calls or ()):
            given = call.function.arguments
            function = dict(
                name=call.function.name or "",
                arguments=given if given and isinstance(given, str) else json.dumps(given or {}),
            )
            calls.append(dict(id=call.id or f"call_{turn}_{index}", type="function", function=function))
        optional = dict(reasoning_content=self.reasoning_content, tool_calls=calls)
        return dict(role="assistant", content=self.content or "") | {k: v for k, v in optional.items() if v}


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    total_tokens: int = 0


class _Reply(BaseModel):
    choices: list[_Choice]
    usage: _Usage | None = None
