"""Tests packed copies and disk caches that the first release wrote."""

import hashlib
import json
import logging
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import LLM, LoadError
from headrace.core.options import Options
from headrace.core.state import Format
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.ops.reference import Ops
from headrace.service.loading import Loader
from headrace.weights import packed_v1
from headrace.weights.manifest import BLOBS_FILE, MANIFEST_FILE
from headrace.weights.stores import MatrixFill
from standins import TOY
from tests.support import FLOAT32, edit_json, fingerprint, random_tokens, scored
from tests.weights.support import flip, read_manifest, store, store_version_1

EXPERTS = "model.language_model.layers.1.mlp.gate_up"
NORM = "model.language_model.layers.0.input_layernorm.weight"
EMBEDDING = "model.language_model.embed_tokens.weight"


@pytest.fixture(autouse=True)
def own_assets(tmp_path, monkeypatch):
    """Gives each test its own assets folder, because damage is recorded there."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def copy(tmp_path):
    return store_version_1(TOY, tmp_path / "packed")


def damage(copy, key, within=0, bits=1):
    flip(copy / BLOBS_FILE, read_manifest(copy)["blobs"][key][0] + within, bits)


def damage_unseen(copy):
    """Doubles or halves a norm's weight, which only a comparison with the checkpoint can find."""
    damage(copy, NORM, within=2, bits=0x80)


def reply(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.generate(random_tokens(100), scored(prompt_logprobs=None))


def reply_as_first_release(folder, cache_dir, monkeypatch):
    """Runs as the first release did, which filed state under `Loader.identity` and kept no checksums."""
    with monkeypatch.context() as patch:
        patch.setattr(Loader, "disk_identities", lambda loader, whole: (loader.identity(whole), None))
        patch.setattr(packed_v1, "_is_consistent", lambda *arguments: True)
        patch.setattr(packed_v1, "save_asset", lambda *arguments: None)
        return reply(folder, cache_dir=cache_dir)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "472b2d571dc32aaa"),
        (dict(quantization="w4a8"), "6a782e578dd93ec7"),
        (dict(tensor_parallel_size=2), "4a93dc9cf5b88dee"),
    ],
    ids=["w8a8", "w4a8", "two-ranks"],
)
def test_an_upgrade_of_the_releases_bytes_equals_a_fresh_copy(tmp_path, flags, expected):
    """The hashes are of copies that the first release wrote."""
    copy = store_version_1(TOY, tmp_path / "packed", **flags)
    manifest = json.dumps(read_manifest(copy), sort_keys=True).encode()
    assert hashlib.sha256((copy / BLOBS_FILE).read_bytes() + manifest).hexdigest()[:16] == expected
    assert store(copy, None) == copy  # The copy knows its own flags.
    fresh = store(TOY, tmp_path / "fresh", **flags)
    assert (copy / BLOBS_FILE).read_bytes() == (fresh / BLOBS_FILE).read_bytes()
    assert read_manifest(copy)["version"] == 2
    with pytest.raises(LoadError, match="already a packed copy"):
        store(copy, None)


def test_an_upgrade_cannot_change_the_formats(copy):
    with pytest.raises(LoadError, match="was packed with --quantization w8a8; another value needs its source"):
        store(copy, None, quantization="w4a8")


def test_the_identity_of_the_releases_disk_caches_has_not_changed():
    loader = Loader(TOY, Options())
    loader.arithmetic = "pinned"
    assert loader.disk_identities(loader.build_without_weights()[1])[1].hex()[:16] == "8a1ac444f51925be"


@pytest.mark.parametrize("options", [dict(quantization="w4a8"), FLOAT32], ids=str)
def test_it_gives_the_same_bits_and_is_left_unchanged(tmp_path, options):
    copy = store_version_1(TOY, tmp_path / "packed", **options)
    before = {path: path.read_bytes() for path in copy.iterdir()}
    assert fingerprint(copy, **options) == fingerprint(TOY, **options)
    assert {path: path.read_bytes() for path in copy.iterdir()} == before


@pytest.mark.parametrize("storage", [Format.INT8, Format.INT4])
@pytest.mark.parametrize("columns", [16, 96, 192, 256])
def test_the_sums_catch_any_flipped_bit_in_a_matrixs_integers(storage, columns):
    shape = MatrixShape(2, 32, columns, storage, Format.INT8)
    blob = torch.zeros(shape.bytes, dtype=torch.uint8)
    for group in range(2):
        Ops(torch.device("cpu")).pack_rows(
            Matrix.from_buffer(blob, shape), group, torch.arange(32), torch.randn(32, columns)
        )
    fill = MatrixFill(shape, None)
    assert packed_v1._is_consistent(blob, fill)
    rng = random.Random(0)
    strip_bytes = 16 * shape.row_bytes
    has_padding = storage is Format.INT4 and columns != 256  # An odd number of groups leaves half a word unused.
    for offset in rng.sample(range(shape.data_bytes), 100):
        if has_padding and offset % strip_bytes >= strip_bytes - 64 and offset % 4 >= 2:
            continue
        damaged = blob.clone()
        damaged[offset] ^= 1 << rng.randrange(8)
        assert not packed_v1._is_consistent(damaged, fill), offset


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, -3e38, 1.00775, 0.0])
def test_floats_are_checked_to_be_finite(dtype, value):
    values = torch.tensor([1.0, value, -2.0], dtype=dtype)
    assert packed_v1._is_finite(values) == values.isfinite().all()


