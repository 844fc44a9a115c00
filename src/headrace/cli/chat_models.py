"""The two things that `headrace chat` can talk to: a model in this process, and a running server."""

import contextlib
import json
import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import httpx
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from headrace.core.errors import EngineError, HeadraceError, LoadError, RequestError
from headrace.core.fields import Json
from headrace.core.request import PromptProgress
from headrace.core.sampling import SamplingParams

if TYPE_CHECKING:
    from headrace.service.llm import LLM

CONNECT_SECONDS = 10
MAX_ERROR_CHARACTERS = 500


@dataclass(frozen=True)
class ReplyDelta:
    text: str = ""
    reasoning: str = ""
    progress: PromptProgress | None = None
    finish_reason: str | None = None
    # These are totals so far, and are 0 in a delta that does not tell them.
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0


class ChatModel(Protocol):
    name: str
    max_model_len: int | None  # Not every server reports it.

    def stream(self, messages: Sequence[Json]) -> Generator[ReplyDelta, None, None]:
        """Yields the reply to messages in OpenAI's form. Closing the generator cancels the request."""


class LocalModel:
    def __init__(self, llm: "LLM", name: str, params: SamplingParams, reasoning_effort: str | None) -> None:
        self.name = name
        self.max_model_len: int | None = llm.max_model_len
        self._llm = llm
        self._params = params
        self._reasoning_effort = reasoning_effort

    def stream(self, messages: Sequence[Json]) -> Generator[ReplyDelta, None, None]:
        outputs = self._llm.stream_chat(
            messages, self._params, reasoning_effort=self._reasoning_effort, return_progress=True
        )
        num_output_tokens = 0
        with contextlib.closing(outputs):
            for output in outputs:
                num_output_tokens += len(output.token_ids)
                yield ReplyDelta(
                    text=output.text,
                    reasoning=output.reasoning,
                    progress=output.prompt_progress,
                    finish_reason=output.finish_reason,
                    num_prompt_tokens=len(output.prompt_token_ids),
                    num_output_tokens=num_output_tokens,
                )


class _ModelCard(BaseModel):
    id: str
    max_model_len: int | None = None


class _ModelList(BaseModel):
    data: list[_ModelCard] = Field(min_length=1)


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))


class _Choice(BaseModel):
    delta: _Message = _Message()
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Error(BaseModel):
    message: str
    code: str | int | None = None


class _Chunk(BaseModel):
    """An event of a streamed chat completion, or the body of a refusal."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    prompt_progress: PromptProgress | None = None
    error: _Error | None = None


class RemoteModel:
    """The first model that an OpenAI-compatible server lists. Using it imports no torch, so the chat starts at once."""

    def __init__(self, url: str, api_key: str | None, params: SamplingParams, reasoning_effort: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {b"Content-Type": b"application/json"}
        if api_key:
            self._headers[b"Authorization"] = os.fsencode(f"Bearer {api_key.strip()}")
        settings = {"temperature": params.temperature, "reasoning_effort": reasoning_effort}
        self._settings = {name: value for name, value in settings.items() if value is not None}
        with self._request("GET", "/models") as response:
            try:
                card = _ModelList.model_validate_json(response.read()).data[0]
            except ValidationError as error:
                raise LoadError(f"{self._url}/models lists no model in OpenAI's form") from error
        self.name = card.id
        self.max_model_len = card.max_model_len

    def stream(self, messages: Sequence[Json]) -> Generator[ReplyDelta, None, None]:
        body = self._settings | {
            "model": self.name,
            "messages": messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_progress": True,
        }
        is_finished = False
        with self._request("POST", "/chat/completions", body) as response:
            for line in _lines(response):
                data = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and data != b"[DONE]":
                    delta = _parse_delta(data)
                    is_finished = is_finished or delta.finish_reason is not None
                    yield delta
        if not is_finished:
            raise EngineError("the server ended the reply before it was finished")

    @contextlib.contextmanager
    def _request(self, method: str, route: str, body: Json | None = None) -> Generator[httpx.Response, None, None]:
        """A reply has no time limit, because a prefill may take hours. Proxy variables are ignored, as by `bench`."""
        content = None if body is None else json.dumps(body)
        timeout = httpx.Timeout(CONNECT_SECONDS if body is None else None, connect=CONNECT_SECONDS)
        try:
            with httpx.stream(
                method, self._url + route, content=content, headers=self._headers, timeout=timeout, trust_env=False
            ) as response:
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except (httpx.ReadError, httpx.RemoteProtocolError) as error:
            raise EngineError(f"the connection to {self._url} was lost: {error}") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EngineError(f"cannot reach {self._url}: {error}") from error


def _lines(response: httpx.Response) -> Generator[bytes, None, None]:
    """Splits only at newlines. httpx's own `iter_lines` also splits at U+2028 and the like, which JSON may hold."""
    rest = b""
    for received in response.iter_bytes():
        *lines, rest = (rest + received).split(b"\n")
        yield from lines


def _parse_delta(data: bytes) -> ReplyDelta:
    try:
        chunk = _Chunk.model_validate_json(data)
    except ValidationError as error:
        raise EngineError("the server's stream is not in OpenAI's form") from error
    if chunk.error:
        raise EngineError(chunk.error.message[:MAX_ERROR_CHARACTERS])
    choice = chunk.choices[0] if chunk.choices else _Choice()
    usage = chunk.usage or _Usage()
    return ReplyDelta(
        text=choice.delta.content or "",
        reasoning=choice.delta.reasoning or "",
        progress=chunk.prompt_progress,
        finish_reason=choice.finish_reason,
        num_prompt_tokens=usage.prompt_tokens,
        num_output_tokens=usage.completion_tokens,
    )


def _refusal(response: httpx.Response) -> HeadraceError:
    if response.status_code == httpx.codes.UNAUTHORIZED:
        return LoadError("the server's key is missing or wrong; give it with --api-key, or in HEADRACE_API_KEY")
    error = None
    with contextlib.suppress(ValidationError):
        error = _Chunk.model_validate_json(response.read()).error
    if error is None or response.status_code == httpx.codes.NOT_FOUND:
        detail = f": {error.message[:MAX_ERROR_CHARACTERS]}" if error else ""
        return EngineError(f"{response.url} answered {response.status_code}{detail}")
    return RequestError(error.message[:MAX_ERROR_CHARACTERS], code=str(error.code))
