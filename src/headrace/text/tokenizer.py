"""Text to tokens, and tokens to bytes."""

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

# Put inside a marker such as <|user|> so that it is not recognised, and taken out again before the text is split
# into ordinary tokens. These are Unicode noncharacters, which are set aside for such internal use.
_GUARD = "\ufdd0\ufdef\ufdd0"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        self.source = read_text(path)
        try:
            self.backend = _plain(self.source)
        except Exception as error:  # the library raises nothing narrower
            raise LoadError(f"{path} is not a valid tokenizer: {error}") from error
        self._added = self.backend.get_added_tokens_decoder()
        self.special_token_ids = frozenset(index for index, token in self._added.items() if token.special)
        # Vocabularies also add runs of whitespace and rare words, which are text like any other.
        markers = [t for t in self._added.values() if t.special or re.fullmatch(r"[<\[].*[>\]]", t.content)]
        self._marker = re.compile(_any_of(sorted(token.content for token in markers)) if markers else "(?!)")
        self._longest_marker = max((len(token.content) for token in markers), default=0)
        self._guarded_backend = _guarded_backend(self.backend, self.source, markers)
        self._opening, self._closing = _frame(self.backend)
        self._bytes: dict[int, bytes] = {}
        decoder = json.dumps(json.loads(self.backend.decoder.__getstate__()) if self.backend.decoder else None)
        self._byte_level = '"ByteLevel"' in decoder
        # SentencePiece puts a space before the first word, which is not part of the text.
        self.adds_leading_space = self.decode(self.encode("a")) == " a"
        self.reasoning_token_ids = self.token_id("<think>"), self.token_id("</think>")
        vocabulary = self.backend.get_vocab()
        self.vocab_size, self.max_token_length = max(vocabulary.values()) + 1, max(map(len, vocabulary))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Markers become their tokens, unless `guard` has been over them. `framed` adds the model's BOS and such."""
        return list(chain.from_iterable(self.encode_in_pieces(text, add_special_tokens=add_special_tokens)))

    def encode_in_pieces(self, text: str, *, add_special_tokens: bool = False) -> Iterator[list[int]]:
        """As `encode`, but lazily, so that a caller can stop once a text has proved too long."""
        text = replace_surrogates(text)
        backend = self._guarded_backend if _GUARD in text else self.backend
        if add_special_tokens:
            yield self._opening
        if len(text) > WINDOW_CHARACTERS:
            yield from encode_in_windows(backend, text)
        else:
            # Unlike `encode`, the batch call releases the GIL.
            yield backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if add_special_tokens:
            yield self._closing

    def escape_special_tokens(self, text: str) -> str:
        """Keeps the markers in this text from becoming their tokens."""
        # A search holds the GIL, so each one covers only a part of the text.
        pieces = []
        copied = 0
        for start in range(0, len(text), WINDOW_CHARACTERS):
            end = start + WINDOW_CHARACTERS
            parts: list[str] = []
            position = start
            while (match := self._marker.search(text, position, end + self._longest_marker)) and match.start() < end:
                position = match.start() + 1
                parts += text[copied:position], _GUARD
                copied = position
            if parts:
                pieces.append("".join(parts))
        return "".join([*pieces, text[copied:]]) if pieces else text

    def token_id(self, marker: str) -> int | None:
        index: int | None = self.backend.token_to_id(marker)
        return index

    def ends_in_reasoning(self, prompt: Sequence[int]) -> bool:
        opening, ending = self.reasoning_token_ids[0], prompt[-4:]
        return opening in ending and self.decode(ending).rstrip().endswith("<think>")

    def is_special(self, token: int) -> bool:
        return token in self.special_token_ids

    def token_bytes(self, token: int) -> bytes:
        """May be part of a character. A model's vocabulary is padded past the tokenizer's with empty tokens."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        piece: str = self.backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def count_bytes(self, tokens: Sequence[int]) -> int:
        """The size of the text that these tokens spell, in UTF-8."""
        counts = np.bincount(np.asarray(tokens, np.int32))
        return sum(len(self.token_bytes(token)) * int(counts[token]) for token in np.flatnonzero(counts).tolist())

    def decode(self, tokens: Iterable[int]) -> str:
        data = bytearray()
        for token in tokens:
            data += self.token_bytes(token)
        return data.decode(errors="replace")


def _any_of(words: list[str]) -> str:
    """A regex for any of these sorted words, as a trie: a plain alternation would try every word at every `<`."""
    if "" in words:
        return ""
    if len(words) == 1:
        return re.escape(words[0])
    groups = groupby(words, lambda word: word[0])
    branches = [re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups]
    return f"(?:{'|'.join(branches)})"


def _guarded_backend(backend: Any, source: str, markers: Sequence[Any]) -> Any:
    """A tokenizer that finds markers in the raw text, and only then drops the guards, as its first normalisation.

    Most tokenizers look for their markers before they normalise. Such a one is changed in place and serves both ends.
    """
    if any(token.normalized for token in markers):
        fields = json.loads(source)
        contents = {token.content for token in markers}
        for token in fields["added_tokens"]:
            if token["content"] in contents:
                token["normalized"] = False
        backend = _plain(json.dumps(fields))
    steps = [normalizers.Replace(_GUARD, "")]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)
    return backend


def _frame(backend: Any) -> tuple[list[int], list[int]]:
    """The tokens that the model's tokenizer puts before a text, and those that it puts after."""
    encoding = backend.encode("a", add_special_tokens=True)
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    if not own:
        return encoding.ids, []
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def _plain(source: str) -> Any:
    """Some tokenizers were saved with the truncation and padding of their training."""
    backend = tokenizers.Tokenizer.from_str(source)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): bytes([byte]) for byte in printable} | {chr(256 + n): bytes([b]) for n, b in enumerate(others)}


_BYTE_OF = _byte_alphabet()
