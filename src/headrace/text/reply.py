"""Turns a reply's tokens into its reasoning and its answer."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.core.plan import TokenLogprobs
from headrace.core.request import FinishReason, Update
from headrace.core.sampling import SamplingParams
from headrace.text.stops import StopScanner
from headrace.text.tokenizer import Tokenizer


@dataclass
class Output:
    """A reply, or a piece of a streamed one. The pieces, joined, equal the whole."""

    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)  # every token generated: reasoning and the closing one too
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each of them, if asked for
    reasoning_tokens: int = 0  # how many of them, from the first, are the reasoning and its markers
    prompt_token_ids: list[int] = field(default_factory=list)  # this and the next two: in a stream's first piece
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # for every prompt token but the first
    cached_tokens: int = field(default=0, compare=False)  # prompt tokens that came from the prefix cache
    finish_reason: FinishReason | None = None

    def extend(self, piece: "Output") -> None:
        self.text += piece.text
        self.reasoning += piece.reasoning
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs
        self.reasoning_tokens += piece.reasoning_tokens
        self.prompt_token_ids += piece.prompt_token_ids
        self.prompt_logprobs += piece.prompt_logprobs
        self.cached_tokens += piece.cached_tokens
        self.finish_reason = piece.finish_reason


class ReplyParser:
    """In a chat, a reply that starts inside <think>, or opens with it, is reasoning until </think>.

    Only the marker tokens count, never text that spells them. Stop strings apply to the answer alone,
    and not to the first `min_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        chat: bool,
        keep_special: bool = False,
    ) -> None:
        self._tokenizer, self._keep_special = tokenizer, keep_special
        self._scanner, self._unstoppable = StopScanner(params.stop_strings), params.min_tokens
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._open, self._close = tokenizer.thought_markers if chat else (None, None)
        self._thinking = self._open is not None and tokenizer.decode(prompt[-4:]).rstrip().endswith("<think>")
        self._first = True
        self._drop_space = chat and tokenizer.adds_leading_space

    def feed(self, update: Update) -> Output:
        piece = Output(finish_reason=update.finish_reason)
        if self._first:
            piece.prompt_logprobs, piece.cached_tokens = list(update.prompt_logprobs), update.cached_tokens
        if (token := update.token) is not None:
            piece.token_ids = [token]
            piece.logprobs = [update.logprobs] if update.logprobs else []
            self._take(token, piece, ends_reply=update.finish_reason == "stop")
        self._first, self._unstoppable = False, self._unstoppable - 1
        if update.finish_reason:
            self._write(b"", piece, final=True)
            piece.text += self._scanner.flush()
        if self._scanner.stopped:
            piece.finish_reason = "stop"
        return piece

    def _take(self, token: int, piece: Output, ends_reply: bool) -> None:
        opens = self._first and token == self._open
        self._thinking |= opens
        piece.reasoning_tokens = int(self._thinking)
        if self._thinking and token == self._close:
            self._write(b"", piece, final=True)
            self._thinking = False
        elif not (opens or ends_reply) and (self._keep_special or not self._tokenizer.is_special(token)):
            data = self._tokenizer.token_bytes(token)
            self._write(data.removeprefix(b" ") if self._first and self._drop_space else data, piece)

    def _write(self, data: bytes, piece: Output, final: bool = False) -> None:
        text = self._characters.decode(data, final)
        if self._thinking:
            piece.reasoning += text
        else:
            piece.text += text if self._unstoppable > 0 else self._scanner.feed(text)
