"""Tokenizers that are derived from GGUF metadata. The oracles are the originals, transformers and SentencePiece."""

import io
import json
import random
import re
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
from gguf import GGUFWriter, TokenType
from llguidance import LLTokenizer
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, trainers
from transformers import GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from benchmarks.gguf_tokenizer import FRAGMENTS
from headrace import LoadError
from headrace.service.defaults import GenerationDefaults
from headrace.text.gguf import tokenizer_files
from headrace.text.gguf.byte_level import PRE_TOKENIZERS
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from headrace.weights.gguf.container import GgufFile
from standins import TOY


def random_texts(count, seed=0, fragments=FRAGMENTS):
    source = random.Random(seed)
    return ["".join(source.choices(fragments, k=source.randrange(1, 20))) for _ in range(count)]


def prefixed(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def derive(metadata, folder):
    for name, text in tokenizer_files(metadata).items():
        (folder / name).write_text(text, encoding="utf-8")
    return Tokenizer(folder)


def append_tokens(metadata, types_by_token):
    return metadata | prefixed(
        tokens=[*metadata["tokenizer.ggml.tokens"], *types_by_token],
        token_type=[*metadata["tokenizer.ggml.token_type"], *map(int, types_by_token.values())],
    )


def byte_level_metadata(fields, pre):
    vocabulary = fields["model"]["vocab"]
    return prefixed(
        model="gpt2",
        pre=pre,
        tokens=sorted(vocabulary, key=vocabulary.get),
        token_type=[1] * len(vocabulary),
        merges=[" ".join(pair) for pair in fields["model"]["merges"]],
    )


def toy_metadata():
    """The toy as llama.cpp's converter writes it: each token like <|this|> is a control token, and padding follows."""
    fields = json.loads((TOY / "tokenizer.json").read_text())
    added = {
        token["content"]: TokenType.CONTROL if token["special"] or "|" in token["content"] else TokenType.USER_DEFINED
        for token in fields["added_tokens"]
    }
    metadata = append_tokens(byte_level_metadata(fields, "smollm"), added | {"[PAD511]": TokenType.UNUSED})
    return metadata | {
        "general.architecture": "glm5-next",
        "general.sampling.temp": 1.0,
        "general.sampling.top_p": 0.949999988079071,
        "tokenizer.chat_template": (TOY / "chat_template.jinja").read_text(),
        "tokenizer.ggml.bos_token_id": 489,
        "tokenizer.ggml.eos_token_id": 488,
    }


@cache
def unsplit_bpe():
    """A BPE that was trained without splitting words. Its merges cross every boundary, so a wrong split shows."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(random_texts(1000, seed=1), trainer)
    return json.loads(backend.to_str())


@cache
def trained_sentencepiece():
    """Returns a model with Llama 2's settings, and its metadata."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(re.__file__).read_text().splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(processor.vocab_size())
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    types += [TokenType.BYTE if processor.is_byte(id) else TokenType.NORMAL for id in ids[3:]]
    return processor, prefixed(
        model="llama",
        tokens=[processor.id_to_piece(id) for id in ids],
        token_type=list(map(int, types)),
        scores=[processor.get_score(id) for id in ids],
    )


def test_the_toy_has_its_original_tokens_template_and_defaults(tmp_path):
    derived = derive(toy_metadata(), tmp_path)
    original = Tokenizer(TOY)
    tags = ("<think>", "</think>", "<tool_call>", "<|user|>", "[gMASK]", "<|image|>", "[PAD511]", " colour")
    for text in random_texts(200, fragments=FRAGMENTS + tags * 3):
        assert derived.encode(text, add_special_tokens=True) == original.encode(text, add_special_tokens=True)
        as_text = derived.encode(derived.escape_special_tokens(text))
        assert as_text == original.encode(original.escape_special_tokens(text))
    assert derived.special_token_ids == original.special_token_ids
    assert [derived.token_bytes(id) for id in range(512)] == [original.token_bytes(id) for id in range(512)]
    assert ChatTemplate(tmp_path).source == ChatTemplate(TOY).source
    assert GenerationDefaults.read(tmp_path) == GenerationDefaults.read(TOY)


@pytest.mark.parametrize(
    ("pre", "architecture", "original_class"),
    [
        ("gpt-2", "llama", GPT2Tokenizer),
        ("refact", "granitemoe", GPT2Tokenizer),
        ("qwen2", "llama", Qwen2Tokenizer),
        ("qwen35", "qwen35", Qwen3_5Tokenizer),
    ],
)
def test_ids_equal_those_of_the_tokenizer_in_transformers(pre, architecture, original_class, tmp_path):
    model = unsplit_bpe()["model"]
    original = original_class(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])
    derived = derive(byte_level_metadata(unsplit_bpe(), pre) | {"general.architecture": architecture}, tmp_path)
    texts = random_texts(300)
    assert [derived.encode(text) for text in texts] == original(texts, add_special_tokens=False).input_ids


