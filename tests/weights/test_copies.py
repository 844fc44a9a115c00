import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from headrace import LLM, LoadError, SamplingParams
from headrace.cli.main import app
from headrace.core.options import Options
from headrace.feedback.target import Target
from headrace.service.loading import Loader
from headrace.weights.manifest import BLOBS_FILE
from headrace.weights.packed_writer import writer_lock
from standins import TOY
from tests.support import edit_json
from tests.weights.support import flip, store, store_version_1

pytestmark = pytest.mark.usefixtures("assets")
FLAGS = dict(quantization="w4a8", dtype="float32", tensor_parallel_size=2)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def finds_a_copy(model):
    return Loader(model, Options())._packed_copy is not None


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    return store(TOY, tmp_path_factory.mktemp("unusual") / "packed", **FLAGS)


def test_a_packed_folder_supplies_the_flags_that_were_not_given(unusual):
    options = Loader(unusual, Options(max_num_seqs=3)).options
    assert options.model_dump(include={*FLAGS, "max_num_seqs"}) == FLAGS | dict(max_num_seqs=3)
    with pytest.raises(LoadError, match="was packed with --quantization w4a8"):
        LLM(unusual, quantization="w8a8")
    with pytest.raises(LoadError, match="was packed with --tensor-parallel-size 2"):
        LLM(unusual, tensor_parallel_size=1)


@pytest.mark.parametrize("command", ["serve", "chat", "check", "trace", "bench", "plan"])
def test_every_command_takes_a_packed_folders_flags(unusual, command, monkeypatch):
    """Each command gives its options to `require_for` or to `Target` before it does anything else."""

    def stop(*arguments, **keywords):
        raise LoadError(next(each for each in arguments if isinstance(each, Options)).model_dump(include=set(FLAGS)))

    for name in ("main.require_for", "instruments.Target"):
        monkeypatch.setattr(f"headrace.cli.{name}", stop)
    for arguments, changed in [(["--layer-split"], {}), (["--dtype", "bfloat16"], dict(dtype="bfloat16"))]:
        with pytest.raises(LoadError) as stopped:
            run(command, unusual, *arguments)
        assert stopped.value.args[0] == FLAGS | changed


def test_a_variant_of_a_packed_folder_is_started_with_the_flags_that_it_claims(unusual):
    target = Target(str(TOY)).with_settings({"model": unusual})
    assert target.options.quantization == "w4a8" and target.flags == []
    assert target.with_settings({"quantization": "w8a8"}).flags == ["--quantization", "w8a8"]


def test_an_edited_template_takes_effect_and_keeps_the_copy(toy_copy):
    place = store(toy_copy, None)
    (toy_copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    edit_json(toy_copy / "generation_config.json", lambda fields: fields.update(temperature=0.5))
    assert finds_a_copy(toy_copy)
    with LLM(toy_copy) as llm:
        params = SamplingParams(max_tokens=1)
        chat = llm.chat([{"role": "user", "content": "Hello"}], params)
        assert chat.prompt_token_ids == llm.generate("Hello", params).prompt_token_ids
    assert store(toy_copy, None) == place
    assert Loader(toy_copy, Options(quantization="w4a8"))._packed_copy is None
    edit_json(toy_copy / "config.json", lambda fields: fields["text_config"].update(rms_norm_eps=1e-4))
    assert not finds_a_copy(toy_copy)


@pytest.mark.parametrize("make", [store, store_version_1])
def test_an_earlier_releases_copy_is_found_after_an_edit_only_if_its_weights_match(toy_copy, assets, make, monkeypatch):
    make(toy_copy, None)
    shutil.rmtree(assets / "notes", ignore_errors=True)
    (toy_copy / "chat_template.jinja").write_text("Edited")
    flip(toy_copy / "model.safetensors", 2_000_000)
    assert not finds_a_copy(toy_copy)
    with monkeypatch.context() as patch:
        patch.setattr("headrace.weights.folder.fingerprint", None)  # The checkpoint is not read a second time.
        assert not finds_a_copy(toy_copy)
    flip(toy_copy / "model.safetensors", 2_000_000)
    assert finds_a_copy(toy_copy)


def test_streaming_repacks_a_version_1_copy_in_the_default_place_and_refuses_a_given_one(toy_copy):
    place = store_version_1(toy_copy, None)
    with pytest.raises(LoadError, match=f"version 1; upgrade it with `headrace quantize {place}`"):
        Loader(place, Options()).require_packed_copy()
    loader = Loader(toy_copy, Options())
    loader.rank_sizes()
    copy = loader.require_packed_copy()
    assert copy.manifest.experts and loader.weight_store()._store is copy


def test_writers_take_turns_although_each_removes_the_folder_that_it_locked(tmp_path):
    def write(_):
        with writer_lock(tmp_path / "copy", wait=True):
            (tmp_path / "busy").mkdir()  # This raises if another writer is in here.
            (tmp_path / "busy").rmdir()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(300)))
    assert list(tmp_path.iterdir()) == []


def test_copies_are_listed_and_removed_without_disturbing_a_reader(toy_copy, assets):
    assert "no packed copies" in run("copies")
    place = store(toy_copy, None)
    assert [line.split(None, 1)[1] for line in run("copies").splitlines()] == [
        "2.9 MB",
        str(toy_copy),
        "--quantization w8a8 --dtype bfloat16 --tensor-parallel-size 1",
        str(place),
    ]
    content = (place / BLOBS_FILE).read_bytes()
    with (place / BLOBS_FILE).open("rb") as reader:
        run("copies", "remove", place.name)
        assert reader.read() == content
    assert list(assets.glob("*/*")) == []


def test_removal_touches_only_packed_copies_that_nobody_is_writing(toy_copy, tmp_path):
    place = store(toy_copy, None)
    elsewhere = shutil.copytree(place, tmp_path / "elsewhere")
    (place.parent / "mine").mkdir()
    for name in ("mine", "..", ".", "", elsewhere, os.path.relpath(elsewhere, place.parent)):
        with pytest.raises(LoadError, match="there is no packed copy"):
            run("copies", "remove", name)
    with writer_lock(place, wait=False), pytest.raises(LoadError, match="another process is writing"):
        run("copies", "remove", place)
    (place.parent / "link").symlink_to(elsewhere)
    (place / "notes.txt").write_text("mine")
    for name in ("link", place.name):
        with pytest.raises(LoadError, match="remove it by hand"):
            run("copies", "remove", name)
    assert (place / BLOBS_FILE).exists() and (elsewhere / BLOBS_FILE).exists()
