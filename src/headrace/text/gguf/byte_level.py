"""Rebuilds a byte-level BPE tokenizer, which GGUF calls `gpt2`.

A GGUF file has the tokens and the merges, but only a name for the way that text is split into words. The table here
gives each name the steps of the original tokenizer.json. A name that it lacks is refused, because a wrong split gives
plausible tokens that the model was not trained on, and no other symptom.
"""

from dataclasses import dataclass

from headrace.core.fields import Json
from headrace.text.gguf.metadata import Metadata, invalid, quote, read_flag, read_list, read_value
from headrace.text.gguf.vocabulary import Vocabulary

PRE_KEY = "tokenizer.ggml.pre"
MERGES_KEY = "tokenizer.ggml.merges"


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each one in turn cuts the pieces of the text before and after its matches.
    nfc: bool = False
    ignore_merges: bool = False  # Whether a word that is in the vocabulary is one token, whatever the merges give.
    adds_bos: bool = False  # This holds for a file that does not say.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """Returns the pattern of GPT-4's tokenizer, of which many models use a variant."""
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_WORD_START}[{letters}]+", digits, symbols, _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    """Returns the pattern of GPT-4o's tokenizer, which also starts a word at a capital after a small letter."""
    words = [f"{_WORD_START}{_UPPER}*{_LOWER}+{ending}", f"{_WORD_START}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
# These are most of the letters that have a case, but no Unicode property gives exactly them.
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_V3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES

_GPT2 = PreTokenizer((_GPT2_WORDS,))
_STARCODER = PreTokenizer((_DIGIT, _GPT2_WORDS))
_GPT4 = PreTokenizer((_words(_THREE_DIGITS),))
_GPT4O = PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),))
_GLM4 = PreTokenizer(_GPT4.patterns, ignore_merges=True)
_LLAMA3 = PreTokenizer(_GPT4.patterns, ignore_merges=True, adds_bos=True)
_QWEN2 = PreTokenizer((_words(_DIGIT),), nfc=True)
_TEKKEN = PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, adds_bos=True)

PRE_TOKENIZERS = {
    "chatglm-bpe": _GPT4,
    "dbrx": _GPT4,
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", rf"\s?[{_DEEPSEEK_LETTERS}]+", _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_CJK, _DIGIT)
    ),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": PreTokenizer((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3_WORDS)),
    "glm4": _GLM4,
    "glm5": _GLM4,
    "gpt-2": _GPT2,
    "gpt-4o": _GPT4O,
    "granite-docling": _GPT2,
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "pixtral": _TEKKEN,
    "qwen2": _QWEN2,
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "refact": _STARCODER,
    "smaug-bpe": _GPT4,
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": _TEKKEN,
}


def read_pre_tokenizer(metadata: Metadata, architecture: str) -> PreTokenizer:
    name = read_value(metadata, PRE_KEY, str)
    if name in (None, "", "default"):
        raise invalid(PRE_KEY, "does not say how to split text into words; convert the model with a newer llama.cpp")
    if name not in PRE_TOKENIZERS:
        raise invalid(PRE_KEY, f"is {quote(name)}, and Headrace knows only {', '.join(PRE_TOKENIZERS)}")
    # The converter names a pre-tokenizer after the tokens of one test text, on which Granite's and Refact's agree. But
    # Granite's does not split off digits first, which changes the tokens of the spaces before a number.
    if name == "refact" and architecture.startswith("granite"):
        return _GPT2
    return PRE_TOKENIZERS[name]


def byte_level_fields(metadata: Metadata, vocabulary: Vocabulary, pre_tokenizer: PreTokenizer) -> Json:
    """Returns the fields of tokenizer.json that depend on the kind of tokenizer."""
    merges = _read_merges(metadata, vocabulary)
    ids = _without_appended_tokens(vocabulary, merges) if pre_tokenizer.ignore_merges else vocabulary.ids
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    nfc = read_flag(metadata, "tokenizer.ggml.normalizer.nfc", pre_tokenizer.nfc)
    return {
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": pre_tokenizer.ignore_merges, "vocab": ids, "merges": merges},
    }


def _read_merges(metadata: Metadata, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    merges = []
    for index, merge in enumerate(read_list(metadata, MERGES_KEY, str)):
        left, _, right = merge.partition(" ")
        for token in (left, right, left + right):
            if token not in vocabulary.ids:
                raise invalid(f"{MERGES_KEY}[{index}]", f"is {quote(merge)}, and there is no token {quote(token)}")
        merges.append((left, right))
    return merges


def _without_appended_tokens(vocabulary: Vocabulary, merges: list[tuple[str, str]]) -> dict[str, int]:
    """Returns the vocabulary without the added tokens at its end, as the original tokenizers have it.

    Otherwise `ignore_merges` would find a special token that is a single word, such as GLM's /nothink, in users' text.
    """
    ids = dict(vocabulary.ids)
    merged = {left + right for left, right in merges if left + right in vocabulary.added}
    for token in reversed(vocabulary.ids):
        is_used_by_bpe = token in merged or len(token) == 1
        if token not in vocabulary.added or is_used_by_bpe:
            break
        del ids[token]
    return ids
