"""Turns a reply's tokens into its reasoning, its answer and its tool calls."""

import codecs
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from headrace.core.request import EngineOutput
from headrace.core.sampling import SamplingParams
from headrace.text.conversation import Conversation
from headrace.text.output import Output, OutputPart, PartKind
from headrace.text.stop_strings import StopChecker
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.formats import ToolCallFormat
from headrace.text.tools.parser import ToolCallParser
from headrace.text.tools.reasoning import ReasoningToolCallParser


class OutputParser:
    """In a chat, a reply that starts inside <think>, or opens with it, is reasoning until </think>.

    Only the marker tokens count, never text that spells them. Calls are looked for in the answer, and at the end of a
    thought that is never closed. Stop strings apply to the answer's text alone, and not to the first `min_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        conversation: Conversation | None,
        tool_call_format: ToolCallFormat,
        keep_special_tokens: bool = False,
    ) -> None:
        self._tokenizer, self._keep_special = tokenizer, keep_special_tokens
        self._scanner, self._unstoppable = StopChecker(params.stop_strings), params.min_tokens
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._open, self._close = tokenizer.reasoning_token_ids if conversation else (None, None)
        self._thinking = bool(conversation) and tokenizer.ends_in_reasoning(prompt)
        self._first = True
        # A newline that a grammar asks for is part of the answer.
        self._may_open = not self._thinking and self._open is not None and params.structured_outputs is None
        self._holds_newline = False  # GLM-4.5 writes a newline before it opens its thought.
        self._drop_space = (
            bool(conversation and not conversation.continue_final_message) and tokenizer.adds_leading_space
        )
        # Templates put blank lines between a thought and its answer. A grammar's own must stay.
        self._trims_answer, self._trimming = params.structured_outputs is None, False
        tools = conversation.callable_tools if conversation else []
        self._allows_several_calls = bool(conversation and conversation.allows_parallel_calls)
        forbidden = conversation.forbidden_tools if conversation else set()
        self._calls: ToolCallParser | None = None
        self._thought: ReasoningToolCallParser | None = None
        if tools:
            make_parser = partial(ToolCallParser, tool_call_format, tokenizer, tools, forbidden=forbidden)
            self._calls = make_parser(self._allows_several_calls, self)
            self._thought = ReasoningToolCallParser(partial(make_parser, True), partial(self._add, "reasoning"))
        self._uncounted_tokens = 0  # Tokens of the thought that may yet turn out to be a call.
        self._piece, self._part, self._has_called = Output(), OutputPart(-1, "text", ""), False

    def feed(self, update: EngineOutput) -> Output:
        piece = self._piece = Output(finish_reason=update.finish_reason)
        if self._first:
            piece.prompt_logprobs = update.prompt_logprobs
            piece.cached_tokens = update.num_cached_tokens
        if (token := update.token) is not None:
            piece.token_ids = [token]
            piece.logprobs = [update.logprobs] if update.logprobs else []
            self._take(token, ends_reply=update.finish_reason == "stop")
        self._first, self._unstoppable = False, self._unstoppable - 1
        if update.finish_reason:
            self._release_newline()
            self._write(b"", final=True)
            if self._thinking:
                self._end_thought(ends_reply=update.finish_reason == "stop")
            elif self._calls:
                self._calls.finish(is_whole=update.finish_reason == "stop")
            self._add("text", self._scanner.flush())
        if self._scanner.stopped or (self._calls and self._calls.is_done):
            piece.finish_reason, piece.stop_string = "stop", self._scanner.stopped
        if piece.finish_reason == "stop" and self._has_called:
            piece.finish_reason = "tool_calls"
        return piece

    # These four are told what the answer holds.

    def text(self, text: str) -> None:
        self._add("text", text if self._unstoppable > 0 else self._scanner.feed(text))

    def call(self, name: str) -> None:
        self._add("text", self._scanner.flush())
        if not self._scanner.stopped:
            self._part, self._has_called = (
                OutputPart(self._part.index + 1, "call", "", name, secrets.token_hex(12)),
                True,
            )
            self._piece.add(self._part)

    def arguments(self, text: str) -> None:
        if not self._scanner.stopped:
            self._add("call", text)

    def call_ended(self, source: str) -> None:
        pass

    def _take(self, token: int, ends_reply: bool) -> None:
        if self._first and self._may_open and not ends_reply and self._tokenizer.token_bytes(token) == b"\n":
            self._holds_newline = True
            return
        opens = (self._first or self._holds_newline) and token == self._open
        if opens and self._holds_newline:
            self._holds_newline = False
            self._uncounted_tokens += 1
        self._release_newline()
        self._thinking |= opens
        if self._thinking:
            self._uncounted_tokens += 1
        if self._thinking and token == self._close:
            self._write(b"", final=True)
            self._end_thought(ends_reply=False)
            self._trimming = self._trims_answer
        elif self._calls and token in self._calls.markers:
            self._write(b"", final=True)
            self._route(self._calls.markers[token])
        elif not (opens or ends_reply) and (self._keep_special or not self._tokenizer.is_special(token)):
            data = self._tokenizer.token_bytes(token)
            self._write(data.removeprefix(b" ") if self._first and self._drop_space else data)
        if not (self._thought and self._thought.may_be_in_call):
            self._count_reasoning()

    def _release_newline(self) -> None:
        if self._holds_newline:
            self._holds_newline = False
            self._write(b"\n")

    def _end_thought(self, ends_reply: bool) -> None:
        self._thinking = False
        calls = self._thought.finish(ends_reply) if self._thought else []
        self._thought = None
        if not calls:
            self._count_reasoning()
        for call in calls if self._allows_several_calls else calls[:1]:
            self.call(call.name)
            self.arguments("".join(call.arguments))

    def _count_reasoning(self) -> None:
        self._piece.reasoning_tokens += self._uncounted_tokens
        self._uncounted_tokens = 0

    def _write(self, data: bytes, final: bool = False) -> None:
        text = self._characters.decode(data, final)
        if self._trimming:
            text = text.lstrip("\n")
            self._trimming = not (text or final)
        if text:
            self._route(text)

    def _route(self, text: str) -> None:
        if self._thinking and self._thought:
            self._thought.feed(text)
        elif self._thinking:
            self._add("reasoning", text)
        elif self._calls:
            self._calls.feed(text)
        else:
            self.text(text)

    def _add(self, kind: PartKind, text: str) -> None:
        if text:
            if kind != self._part.kind or self._part.index < 0:
                self._part = OutputPart(self._part.index + 1, kind, "")
            self._piece.add(replace(self._part, text=text))
