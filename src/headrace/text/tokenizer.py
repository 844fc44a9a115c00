"""Text to tokens, and tokens to bytes."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from headrace.core.errors import LoadError, RequestError
from headrace.core.files import read_text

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
        self.special_tokens = frozenset(index for index, token in self._added.items() if token.special)
        # Vocabularies also add runs of whitespace and rare words, which are text like any other.
        markers = [t.content for t in self._added.values() if t.special or re.fullmatch(r"[<\[].*[>\]]", t.content)]
        self._marker_starts = re.compile(
            "|".join(f"{re.escape(m[0])}(?={re.escape(m[1:])})" for m in markers) or "(?!)"
        )
        self._bytes: dict[int, bytes] = {}
        decoder = json.dumps(json.loads(self.backend.decoder.__getstate__()) if self.backend.decoder else None)
        self._byte_level = '"ByteLevel"' in decoder
        # SentencePiece puts a space before the first word, which is not part of the text.
        self.adds_leading_space = self.decode(self.encode("a")) == " a"
        self.thought_markers = self.token_id("<think>"), self.token_id("</think>")
        vocabulary = self.backend.get_vocab()
        self.size, self.longest_token = max(vocabulary.values()) + 1, max(map(len, vocabulary))

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """Markers become their tokens, unless `guard` has been over them. `framed` adds the model's BOS and such."""
        backend = self._guarding_backend if _GUARD in text else self.backend
        try:
            # Unlike encode, the batch call lets go of the GIL, so a long prompt does not hold up the engine.
            ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        except (TypeError, UnicodeEncodeError) as error:
            raise RequestError("the text is not valid Unicode: it holds half of a surrogate pair") from error
        return ids

    def guard(self, text: str) -> str:
        """Keeps the markers in this text from becoming their tokens."""
        return self._marker_starts.sub(lambda start: start[0] + _GUARD, text)

    def token_id(self, marker: str) -> int | None:
        index: int | None = self.backend.token_to_id(marker)
        return index

    def ends_in_thought(self, prompt: Sequence[int]) -> bool:
        opening, ending = self.thought_markers[0], prompt[-4:]
        return opening in ending and self.decode(ending).rstrip().endswith("<think>")

    def is_special(self, token: int) -> bool:
        return token in self.special_tokens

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

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    @cached_property
    def _guarding_backend(self) -> Any:
        """Finds markers in the raw text, and only then drops the guards, as its first normalisation."""
        fields = json.loads(self.source)
        for token in fields["added_tokens"]:
            token["normalized"] = False
        drop = {"type": "Replace", "pattern": {"String": _GUARD}, "content": ""}
        fields["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, [drop, fields.get("normalizer")]))}
        return _plain(json.dumps(fields))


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
