"""Wraps the tokenizers library: encodes text of any length, escapes special tokens, and maps tokens to bytes."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import normalizers

from headrace.core.errors import LoadError
from headrace.core.files import read_text
from headrace.core.text import replace_surrogates
from headrace.text.windows import WINDOW_CHARACTERS, encode_in_windows

# This is inserted into the text of a special token, such as <|user|>, so that the tokenizer does not recognise it. A
# normalizer removes it again before the text is split into ordinary tokens. It consists of Unicode noncharacters, which
# are set aside for such internal use.
_ESCAPE = "\ufdd0\ufdef\ufdd0"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        self.source = read_text(path)
        try:
            self.backend = _load_backend(self.source)
        except Exception as error:  # The library raises no narrower type.
            raise LoadError(f"{path} is not a valid tokenizer: {error}") from error
        vocabulary = self.backend.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        self.max_token_length = max(map(len, vocabulary))  # The most characters that one token has.
        self._added_tokens = self.backend.get_added_tokens_decoder()
        self.special_token_ids = frozenset(index for index, token in self._added_tokens.items() if token.special)
        self.reasoning_token_ids = (self.token_id("<think>"), self.token_id("</think>"))

        escaped_tokens = [token for token in self._added_tokens.values() if _needs_escaping(token)]
        escaped_texts = sorted(token.content for token in escaped_tokens)
        self._special_pattern = re.compile(_trie_pattern(escaped_texts) if escaped_texts else "(?!)")
        self._max_special_length = max(map(len, escaped_texts), default=0)
        self._unescaping_backend = _make_unescaping_backend(self.backend, self.source, escaped_tokens)
        self._prefix_ids, self._suffix_ids = _find_prefix_and_suffix(self.backend)

        self._bytes_cache: dict[int, bytes] = {}
        decoder = self.backend.decoder
        self._is_byte_level = bool(decoder) and b'"ByteLevel"' in decoder.__getstate__()
        # SentencePiece puts a space before the first word, which is not part of the text.
        self.adds_leading_space = self.decode(self.encode("a")) == " a"

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Returns a text's token ids. `add_special_tokens` adds what the model expects around a text, such as BOS.

        The text of a special token becomes that token, unless it has been through `escape_special_tokens`.
        """
        return list(chain.from_iterable(self.encode_in_pieces(text, add_special_tokens=add_special_tokens)))

    def encode_in_pieces(self, text: str, *, add_special_tokens: bool = False) -> Iterator[list[int]]:
        """Yields the result of `encode` in pieces, so that a caller can stop once a text has proved too long."""
        text = replace_surrogates(text)
        backend = self._unescaping_backend if _ESCAPE in text else self.backend
        if add_special_tokens:
            yield self._prefix_ids
        if len(text) > WINDOW_CHARACTERS:
            yield from encode_in_windows(backend, text)
        else:
            # Unlike `encode`, the batch call releases the GIL.
            yield backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if add_special_tokens:
            yield self._suffix_ids

    def escape_special_tokens(self, text: str) -> str:
        """Returns text that `encode` splits into ordinary tokens, even where it spells a special token."""
        escaped_windows = []
        num_copied = 0
        # A regex search holds the GIL, so each one covers only a window of the text.
        for window_start in range(0, len(text), WINDOW_CHARACTERS):
            window_end = window_start + WINDOW_CHARACTERS
            search_end = window_end + self._max_special_length
            pieces = []
            match = self._special_pattern.search(text, window_start, search_end)
            while match and match.start() < window_end:
                position = match.start() + 1  # The escape goes after the token's first character.
                pieces.append(text[num_copied:position])
                pieces.append(_ESCAPE)
                num_copied = position
                match = self._special_pattern.search(text, position, search_end)
            if pieces:
                escaped_windows.append("".join(pieces))
        if not escaped_windows:
            return text
        return "".join([*escaped_windows, text[num_copied:]])

    def token_id(self, token_text: str) -> int | None:
        index: int | None = self.backend.token_to_id(token_text)
        return index

    def ends_in_reasoning(self, prompt: Sequence[int]) -> bool:
        """Returns whether the prompt ends with <think> and perhaps white space, so the output starts as reasoning."""
        think_start, _ = self.reasoning_token_ids
        last_tokens = prompt[-4:]
        return think_start in last_tokens and self.decode(last_tokens).rstrip().endswith("<think>")

    def is_special(self, token: int) -> bool:
        return token in self.special_token_ids

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's UTF-8 bytes, which may be only part of a character.

        A model's vocabulary is often padded past the tokenizer's. Such a token has no bytes.
        """
        if token not in self._bytes_cache:
            self._bytes_cache[token] = self._look_up_bytes(token)
        return self._bytes_cache[token]

    def count_bytes(self, tokens: Sequence[int]) -> int:
        """Returns the size of these tokens' text in UTF-8, without building that text."""
        counts = np.bincount(np.asarray(tokens, np.int32))
        return sum(len(self.token_bytes(token)) * int(counts[token]) for token in np.flatnonzero(counts).tolist())

    def decode(self, tokens: Iterable[int]) -> str:
        data = bytearray()
        for token in tokens:
            data += self.token_bytes(token)
        return data.decode(errors="replace")

    def _look_up_bytes(self, token: int) -> bytes:
        token_text: str = self.backend.id_to_token(token) or ""
        if token in self._added_tokens:
            return token_text.encode()
        if self._is_byte_level:
            return b"".join(_BYTE_LEVEL_ALPHABET.get(character) or character.encode() for character in token_text)
        # SentencePiece writes a raw byte as <0xNN>, and a space as U+2581.
        raw_byte = re.fullmatch(r"<0x([0-9A-F]{2})>", token_text)
        if raw_byte:
            return bytes.fromhex(raw_byte[1])
        return token_text.replace("\u2581", " ").encode()