@pytest.mark.parametrize("pre", ["llama-bpe", "glm4"])
def test_ids_equal_those_of_a_converted_tiktoken_vocabulary(pre, tmp_path):
    model = unsplit_bpe()["model"]
    converter = TikTokenConverter(extra_special_tokens=[])
    converter.extract_vocab_merges_from_model = lambda _: (model["vocab"], [tuple(pair) for pair in model["merges"]])
    original = converter.converted()
    derived = derive(byte_level_metadata(unsplit_bpe(), pre), tmp_path)
    for text in random_texts(300):
        assert derived.encode(text) == original.encode(text).ids


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_every_pre_tokenizer_keeps_all_of_the_text(pre, tmp_path):
    derived = derive(toy_metadata() | prefixed(pre=pre) | {"tokenizer.ggml.normalizer.nfc": False}, tmp_path)
    text = "".join(FRAGMENTS)
    assert derived.decode(derived.encode(text)) == text


def test_a_whole_word_needs_no_merges_but_a_special_token_in_a_message_stays_text(tmp_path):
    metadata = byte_level_metadata(unsplit_bpe(), "glm4")
    first = len(metadata["tokenizer.ggml.tokens"])
    metadata = append_tokens(metadata, {"Ġunmerged": TokenType.NORMAL, "/nothink": TokenType.CONTROL})
    derived = derive(metadata, tmp_path)
    assert derived.encode(" unmerged/nothink") == [first, first + 1]
    as_text = derived.encode(derived.escape_special_tokens("/nothink"))
    assert first + 1 not in as_text
    assert derived.decode(as_text) == "/nothink"
    assert first not in derive(metadata | prefixed(pre="chatglm-bpe"), tmp_path).encode(" unmerged")


@pytest.mark.parametrize("pre", ["smollm", "glm4"])
def test_tokens_after_padding_keep_their_ids_also_in_grammars(pre, tmp_path):
    more = {"[PAD512]": TokenType.USER_DEFINED, "": TokenType.NORMAL, "a": TokenType.UNUSED, "<x>": TokenType.CONTROL}
    more |= {"Ġlast": TokenType.NORMAL, "<y>": TokenType.CONTROL, "[PAD518]": TokenType.UNUSED}
    derived = derive(append_tokens(toy_metadata() | prefixed(pre=pre), more), tmp_path)
    assert derived.encode("<x><y>") == [515, 517]
    assert derived.decode(range(515, 520)) == "<x> last<y>"
    assert max(derived.encode("a[PAD512][PAD514]")) < 488
    grammar_vocabulary = LLTokenizer(derived.source, n_vocab=520, eos_token=488)
    assert grammar_vocabulary.decode_bytes([516]) == b" last"
    assert grammar_vocabulary.is_special_token(517)


@pytest.mark.parametrize("has_scores", [True, False])
def test_ids_equal_those_of_sentencepiece(has_scores, tmp_path):
    processor, metadata = trained_sentencepiece()
    if not has_scores:
        metadata = metadata | prefixed(scores=[-1000.0] * processor.vocab_size())
    derived = derive(metadata, tmp_path)
    code = Path(json.__file__).read_text()
    for text in [*random_texts(100), *code.splitlines()]:
        assert derived.encode(text, add_special_tokens=True) == processor.encode(text, add_bos=True)
    assert derived.decode(derived.encode(code + "🙂")) == f" {code}🙂"
    assert LLTokenizer(derived.source, eos_token=2).decode_bytes(derived.encode("a 🙂")) == " a 🙂".encode()


def test_sentencepiece_merges_the_leftmost_of_pairs_with_equal_scores(tmp_path):
    tokens = ["▁" * length for length in (2, 3, 1)]
    metadata = prefixed(model="llama", tokens=tokens, token_type=[1] * 3, scores=[-1e9, -1e9, 0.0])
    derived = derive(metadata | prefixed(add_space_prefix=False), tmp_path)
    assert derived.encode(" " * 6) == [1, 1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, " a</s> b"),
        (prefixed(add_space_prefix=False), "a</s>b"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, " a</s>b"),
    ],
)
def test_sentencepiece_adds_spaces_where_the_file_says(settings, expected, tmp_path):
    derived = derive(trained_sentencepiece()[1] | settings, tmp_path)
    assert derived.decode(derived.encode("a</s>b")) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (prefixed(pre="llama-bpe"), "[gMASK]a"),
        (prefixed(pre="llama-bpe", add_bos_token=False), "a"),
        (prefixed(add_bos_token=True, add_eos_token=True), "[gMASK]a<|endoftext|>"),
    ],
)
def test_bos_and_eos_are_added_where_the_file_or_its_family_says(settings, expected, tmp_path):
    derived = derive(toy_metadata() | settings, tmp_path)
    assert derived.decode(derived.encode("a", add_special_tokens=True)) == expected
    assert derived.decode(derived.encode("a")) == "a"


