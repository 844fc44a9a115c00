"""Puts words in a model's mouth, where a test needs a more capable one. All else runs as it really does."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from headrace.core.request import Request
from headrace.feedback.patching import replaced
from headrace.service.service import GenerationJob, Service
from headrace.text.conversation import Conversation


class _Script:
    failure = ""

    def __init__(self, masks: list[bytes]) -> None:
        self._masks, self._length = masks, 0

    def allowed(self, drafts: Sequence[int]) -> bytes:
        return self._masks[min(self._length + len(drafts), len(self._masks) - 1)]

    def note(self, token: int) -> None:
        self._length += 1


def scripted(service: Service, reply: Callable[[Conversation], str]) -> contextlib.AbstractContextManager[None]:
    """`reply` gives the text that follows a conversation's prompt, markers included."""
    real, structured_output_manager = service._build_request, service.structured_output_manager

    def request(job: GenerationJob, *rest: Any) -> Request:
        assert job.prompt.conversation
        tokens = [
            *service.tokenizer.encode(reply(job.prompt.conversation)),
            min(structured_output_manager.eos_token_ids),
        ]
        return replace(
            real(job, *rest),
            grammar_matcher=_Script([structured_output_manager.bitmask_allowing([token]) for token in tokens]),
        )

    return replaced(service, "_request", request)
