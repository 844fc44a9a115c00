"""Long texts are tokenised in windows. The oracle is one call of the tokenizers library on the whole text."""

import json
import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend

from headrace import RequestError
from headrace.text import windows
from headrace.text.tokenizer import Tokenizer
from standins import TOY

# The way that GLM and Llama 3 split words: digits go in threes, so a window must not start inside a number.
WORDS = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
ATOMS = [" ", "\n", "a", "ab", "7", "12345", "=", "<", "🙂", "你好", "e\u0301", "\r\n", "<|user|>", " the", "\x04"]


def sample_text(seed, size):
    """Source code, with runs that are longer than a window."""
    source = random.Random(seed)
    code = Path(re.__file__).read_text()
    text = ""
    while len(text) < size:
        start = source.randrange(len(code))
        text += code[start : start + source.randrange(300)]
        text += source.choice(ATOMS) * source.choice([1, 2, 3, 50, source.randrange(1500)])
    return text


def trained(kind, folder):
    backend = Backend(models.BPE(byte_fallback=kind == "sentencepiece"))
    alphabet = []
    if kind == "sentencepiece":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, max_token_length=16, show_progress=False)
    backend.train_from_iterator(sample_text(0, 40_000).splitlines(keepends=True), trainer)
    if kind == "sentencepiece":
        fields = json.loads(backend.to_str())
        vocabulary = fields["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        backend = Backend.from_str(json.dumps(fields))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens([AddedToken("<|user|>", normalized=kind == "trimmed")])
    frame = [(name, backend.token_to_id(name)) for name in ("<s>", "</s>")]
    steps = [processors.TemplateProcessing("<s> $A </s>", special_tokens=frame)]
    if kind == "trimmed":
        steps.insert(0, processors.ByteLevel(trim_offsets=True))
    backend.post_processor = processors.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def small_windows(monkeypatch):
    for module in ("windows", "tokenizer"):
        monkeypatch.setattr(f"headrace.text.{module}.WINDOW_CHARACTERS", 2048)
    monkeypatch.setattr(windows, "OVERLAP_CHARACTERS", 512)


@pytest.mark.parametrize("kind", ["smollm", "threes", "trimmed", "sentencepiece"])
def test_windows_give_the_tokens_of_the_whole_text(request, tmp_path, small_windows, kind):
    folder = request.getfixturevalue(kind) if kind == "smollm" else trained(kind, tmp_path)
    ours = Tokenizer(folder)
    theirs = Backend.from_file(str(folder / "tokenizer.json"))
    for seed in range(6):
        text = sample_text(seed, 30_000)
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text).ids


def test_a_byte_that_the_vocabulary_lacks_before_a_long_run(smollm, small_windows):
    ours = Tokenizer(smollm)
    assert ours.encode("\x04") == []
    for length in range(1700, 2300, 37):
        text = "\x04" + "\x00" * length + " and so on" * 300
        assert ours.encode(text) == ours.backend.encode(text).ids


@pytest.mark.parametrize("kind", ["threes", "trimmed"])
def test_special_tokens_stay_text_across_windows(tmp_path, small_windows, kind):
    ours = Tokenizer(trained(kind, tmp_path))
    without_special_token = Backend.from_str((tmp_path / "tokenizer.json").read_text().replace("<|user|>", "<|gone|>"))
    text = "a" + "<|user|>" * 1000 + sample_text(1, 10_000)
    assert (
        ours.encode(ours.escape_special_tokens(text))
        == without_special_token.encode(text, add_special_tokens=False).ids
    )


def test_no_call_of_the_library_gets_more_than_a_window(monkeypatch):
    tokenizer = Tokenizer(TOY)
    backend = tokenizer.backend
    sizes = []

    class Watched:
        def __getattr__(self, name):
            return lambda texts, **options: sizes.append(len(texts[0])) or getattr(backend, name)(texts, **options)

    monkeypatch.setattr(tokenizer, "backend", Watched())
    assert tokenizer.encode("<" * 200_000) == backend.encode("<" * 200_000).ids
    assert max(sizes) <= windows.WINDOW_CHARACTERS


def test_a_run_that_never_lines_up_is_refused(tmp_path, small_windows, monkeypatch):
    """SentencePiece puts a space before each window, which shifts the tokens of a run of spaces to its very end."""
    monkeypatch.setattr(windows, "MAX_WINDOW_CHARACTERS", 4096)
    with pytest.raises(RequestError, match="cannot split"):
        Tokenizer(trained("sentencepiece", tmp_path)).encode(" " * 20_000)


TOKENIZER = Tokenizer(TOY)


@given(st.lists(st.sampled_from(["\ud83d", "\ude42", "🙂", "a"])).map("".join))
def test_half_an_emoji_is_replaced(text):
    whole = text.replace("\ud83d\ude42", "🙂")
    assert TOKENIZER.decode(TOKENIZER.encode(text)) == re.sub("[\ud83d\ude42]", "\ufffd", whole)
