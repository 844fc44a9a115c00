import errno
import json
import logging
import random
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import xxhash
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from headrace import LoadError
from headrace.core.options import Options
from headrace.service.loading import Loader
from headrace.weights import hub_packing
from headrace.weights.default_place import list_copies, remove_copy
from headrace.weights.packed_writer import Staging, disk_bytes
from headrace.weights.packing_plan import Piece
from headrace.weights.shards import INDEX_FILE
from headrace.weights.xxh3 import ResumableXxh3
from standins import TOY
from tests.api.support import eventually
from tests.support import edit_json
from tests.weights.support import flip, read_manifest, store, store_version_1

NAME = "org/model"
SHARDS = [f"model-{index:05}-of-00008.safetensors" for index in range(1, 9)]


def reshard(source, out, shuffle=False):
    """Cuts a checkpoint into shards of about one size, in the order of the tensors' names or in a random one."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
    names = sorted(tensors)
    if shuffle:
        random.Random(0).shuffle(names)
    total = sum(tensor.nbytes for tensor in tensors.values())
    weight_map = {}
    done = 0
    for name in names:
        weight_map[name] = SHARDS[done * len(SHARDS) // total]
        done += tensors[name].nbytes
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in names if weight_map[name] == shard}, out / shard)
    (out / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    return out


def contents(folder):
    return {path.name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return reshard(TOY, tmp_path_factory.mktemp("sharded") / "model")


@pytest.fixture(scope="module")
def expected(sharded):
    return contents(store(sharded, sharded.with_name("packed")))


@pytest.fixture
def hub(hub, sharded):
    hub.commit(sharded)
    return hub


def test_the_resumable_hash_equals_the_librarys_however_it_is_cut_and_saved():
    rng = random.Random(0)
    edges = [base + step for base in (1, 240, 1024, 1088, 2048, 5120) for step in (-1, 0, 1)]
    for length in edges + [rng.randrange(20_000) for _ in range(60)]:
        data = rng.choice([rng.randbytes(length), b"\xff" * length])
        cuts = sorted([0, length, *(min(length, rng.choice([1024, rng.randrange(length + 1)])) for _ in range(4))])
        state = ResumableXxh3()
        for start, end in pairwise(cuts):
            state.update(data[start:end])
            state = ResumableXxh3.model_validate_json(state.model_dump_json())
        assert state.hexdigest() == xxhash.xxh3_128_hexdigest(data), length


def test_each_shard_is_fetched_once_and_two_at_most_are_held(hub, expected, assets, monkeypatch):
    """Packing a shard waits here for the next one's download, so this would time out if they did not overlap."""
    fetched = {name: threading.Event() for name in SHARDS}
    held = []
    fetch = hub_packing.HubShards.fetch
    save_journal = hub_packing.HubPacker._save_journal

    def fetch_and_tell(self, name, folder):
        path = fetch(self, name, folder)
        fetched[name].set()
        return path

    def measure_and_save(self):
        num_packed = self._journal.num_packed_shards
        assert num_packed in (0, len(SHARDS)) or fetched[SHARDS[num_packed]].wait(10)
        held.append(disk_bytes(self._staging.work) - disk_bytes(self._staging.new))
        save_journal(self)

    monkeypatch.setattr(hub_packing.HubShards, "fetch", fetch_and_tell)
    monkeypatch.setattr(hub_packing.HubPacker, "_save_journal", measure_and_save)
    place = store(NAME, None)
    assert contents(place) == expected
    assert hub.downloads == dict.fromkeys(SHARDS, 1)
    assert 2 < max(held) / ((TOY / "model.safetensors").stat().st_size / len(SHARDS)) < 3
    assert list(place.parent.iterdir()) == [place]
    assert not list(assets.parent.parent.glob("hub/**/*.safetensors"))