def _needs_escaping(added_token: Any) -> bool:
    """Returns whether an added token is special, or looks like a tag such as <think>.

    Vocabularies also add runs of white space and rare words, which are text like any other.
    """
    return bool(added_token.special or re.fullmatch(r"[<\[].*[>\]]", added_token.content))


def _trie_pattern(words: list[str]) -> str:
    """Returns a regex for any of these sorted words, as a trie. A plain alternation would try each at every `<`."""
    if "" in words:
        return ""
    if len(words) == 1:
        return re.escape(words[0])
    groups = groupby(words, lambda word: word[0])
    branches = [re.escape(first) + _trie_pattern([word[1:] for word in group]) for first, group in groups]
    return f"(?:{'|'.join(branches)})"


def _make_unescaping_backend(backend: Any, source: str, escaped_tokens: Sequence[Any]) -> Any:
    """Returns a tokenizer that looks for special tokens in the raw text, and only then removes the escapes.

    Removing them is its first normalizer. Most tokenizers already look for special tokens before they normalise. Such a
    `backend` is changed in place and returned, so that there is only one copy of it.
    """
    if any(token.normalized for token in escaped_tokens):
        fields = json.loads(source)
        escaped_texts = {token.content for token in escaped_tokens}
        for token in fields["added_tokens"]:
            if token["content"] in escaped_texts:
                token["normalized"] = False
        backend = _load_backend(json.dumps(fields))
    steps = [normalizers.Replace(_ESCAPE, "")]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    return backend


def _find_prefix_and_suffix(backend: Any) -> tuple[list[int], list[int]]:
    """Returns the tokens that `add_special_tokens` puts before a text, and those that it puts after."""
    encoding = backend.encode("a", add_special_tokens=True)
    text_indices = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    if not text_indices:
        return encoding.ids, []
    return encoding.ids[: text_indices[0]], encoding.ids[text_indices[-1] + 1 :]


def _load_backend(source: str) -> Any:
    backend = tokenizers.Tokenizer.from_str(source)
    # Some tokenizers were saved with the truncation and padding of their training.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _byte_level_alphabet() -> dict[str, bytes]:
    """Maps the characters of a byte-level BPE vocabulary to bytes.

    A printable byte is written as itself, and the others as the characters from 256 on.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    for index, byte in enumerate(sorted(set(range(256)) - set(printable))):
        alphabet[chr(256 + index)] = bytes([byte])
    return alphabet


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()
