"""The generator of the `full` stand-in, at a tiny size."""

import json
import statistics
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from headrace import LLM
from headrace.core.errors import LoadError
from headrace.weights.manifest import BLOBS_FILE, MANIFEST_FILE, is_packed
from standins import TOY
from standins.full import NUM_BANKS, generate_packed
from standins.generate import SIZES
from tests.support import fingerprint, scored

VOCAB_SIZE = 2048
SIZE = SIZES["tiny"] | dict(text=SIZES["tiny"]["text"] | dict(vocab_size=VOCAB_SIZE))


def generate(out):
    return generate_packed(SIZE, out, tokenizer_file=TOY / "tokenizer.json")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("packed"))


def test_distant_layers_share_records_and_no_two_records_are_equal(packed):
    tables = list(json.loads((packed / MANIFEST_FILE).read_text())["experts"].values())
    assert len(tables) == 8  # Seven decoder layers and the MTP layer have experts.
    for table, later_table in zip(tables, tables[NUM_BANKS:], strict=False):
        assert sorted(table["offsets"]) == sorted(later_table["offsets"])
        assert table["offsets"] != later_table["offsets"]
    checksums = {checksum for table in tables for checksum in table["checksums"]}
    assert len(checksums) == NUM_BANKS * 9  # A layer has eight routed experts and a shared one.


def test_native_kernels_agree_with_the_reference(packed):
    """Only the native kernels use the channels' sums, so they disagree if those are wrong."""
    native = fingerprint(packed, quantization="w4a8", backend="native")
    reference = fingerprint(packed, quantization="w4a8", backend="torch")
    pairs = zip(native.prompt_logprobs, reference.prompt_logprobs, strict=True)
    # Rounding can change a token's experts, which gives a few tokens large errors. The median is about 0.03.
    assert statistics.median(abs(first.logprob - second.logprob) for first, second in pairs) < 0.1


def test_it_chats_in_a_vocabulary_of_the_configured_size(packed):
    assert json.loads((packed / "config.json").read_text())["text_config"]["vocab_size"] == VOCAB_SIZE
    assert Tokenizer.from_file(str(packed / "tokenizer.json")).decode([1500]) == " word1500"
    with LLM(packed, quantization="w4a8") as llm:
        assert llm.chat([{"role": "user", "content": "Hello"}], scored()).parts[0].text


def test_the_same_seed_gives_the_same_bytes(packed, tmp_path):
    assert (generate(tmp_path) / BLOBS_FILE).read_bytes() == (packed / BLOBS_FILE).read_bytes()


def test_a_disk_that_is_too_small_is_refused_before_writing(packed, tmp_path, monkeypatch):
    free = (packed / BLOBS_FILE).stat().st_size // 2
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free))
    with pytest.raises(LoadError, match="the stand-in needs"):
        generate(tmp_path)
    assert not (tmp_path / BLOBS_FILE).exists()
    assert not is_packed(tmp_path)