def test_fp8_tensors_and_scales_in_any_shards_are_fetched_once_for_two_ranks(hub, toy_copy, tmp_path):
    tensors = load_file(TOY / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[f"{name}_scale"] = 0.5 + torch.rand(len(tensors[name]), 1)
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors, toy_copy / "model.safetensors")
    source = reshard(toy_copy, tmp_path / "shuffled", shuffle=True)
    hub.commit(source)
    flags = dict(tensor_parallel_size=2)
    assert contents(store(NAME, None, **flags)) == contents(store(source, tmp_path / "local", **flags))
    assert hub.downloads == dict.fromkeys(SHARDS, 1)


def test_shards_in_the_hubs_cache_are_used_and_kept(hub, expected, caplog):
    cached = hf_hub_download(NAME, SHARDS[2])
    assert contents(store(NAME, None)) == expected
    assert hub.downloads == dict.fromkeys(SHARDS, 1)
    assert load_file(cached)
    Loader(NAME, Options(quantization="w4a8")).rank_sizes()
    assert "To use the packed copy that you have, give --quantization w8a8" in caplog.text


def test_a_killed_run_resumes_and_gives_the_same_bytes(hub, expected):
    def kill_at_the_fifth(name, content):
        if name == SHARDS[4]:
            process.kill()

    hub.on_download = kill_at_the_fifth
    process = subprocess.Popen([sys.executable, "-m", "headrace", "quantize", NAME])
    assert process.wait() == -signal.SIGKILL
    (unfinished,) = list_copies()
    assert (unfinished.model, unfinished.is_finished) == (NAME, False)
    assert contents(store(NAME, None)) == expected
    assert hub.downloads == dict.fromkeys(SHARDS, 1) | {SHARDS[4]: 2}


def test_runs_that_are_stopped_again_and_again_still_finish(hub, tmp_path, monkeypatch):
    source = reshard(TOY, tmp_path / "shuffled", shuffle=True)
    hub.commit(source)
    local = contents(store(source, tmp_path / "local"))
    write = Piece.write
    calls = iter(range(1000))

    def write_until_the_disk_is_full(*arguments):
        write(*arguments)
        if next(calls) in (3, 25, 70):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Piece, "write", write_until_the_disk_is_full)
    for _ in range(3):
        with pytest.raises(LoadError, match="No space left"):
            store(NAME, None)
        (source / "chat_template.jinja").write_text("A new commit does not restart the download.")
        hub.commit(source)
    assert contents(store(NAME, None)) | {"chat_template.jinja": local["chat_template.jinja"]} == local
    assert hub.downloads == dict.fromkeys(SHARDS, 1)


def test_a_lost_connection_is_retried_and_a_corrupt_shard_is_never_packed(hub, expected, monkeypatch):
    def spoil(name, content):
        return {SHARDS[1]: content[:1000], SHARDS[3]: content[:-1] + bytes([content[-1] ^ 1])}.get(name)

    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 500)
    hub.on_download = spoil
    with pytest.raises(LoadError, match=f"{SHARDS[3]} of {NAME} was corrupt"):
        store(NAME, None)
    hub.on_download = lambda name, content: None
    assert contents(store(NAME, None)) == expected
    assert hub.downloads == dict.fromkeys(SHARDS, 1) | {SHARDS[3]: 3}


def interrupted_run(hub, out):
    hub.on_download = lambda name, content: bytes(len(content)) if name == SHARDS[2] else None
    with pytest.raises(LoadError, match="corrupt"):
        store(NAME, out)
    hub.on_download = lambda name, content: None


def test_ctrl_c_stops_a_stalled_download_and_the_run_resumes(hub, expected):
    released = threading.Event()

    def interrupt_at_the_third(name, content):
        if name == SHARDS[2] and not released.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            released.wait()

    hub.on_download = interrupt_at_the_third
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    with pytest.raises(KeyboardInterrupt):
        store(NAME, None)
    signal.signal(signal.SIGINT, previous_handler)
    released.set()
    assert contents(store(NAME, None)) == expected
    assert hub.downloads == dict.fromkeys(SHARDS, 1) | {SHARDS[2]: 2}