def make_a_norm_infinite(copy):
    with (copy / BLOBS_FILE).open("r+b") as file:
        file.seek(read_manifest(copy)["blobs"][NORM][0])
        file.write(torch.tensor([torch.inf]).numpy().tobytes())


def move_a_blob(copy):
    edit_json(copy / MANIFEST_FILE, lambda fields: fields["blobs"][NORM].__setitem__(0, 64))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda copy: damage(copy, EXPERTS, 1000), f"packed.bin is damaged .{EXPERTS} fails its sums"),
        (make_a_norm_infinite, f"packed.bin is damaged .{NORM}"),
        (move_a_blob, "packed.json is damaged .its blobs overlap"),
        (lambda copy: (copy / BLOBS_FILE).write_bytes(b"short"), "packed.bin is damaged .it has 5 bytes"),
    ],
    ids=["weight", "float", "offset", "size"],
)
def test_a_damaged_one_is_neither_served_nor_upgraded_and_can_be_repaired(copy, harm, cause):
    harm(copy)
    with pytest.raises(LoadError, match=cause):
        LLM(copy)
    with pytest.raises(LoadError, match=cause):
        store(copy, None)
    assert fingerprint(store(TOY, copy)) == fingerprint(TOY)


def test_any_damage_after_the_first_start_is_caught(copy):
    fingerprint(copy)
    damage_unseen(copy)
    with pytest.raises(LoadError, match=f"the checksum of {NORM} is wrong"):
        LLM(copy)


def test_one_in_the_default_place_is_compared_with_the_checkpoint_once(toy_copy, caplog):
    caplog.set_level(logging.INFO)
    expected = fingerprint(TOY)
    place = store_version_1(toy_copy, None)
    damage_unseen(place)
    assert fingerprint(toy_copy) == expected
    assert f"{NORM} differs from the checkpoint" in caplog.text
    damage_unseen(place)  # This flips the bit back.
    caplog.clear()
    assert fingerprint(toy_copy) == fingerprint(place) == expected
    assert caplog.text.count("It is inspected once") == caplog.text.count("Using the packed copy") == 1
    assert "gone unseen" not in caplog.text


def test_the_releases_sound_cache_hits_before_and_after_packing_again(copy, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    expected = reply_as_first_release(copy, cache, monkeypatch)
    replies = [reply(copy, cache_dir=shutil.copytree(cache, tmp_path / "spare"))]
    replies.append(reply(store(TOY, copy), cache_dir=cache))
    assert all(each.cached_tokens > 60 and each.logprobs == expected.logprobs for each in replies)


def test_the_releases_poisoned_cache_misses_once_the_damage_has_been_seen(copy, tmp_path, monkeypatch):
    expected = reply(TOY)
    for within in range(0, 4096, 64):
        damage(copy, "model.language_model.layers.0.mlp.down", within, 0x40)
    assert reply_as_first_release(copy, tmp_path / "cache", monkeypatch).logprobs != expected.logprobs
    with pytest.raises(LoadError, match="damaged"):
        LLM(copy)
    assert reply(TOY, cache_dir=tmp_path / "cache") == expected


@pytest.mark.parametrize("poisoner", ["first release", "this one"])
def test_state_from_unseen_damage_misses_after_the_repair(copy, tmp_path, monkeypatch, poisoner):
    cache = tmp_path / "cache"
    expected = reply(TOY)
    damage_unseen(copy)
    if poisoner == "first release":
        poisoned = reply_as_first_release(copy, cache, monkeypatch)
    else:
        poisoned = reply(store(copy, None), cache_dir=cache)
    assert poisoned.logprobs != expected.logprobs
    store(TOY, copy)
    shutil.rmtree(tmp_path / "assets")  # As in a new container.
    assert reply(copy, cache_dir=cache) == expected
    assert reply(copy, cache_dir=cache).cached_tokens > 60


def test_a_copy_with_the_embedding_for_a_stored_head_is_passed_over_but_its_cache_is_kept(qwen, tmp_path, caplog):
    source = shutil.copytree(qwen, tmp_path / "model")
    old = store_version_1(source, tmp_path / "old")  # The first release ignored the head that is added below.
    tied = fingerprint(source)
    shard = sorted(source.glob("*.safetensors"))[0]
    tensors = load_file(shard)
    save_file(tensors | {"lm_head.weight": tensors[EMBEDDING].flip(0)}, shard)
    expected = fingerprint(source)
    place = store_version_1(source, None)
    shutil.copyfile(old / BLOBS_FILE, place / BLOBS_FILE)
    assert fingerprint(source) == expected != tied
    assert "head differs from the checkpoint" in caplog.text
    loader = Loader(source, Options())
    assert loader.disk_identities(loader.build_without_weights()[1])[1] is not None
