import hashlib
import json
import logging
import os
import random
import re
import shutil
import subprocess
import sys

import pytest
import torch
import xxhash

from headrace import LLM, LoadError, SamplingParams
from headrace.core.options import Options
from headrace.core.sizes import round_up
from headrace.service.loading import Loader
from headrace.weights import packed_writer
from headrace.weights.manifest import BLOBS_FILE, MANIFEST_FILE, Manifest
from standins import TOY
from standins.media import data_url, image_file
from tests.support import FLOAT32, edit_json, fingerprint, random_tokens, scored
from tests.weights.support import flip, read_manifest, store

EXPERTS = "model.language_model.layers.1.mlp"


@pytest.fixture
def copy(tmp_path):
    return store(TOY, tmp_path / "packed")


@pytest.mark.parametrize(
    "options", [{}, dict(quantization="none"), FLOAT32, dict(backend="torch", speculate="off")], ids=str
)
def test_a_packed_copy_gives_the_same_bits(tmp_path, options):
    assert fingerprint(store(TOY, tmp_path / "packed", **options), **options) == fingerprint(TOY, **options)


def test_a_w4a8_copy_of_qwen_gives_the_same_bits_with_its_mtp_layer(qwen_moe, tmp_path):
    options = dict(quantization="w4a8", speculate="mtp")
    assert fingerprint(store(qwen_moe, tmp_path / "packed", **options), **options) == fingerprint(qwen_moe, **options)


@pytest.mark.parametrize(("quantization", "expected"), [("w8a8", "a9e5e8eb6b388a8f"), ("w4a8", "62722604bd86f8be")])
def test_version_2_has_not_changed(tmp_path, quantization, expected):
    """Users' copies must keep opening. If this fails, raise manifest.VERSION and keep a reader for version 2."""
    copy = store(TOY, tmp_path / "packed", quantization=quantization)
    manifest = json.dumps(read_manifest(copy), sort_keys=True).encode()
    assert hashlib.sha256((copy / BLOBS_FILE).read_bytes() + manifest).hexdigest()[:16] == expected


@pytest.mark.parametrize("quantization", ["w8a8", "w4a8", "none"])
def test_each_expert_is_one_aligned_record_as_the_docs_describe_it(tmp_path, quantization):
    copy = store(TOY, tmp_path / "packed", quantization=quantization)
    data = (copy / BLOBS_FILE).read_bytes()
    table = read_manifest(copy)["experts"][EXPERTS]
    model, _ = Loader(TOY, Options(quantization=quantization)).build()
    layer = model.sublayers[3][1]
    assert len(table["offsets"]) == layer.gate_up_proj.shape.groups
    for expert, (offset, checksum) in enumerate(zip(table["offsets"], table["checksums"], strict=True)):
        arrays = [array for m in (layer.gate_up_proj, layer.down_proj) for array in (m.data, m.scales, m.sums)]
        record = b"".join(array[expert].view(torch.uint8).numpy().tobytes() for array in arrays if array is not None)
        assert offset % 4096 == 0 and len(record) == table["record_size"]
        assert data[offset : offset + round_up(len(record), 4096)] == record + bytes(-len(record) % 4096)
        assert xxhash.xxh3_128_hexdigest(record) == checksum


def test_records_may_lie_anywhere_and_be_shared(copy):
    manifest = Manifest.parse(read_manifest(copy), copy)
    table = manifest.experts[EXPERTS]
    table.offsets[0] = table.offsets[2]
    table.checksums[0] = table.checksums[2]
    (copy / MANIFEST_FILE).write_bytes(manifest.serialize())
    down = Loader(copy, Options()).build()[0].sublayers[3][1].down_proj.data
    assert torch.equal(down[0], down[2]) and not torch.equal(down[0], down[1])


def test_large_blobs_are_read_in_chunks(copy, monkeypatch):
    monkeypatch.setattr("headrace.weights.packed.READ_BYTES", 50_000)
    assert fingerprint(copy) == fingerprint(TOY)


def test_a_flipped_bit_anywhere_is_refused_with_the_file_and_the_cure(copy):
    manifest = read_manifest(copy)
    rng = random.Random(0)
    blobs = [entry[:2] for entry in manifest["blobs"].values()]
    records = [(offset, table["record_size"]) for table in manifest["experts"].values() for offset in table["offsets"]]
    places = []
    for start, size in rng.sample(blobs, 8) + rng.sample(records, 4):
        places.append((BLOBS_FILE, start + rng.choice([0, rng.randrange(size), size - 1])))
    for name in [MANIFEST_FILE] * 30 + ["config.json", "tokenizer.json", "processor_config.json"]:
        places.append((name, rng.randrange((copy / name).stat().st_size)))
    for name, offset in places:
        bit = 1 << rng.randrange(8)
        flip(copy / name, offset, bit)
        with pytest.raises(LoadError, match=f"{re.escape(str(copy / name))} .*`headrace quantize"):
            Loader(copy, Options()).build()
        flip(copy / name, offset, bit)


