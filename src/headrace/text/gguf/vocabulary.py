"""The tokens of a GGUF file, with their types and roles."""

from dataclasses import dataclass
from enum import IntEnum

from headrace.text.gguf.metadata import Metadata, invalid, quote, read_list, read_value

TOKENS_KEY = "tokenizer.ggml.tokens"
TYPES_KEY = "tokenizer.ggml.token_type"
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding")
# Old files of SentencePiece models leave these out.
_SENTENCEPIECE_ROLES = {"unknown": "<unk>", "bos": "<s>", "eos": "</s>"}
# llama.cpp's converter makes a control token of every added token that looks like <|this|>. In the original tokenizers
# of the architectures whose names begin so, these are not special.
_NOT_SPECIAL = {
    "glm": ("<|image|>", "<|video|>"),
    "qwen": ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


@dataclass(frozen=True)
class Vocabulary:
    architecture: str
    tokens: list[str]  # The text of every token, by id.
    types: list[int]
    ids: dict[str, int]  # In the order of the ids. It leaves out the padding at the end of the model's vocabulary.
    # The tokens that are found in a text before it is split into words. A special one maps to True.
    added: dict[str, bool]
    roles: dict[str, int]  # The ids of the tokens that the file names as "bos", "eos" and so on.

    @staticmethod
    def read(metadata: Metadata) -> "Vocabulary":
        architecture = read_value(metadata, "general.architecture", str) or ""
        tokens = read_list(metadata, TOKENS_KEY, str)
        types = read_list(metadata, TYPES_KEY, int, len(tokens))
        unknown_types = set(types) - set(TokenType)
        if unknown_types:
            raise invalid(TYPES_KEY, f"has the unknown type {min(unknown_types)}")
        types = _mark_padding(tokens, types)
        ids = _index_tokens(tokens, types)

        added = {}
        for token, index in ids.items():
            if types[index] in _ADDED_TYPES:
                added[token] = types[index] != TokenType.USER_DEFINED
        for prefix, not_special in _NOT_SPECIAL.items():
            if architecture.startswith(prefix):
                added |= {token: False for token in not_special if token in added}
        return Vocabulary(architecture, tokens, types, ids, added, _read_roles(metadata, tokens, ids))

    def text_of(self, role: str) -> str | None:
        return self.tokens[self.roles[role]] if role in self.roles else None


def _mark_padding(tokens: list[str], types: list[int]) -> list[int]:
    """Returns the types with all padding as UNUSED. Old converters gave it other types."""
    return [
        TokenType.UNUSED if token in ("", f"[PAD{index}]") else kind
        for index, (token, kind) in enumerate(zip(tokens, types, strict=True))
    ]


def _index_tokens(tokens: list[str], types: list[int]) -> dict[str, int]:
    """Leaves out the unused tokens at the end. Others get a placeholder, since llguidance loses tokens after a gap."""
    size = len(tokens)
    while size and types[size - 1] == TokenType.UNUSED:
        size -= 1
    if not size:
        raise invalid(TOKENS_KEY, "has no tokens")
    ids: dict[str, int] = {}
    for index in range(size):
        token = f"[PAD{index}]" if types[index] == TokenType.UNUSED else tokens[index]
        if token in ids:
            raise invalid(TOKENS_KEY, f"has {quote(token)} twice, as tokens {ids[token]} and {index}")
        ids[token] = index
    return ids


def _read_roles(metadata: Metadata, tokens: list[str], ids: dict[str, int]) -> dict[str, int]:
    roles = {}
    if metadata.get("tokenizer.ggml.model") == "llama":
        roles = {role: ids[token] for role, token in _SENTENCEPIECE_ROLES.items() if token in ids}
    for role in _ROLES:
        key = f"tokenizer.ggml.{role}_token_id"
        index = read_value(metadata, key, int)
        if index is None or index in (-1, 2**32 - 1):  # Old converters wrote -1 for a token that the model lacks.
            continue
        if not 0 <= index < len(tokens):
            raise invalid(key, f"is {index}, and there are only {len(tokens):,} tokens")
        roles[role] = index
    return roles