def test_end_tokens_are_found_by_role_and_by_name():
    metadata = append_tokens(toy_metadata(), {"</s>": TokenType.NORMAL, "<|eot_id|>": TokenType.CONTROL})
    metadata |= {"general.architecture": "llama"} | prefixed(eot_token_id=7, eom_token_id=8, padding_token_id=9)
    assert json.loads(tokenizer_files(metadata)["generation_config.json"])["eos_token_id"] == [7, 8, 488, 513]


def test_sampling_defaults_and_named_templates_are_kept(tmp_path):
    sampling = {"top_k": 20, "min_p": 0.05000000074505806, "penalty_repeat": 1.100000023841858, "mirostat": 2}
    metadata = toy_metadata() | {f"general.sampling.{name}": value for name, value in sampling.items()}
    metadata |= {"tokenizer.chat_template": "{{ bos_token }}plain", "tokenizer.chat_template.tool_use": "tools"}
    derive(metadata, tmp_path)
    defaults = GenerationDefaults.read(tmp_path)
    assert (defaults.top_k, defaults.min_p, defaults.repetition_penalty) == (20, 0.05, 1.1)
    assert ChatTemplate(tmp_path).render([{"role": "user", "content": "?"}], {}) == "[gMASK]plain"
    listed = json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"]
    assert {"name": "tool_use", "template": "tools"} in listed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (prefixed(model=None), "ggml.model is missing"),
        (prefixed(model="bert"), "ggml.model is 'bert'"),
        (prefixed(pre="falcon"), "ggml.pre is 'falcon'"),
        (prefixed(pre=None), "ggml.pre does not say"),
        (prefixed(pre=["smollm"]), "ggml.pre must be UTF-8 text"),
        (prefixed(tokens="abc"), "ggml.tokens must be an array"),
        (prefixed(tokens=["a", 1]), "ggml.tokens[1] must be UTF-8 text"),
        (prefixed(tokens=[], token_type=[]), "ggml.tokens has no tokens"),
        (prefixed(tokens=["a", "a"], token_type=[1, 4]), "ggml.tokens has 'a' twice"),
        (prefixed(token_type=[1]), "ggml.token_type has 1 entries for 512 tokens"),
        (prefixed(token_type=[9] * 512), "ggml.token_type has the unknown type 9"),
        (prefixed(merges=None), "ggml.merges is missing"),
        (prefixed(merges=["q z"]), "ggml.merges[0] is 'q z', and there is no token 'qz'"),
        (prefixed(merges=["a"]), "ggml.merges[0] is 'a'"),
        (prefixed(eos_token_id=512), "ggml.eos_token_id is 512"),
        (prefixed(eot_token_id=True), "ggml.eot_token_id must be an integer"),
        (prefixed(add_bos_token=True, bos_token_id=None), "ggml.bos_token_id is missing"),
        (prefixed(model="llama"), "ggml.scores is missing"),
        (prefixed(model="llama", scores=[float("nan")] * 512), "ggml.scores[0] must be a number"),
        (prefixed(model="llama", tokens=["a" * 10**6, *map(str, range(511))], scores=[0.0] * 512), "tokens[0] has"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase is set"),
        ({"tokenizer.chat_template": 3}, "tokenizer.chat_template must be UTF-8 text"),
        ({"general.sampling.top_p": 1.5}, "general.sampling.top_p is out of range"),
        ({"general.sampling.top_k": "many"}, "general.sampling.top_k must be an integer"),
    ],
)
def test_malformed_metadata_is_refused_by_key(changes, message):
    with pytest.raises(LoadError, match=re.escape(message)):
        tokenizer_files(toy_metadata() | changes)


def test_a_token_that_is_not_utf8_is_refused(tmp_path):
    writer = GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([b"a", b"b\xff"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(LoadError, match=re.escape("tokenizer.ggml.tokens[1] must be UTF-8 text")):
        tokenizer_files(GgufFile.open(tmp_path / "model.gguf").metadata)