def test_work_that_cannot_be_trusted_is_started_again(hub, sharded, tmp_path):
    staging = Staging(tmp_path / "out")
    interrupted_run(hub, staging.out)
    staging.blobs.write_bytes(b"")
    assert contents(store(NAME, staging.out)) == contents(store(sharded, tmp_path / "local"))
    assert hub.downloads[SHARDS[0]] == 2


def test_work_that_was_begun_with_other_flags_is_kept(hub, tmp_path):
    interrupted_run(hub, tmp_path / "out")
    with pytest.raises(LoadError, match="holds 2 shards of a copy that was begun with other flags"):
        store(NAME, tmp_path / "out", dtype="float32")
    store(NAME, tmp_path / "out")
    assert hub.downloads[SHARDS[0]] == 1


def test_an_unfinished_copy_can_be_removed(hub, assets):
    interrupted_run(hub, None)
    remove_copy(list_copies()[0].path.name)
    assert list((assets / "packed").iterdir()) == []


def test_a_wrong_checkpoint_or_too_little_space_is_refused_before_any_download(hub, sharded, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=3_500_000))
        with pytest.raises(LoadError, match=r"needs 2.8 MB, and 1.\d MB more for shards .* has 3.5 MB"):
            store(NAME, None)
    source = shutil.copytree(sharded, tmp_path / "wrong")
    save_file(load_file(source / SHARDS[-1]) | {"extra": torch.zeros(1)}, source / SHARDS[-1])
    hub.commit(source)
    with pytest.raises(LoadError, match="1 surplus tensor"):
        store(NAME, None)
    assert not hub.downloads and not list_copies()


def test_starts_that_need_one_copy_share_it_and_download_nothing_else(hub, expected, caplog):
    def start(_):
        loader = Loader(NAME, Options())
        loader.rank_sizes()
        return loader.require_packed_copy().manifest.source

    def hold_until_another_start_waits(name, content):
        eventually(lambda: "Waiting for another process" in caplog.text)

    caplog.set_level(logging.INFO)
    hub.on_download = hold_until_another_start_waits
    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(start, range(3)))) == 1
    assert contents(list_copies()[0].path) == expected
    assert hub.downloads == dict.fromkeys(SHARDS, 1)
    assert "Waiting for another process" in caplog.text


def test_a_model_without_a_copy_is_downloaded_when_it_is_loaded(hub):
    loader = Loader(NAME, Options())
    loader.build_without_weights()
    assert not hub.downloads
    loader.build()
    assert hub.downloads == dict.fromkeys(SHARDS, 1)


@pytest.mark.parametrize("has_note", [True, False], ids=["this release", "an earlier one"])
def test_the_copy_is_found_offline_and_after_commits_that_keep_the_weights(
    hub, sharded, tmp_path, assets, monkeypatch, has_note
):
    place = store(NAME, None)
    hub.downloads.clear()
    if not has_note:
        shutil.rmtree(assets / "notes")
        shutil.rmtree(assets / "listings")
    source = shutil.copytree(sharded, tmp_path / "edited")
    edit_json(source / "generation_config.json", lambda fields: fields.update(temperature=0.5))
    hub.commit(source)
    for is_offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        Loader(NAME, Options()).build()
        assert store(NAME, None) == place
    assert not hub.downloads

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    flip(source / SHARDS[0], 100_000)
    hub.commit(source)
    assert Loader(NAME, Options()).require_packed_copy().manifest.source != read_manifest(place)["source"]


def test_a_copy_of_version_1_is_upgraded_without_a_download(hub, sharded, expected):
    place = store_version_1(sharded, Loader(NAME, Options()).folder.asset("packed", "w8a8 bfloat16"))
    assert Loader(NAME, Options()).require_packed_copy().manifest.version == 2
    assert contents(place)["packed.bin"] == expected["packed.bin"]
    assert not hub.downloads
