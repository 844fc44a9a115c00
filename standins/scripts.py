"""Forces a model's output to a given text, for tests that need a more capable model. All else runs for real."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

from headrace.core.request import Request
from headrace.service.service import GenerationJob, Service
from headrace.text.conversation import Conversation


class _ScriptedMatcher:
    """A grammar matcher that allows exactly one token at each position."""

    failure = ""
    grown_bytes = 0

    def __init__(self, bitmasks: list[bytes]) -> None:
        self._bitmasks = bitmasks
        self._num_output_tokens = 0

    def prepare(self, drafts: Sequence[int]) -> bool:
        return True

    def allowed(self, drafts: Sequence[int]) -> bytes:
        position = self._num_output_tokens + len(drafts)
        return self._bitmasks[min(position, len(self._bitmasks) - 1)]

    def note(self, token: int) -> None:
        self._num_output_tokens += 1


def scripted(service: Service, reply: Callable[[Conversation], str]) -> contextlib.AbstractContextManager[object]:
    """Within this context, every chat's output is `reply(conversation)`. That text may include special tokens."""
    build_request = service._build_request
    manager = service.structured_output_manager

    def build_scripted_request(job: GenerationJob, *arguments: Any) -> Request:
        assert job.prompt.conversation
        tokens = service.tokenizer.encode(reply(job.prompt.conversation))
        tokens.append(min(manager.eos_token_ids))
        matcher = _ScriptedMatcher([manager.bitmask_allowing([token]) for token in tokens])
        return replace(build_request(job, *arguments), grammar_matcher=matcher)

    return mock.patch.object(service, "_build_request", build_scripted_request)
