import hashlib
import json
import logging
import subprocess
import sys

import pytest

from headrace import LLM, LoadError, SamplingParams
from headrace.core.options import Options
from headrace.service.loading import Loader
from headrace.weights import packed
from standins import TOY
from standins.media import data_url, picture_file
from tests.support import FLOAT32, edit_json, fingerprint


def store(source, out, **options):
    return Loader(source, Options(**options)).store_packed(out)


@pytest.fixture
def copy(tmp_path):
    return store(TOY, tmp_path / "packed")


@pytest.mark.parametrize(
    "options", [{}, dict(quantization="none"), FLOAT32, dict(backend="torch", speculate="off")], ids=str
)
def test_a_packed_copy_gives_the_same_bits(tmp_path, options):
    assert fingerprint(store(TOY, tmp_path / "packed", **options), **options) == fingerprint(TOY, **options)


def test_so_does_one_of_qwen_in_four_bits_with_its_draft_layer(qwen_moe, tmp_path):
    options = dict(quantization="w4a8", speculate="mtp")
    assert fingerprint(store(qwen_moe, tmp_path / "packed", **options), **options) == fingerprint(qwen_moe, **options)


@pytest.mark.parametrize(("quantization", "wanted"), [("w8a8", "d3c4d75e2b55fcff"), ("w4a8", "e41d93845e10c9b5")])
def test_version_1_has_not_changed(tmp_path, quantization, wanted):
    """Users' copies must keep opening. If this fails, raise packed.VERSION and keep a reader for version 1."""
    copy = store(TOY, tmp_path / "packed", quantization=quantization)
    manifest = json.loads((copy / packed.MANIFEST_FILE).read_text())
    data, digest = (copy / packed.BLOBS_FILE).read_bytes(), hashlib.sha256()
    for key, (offset, size) in sorted(manifest["blobs"].items()):
        digest.update(key.encode() + data[offset : offset + size])
    assert (manifest["version"], digest.hexdigest()[:16]) == (1, wanted)


def test_a_copy_sees_pictures(copy):
    picture = {"type": "image_url", "image_url": data_url(picture_file("red"))}
    messages = [{"role": "user", "content": [picture, {"type": "text", "text": "What colour is this?"}]}]
    with LLM(copy) as llm:
        assert llm.chat(messages, SamplingParams(temperature=0)).text == "It is red."


def test_the_default_place_is_found_until_the_source_changes(toy_copy, caplog):
    caplog.set_level(logging.INFO)
    place, wanted = store(toy_copy, None), fingerprint(TOY)
    assert fingerprint(toy_copy) == wanted
    assert f"Using the packed copy in {place}" in caplog.text
    (place / packed.BLOBS_FILE).write_bytes(b"")
    assert fingerprint(toy_copy) == wanted
    assert "Loading the checkpoint itself" in caplog.text
    caplog.clear()
    store(toy_copy, None)
    (toy_copy / "model.safetensors").touch()
    assert fingerprint(toy_copy) == wanted
    assert "packed copy" not in caplog.text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda copy: (copy / packed.BLOBS_FILE).write_bytes(b"short"), "damaged .packed.bin has 5 bytes"),
        (lambda copy: (copy / packed.BLOBS_FILE).unlink(), "damaged"),
        (lambda copy: edit_json(copy / packed.MANIFEST_FILE, lambda m: m.update(version=2)), "version 2"),
        (lambda copy: edit_json(copy / packed.MANIFEST_FILE, lambda m: m["blobs"].pop("head")), "head is not what"),
        (lambda copy: edit_json(copy / "config.json", lambda c: c["text_config"].update(vocab_size=528)), "damaged"),
    ],
)
def test_a_damaged_copy_is_refused(copy, damage, cause):
    damage(copy)
    with pytest.raises(LoadError, match=cause):
        LLM(copy)


def test_a_copy_is_served_only_in_its_own_formats(copy):
    with pytest.raises(LoadError, match="was packed with --quantization w8a8"):
        LLM(copy, quantization="none")


KILLED_WHILE_WRITING = """
import os, sys
from pathlib import Path
from headrace.core.options import Options
from headrace.service.loading import Loader
from headrace.weights import packed

packed._sync = lambda *arguments: os._exit(9)
Loader(sys.argv[1], Options(quantization="none")).store_packed(Path(sys.argv[2]))
"""


def test_a_killed_writer_leaves_the_old_copy_whole_and_the_next_clears_up(copy):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, TOY, copy]).returncode == 9
    assert fingerprint(copy) == fingerprint(TOY)
    store(TOY, copy, quantization="none")
    assert list(copy.parent.iterdir()) == [copy]
    assert fingerprint(copy, quantization="none") == fingerprint(TOY, quantization="none")


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(packed, "_sync", fail)
    with pytest.raises(LoadError, match="No space left"):
        store(TOY, tmp_path / "packed")
    assert list(tmp_path.iterdir()) == []


def test_other_files_are_never_overwritten(copy, toy_copy):
    (copy / "notes.txt").write_text("mine")
    for out in (copy, toy_copy, copy / "notes.txt"):
        with pytest.raises(LoadError, match="something other than a packed copy"):
            store(toy_copy, out)
    assert (copy / "notes.txt").read_text() == "mine"
