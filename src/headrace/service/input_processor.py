"""Renders, tokenises and validates prompts. This can be slow, so it runs on the caller's thread, not the engine's."""

import json
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.errors import ContextLengthError, LoadError, RequestError
from headrace.core.hooks import Hooks
from headrace.core.json_input import check_json_size, check_text_length
from headrace.core.multimodal import ImagePlaceholder
from headrace.core.options import Options
from headrace.core.tokens import Tokens
from headrace.service.multimodal_prompts import MultimodalPrompts
from headrace.text.chat import render_chat
from headrace.text.conversation import Conversation, Media
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 4_000_000  # The limit on a prompt that is only counted, and so need not fit the context.


@dataclass(frozen=True, eq=False)
class TokenizedPrompt:
    """A validated prompt. The `n` choices of a request share one."""

    tokens: Tokens
    # The position after each special token. Every chat template opens and closes its messages with special tokens.
    message_ends: Sequence[int]
    conversation: Conversation | None = None  # None for a completion.
    images: Sequence[ImagePlaceholder] = ()

    @property
    def image_bytes(self) -> int:
        """The memory that its decoded images take."""
        return sum(placeholder.image.patches.nbytes for placeholder in self.images)


class InputProcessor:
    """Turns text, token ids and conversations into prompts that are valid for one model."""

    def __init__(self, folder: Path, vocab_size: int, max_model_len: int, hooks: Hooks, options: Options) -> None:
        self._hooks = hooks
        self.tokenizer = Tokenizer(folder)
        default_kwargs = json.loads(options.default_chat_template_kwargs or "{}")
        self.template = ChatTemplate(folder, options.chat_template, default_kwargs)
        self.vocab_size = vocab_size
        self._max_model_len = max_model_len
        self.multimodal: MultimodalPrompts | None = None
        if self.tokenizer.vocab_size > vocab_size:
            raise LoadError(
                f"the tokenizer in {folder} has {self.tokenizer.vocab_size} tokens, and the model only {vocab_size}"
            )

    @property
    def max_model_len(self) -> int:
        return self._max_model_len

    def set_limits(self, max_model_len: int, multimodal: MultimodalPrompts | None) -> None:
        """Sets what is known only once the model has loaded and its memory has been divided.

        The constructor runs before that, so that a broken tokenizer or template is reported without the wait.
        `multimodal` is None for a model without a vision tower.
        """
        self._max_model_len = max_model_len
        self.multimodal = multimodal

    def process_prompt(self, prompt: str | Iterable[int], add_special_tokens: bool = True) -> TokenizedPrompt:
        """Takes a completion's prompt, as text or token ids. Special tokens written in the text become those tokens."""
        with self._hooks.span("tokenise"):
            if isinstance(prompt, str):
                self.check_length(len(prompt), self.max_model_len)
                prompt = self.encode(prompt, self.max_model_len, add_special_tokens=add_special_tokens)
            tokens = self._validate_prompt(prompt, self.max_model_len)
            return TokenizedPrompt(tokens, self._find_message_ends(tokens))

    def process_chat(self, conversation: Conversation, count_only: bool = False) -> TokenizedPrompt:
        """Applies the chat template and tokenises. With `count_only`, the prompt may be longer than the context."""
        max_tokens = max(MAX_COUNTED_TOKENS, self.max_model_len) if count_only else self.max_model_len
        with self._hooks.span("tokenise"):
            return self._render_and_tokenize(conversation, max_tokens)

    def _render_and_tokenize(self, conversation: Conversation, max_tokens: int) -> TokenizedPrompt:
        self._check_conversation_size(conversation, max_tokens)
        rendered = render_chat(conversation, self.template, self.tokenizer)
        if not rendered.media:
            tokens = self._validate_prompt(self.encode(rendered.text, max_tokens), max_tokens)
            return TokenizedPrompt(tokens, self._find_message_ends(tokens), conversation)
        if not self.multimodal:
            raise RequestError("this model takes only text, and no images or video", "messages")
        text, images = self.multimodal.expand_placeholders(rendered, max_tokens)
        tokens = self._validate_prompt(self.encode(text, max_tokens), max_tokens)
        placeholders = self.multimodal.locate_images(images, tokens)
        return TokenizedPrompt(tokens, self._find_message_ends(tokens), conversation, placeholders)

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = False) -> Tokens:
        """Tokenises a text, but gives up with a ContextLengthError once it has more than twice `max_tokens`.

        Clients use the count in that error to shorten a prompt, so one that is only somewhat too long is counted whole.
        """
        tokens = array("i")
        for piece in self.tokenizer.encode_in_pieces(text, add_special_tokens=add_special_tokens):
            if len(tokens) > 2 * max_tokens:
                raise ContextLengthError(len(tokens), max_tokens, is_exact=False)
            tokens.extend(piece)
        return tokens

    def check_length(self, num_characters: int, max_tokens: int) -> None:
        """Refuses a text by its length alone. One that cannot fit is a ContextLengthError, so clients shorten it."""
        min_tokens = num_characters // self.tokenizer.max_token_length
        if min_tokens > max_tokens:
            raise ContextLengthError(min_tokens, max_tokens, is_exact=False)
        check_text_length(num_characters)

    def token_ids(self, tokens: Iterable[int], field: str) -> Tokens:
        """Returns the ids as an array, or raises a RequestError about `field` if one is not in the vocabulary."""
        allowed = f"token ids run from 0 to {self.vocab_size - 1}"
        try:
            # Without `iter`, `array` would read a bytes object as raw memory.
            ids = array("i", tokens if isinstance(tokens, array) else iter(tokens))
        except (TypeError, OverflowError) as error:
            raise RequestError(f"{field} holds something that is not a token id; {allowed}", field) from error
        values = np.frombuffer(ids, np.int32)
        out_of_range = values[(values < 0) | (values >= self.vocab_size)]
        if len(out_of_range):
            raise RequestError(f"{field} holds {out_of_range[0]}; {allowed}", field)
        return ids

    def _check_conversation_size(self, conversation: Conversation, max_tokens: int) -> None:
        """Refuses a conversation that is too large, before the template spends time and memory on it."""
        self.check_length(sum(map(len, _strings_in(conversation))), max_tokens)
        # Text that spells special tokens grows when they are escaped, and a template copies it several times.
        escaped = map(self.tokenizer.escape_special_tokens, _strings_in(conversation))
        check_text_length(sum(map(len, escaped)))
        calls = (call for message in conversation.messages for call in message.tool_calls)
        arguments = (call.arguments.encode(errors="replace") for call in calls)
        check_json_size(arguments, "the arguments of a request's tool calls")

    def _validate_prompt(self, prompt: Iterable[int], max_tokens: int) -> Tokens:
        tokens = self.token_ids(prompt, "prompt")
        if not tokens:
            raise RequestError("the prompt must not be empty", "prompt")
        if len(tokens) > max_tokens:
            raise ContextLengthError(len(tokens), max_tokens)
        return tokens

    def _find_message_ends(self, tokens: Tokens) -> Tokens:
        is_special = np.isin(np.frombuffer(tokens, np.int32), list(self.tokenizer.special_token_ids))
        positions = np.flatnonzero(is_special).astype(np.int32) + 1
        return array("i", positions.tobytes())


def _strings_in(value: Any) -> Iterator[str]:
    """Yields every string of a conversation that a template may write. An image's URL is not among them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings_in([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                yield from _strings_in(item)
    elif is_dataclass(value) and not isinstance(value, Media):
        yield from _strings_in(list(vars(value).values()))