def test_damage_in_the_default_place_stops_the_start_and_reaches_no_cache(toy_copy, tmp_path):
    place = store(toy_copy, None)
    flip(place / BLOBS_FILE, read_manifest(place)["experts"][EXPERTS]["offsets"][1] + 9)
    with pytest.raises(LoadError, match=f"packed.bin is damaged .the checksum of expert 1 of {EXPERTS} is wrong"):
        LLM(toy_copy, cache_dir=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_nothing_that_happens_to_the_file_reaches_a_running_model(copy):
    expected = fingerprint(TOY)
    with LLM(copy) as llm:
        with (copy / BLOBS_FILE).open("r+b") as file:
            file.write(bytes(500_000))
        assert llm.generate(random_tokens(40), scored()) == expected
        os.truncate(copy / BLOBS_FILE, 0)
        assert llm.generate(random_tokens(40), scored()).logprobs == expected.logprobs


def test_a_file_that_is_cut_short_during_the_start_is_refused(copy):
    loader = Loader(copy, Options())
    source = loader.weight_store()
    os.truncate(copy / BLOBS_FILE, 500_000)
    with pytest.raises(LoadError, match="cut short while it was being read"):
        loader.build(source)


def test_a_checkpoint_that_is_replaced_during_the_start_gets_no_identity(toy_copy):
    flip(toy_copy / "model.safetensors", 2_000_000)
    loader = Loader(toy_copy, Options())
    _, layout = loader.build()
    shutil.copyfile(TOY / "model.safetensors", toy_copy / "model.safetensors")
    with pytest.raises(LoadError, match="changed while they were being loaded"):
        loader.disk_identities(layout)


def test_the_template_and_the_sampling_defaults_may_be_edited(copy):
    (copy / "chat_template.jinja").write_text("Edited: {{ messages[0].content }}")
    edit_json(copy / "generation_config.json", lambda fields: fields.update(temperature=0.5))
    assert fingerprint(copy) == fingerprint(TOY)


def test_a_copy_sees_images(copy):
    image = {"type": "image_url", "image_url": data_url(image_file("red"))}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What colour is this?"}]}]
    with LLM(copy) as llm:
        assert llm.chat(messages, SamplingParams(temperature=0)).text == "It is red."


def test_the_default_place_is_found_until_the_source_changes(toy_copy, caplog):
    caplog.set_level(logging.INFO)
    place = store(toy_copy, None)
    expected = fingerprint(TOY)
    assert fingerprint(toy_copy) == expected
    assert f"Using the packed copy in {place}" in caplog.text
    (place / BLOBS_FILE).write_bytes(b"")
    assert fingerprint(toy_copy) == expected
    assert "Loading the checkpoint itself" in caplog.text
    store(toy_copy, None)
    caplog.clear()
    (toy_copy / "model.safetensors").touch()
    assert fingerprint(toy_copy) == expected
    assert "Using the packed copy" not in caplog.text


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda copy: (copy / BLOBS_FILE).write_bytes(b"short"), "packed.bin is damaged .it has 5 bytes"),
        (lambda copy: (copy / BLOBS_FILE).unlink(), "damaged"),
        (lambda copy: edit_json(copy / MANIFEST_FILE, lambda m: m.update(version=3)), "version 3"),
        (lambda copy: edit_json(copy / MANIFEST_FILE, lambda m: m["blobs"].pop("head")), "checksum is wrong"),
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
from headrace.weights import packed_writer

packed_writer.sync = lambda *arguments: os._exit(9)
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

    monkeypatch.setattr(packed_writer, "sync", fail)
    with pytest.raises(LoadError, match="No space left"):
        store(TOY, tmp_path / "packed")
    assert list(tmp_path.iterdir()) == []


def test_other_files_are_never_overwritten(copy, toy_copy):
    (copy / "notes.txt").write_text("mine")
    for out in (copy, toy_copy, copy / "notes.txt"):
        with pytest.raises(LoadError, match="something other than a packed copy"):
            store(toy_copy, out)
    assert (copy / "notes.txt").read_text() == "mine"
