"""From a MODEL argument to GGUF files and their derived folder: on this disk, and on a mock hub."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gguf import Keys

from headrace import LLM
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.state import StateLayout
from headrace.service import model_files
from headrace.service.loading import Loader
from headrace.service.model_files import find_model
from headrace.weights.gguf.container import GgufFile
from headrace.weights.gguf.names import DEFAULT_TAGS, choose_model, rank_mmprojs
from standins import TOY, TOY_GGUF
from tests.support import fingerprint
from tests.weights.gguf_files import TOY_MMPROJ, place, rewrite
from tests.weights.support import flip

REPOSITORY = [
    "BF16/GLM-BF16-00001-of-00002.gguf",
    "BF16/GLM-BF16-00002-of-00002.gguf",
    "GLM-Q4_K_M.gguf",
    "GLM-UD-Q4_K_M.gguf",
    "GLM-imatrix-IQ2_S.gguf",
    "GLM.f16.gguf",
    "GLM_q5_k_s.gguf",
    "UD-Q2_K_XL/GLM-UD-Q2_K_XL-00001-of-00002.gguf",
    "UD-Q2_K_XL/GLM-UD-Q2_K_XL-00002-of-00002.gguf",
    "GLM.imatrix.gguf",
    "imatrix_unsloth.gguf",
    "mmproj-F32.gguf",
    "mmproj-Q8_0.gguf",
    "mmproj-BF16.gguf",
    "mtp-GLM-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("tag", "index"),
    [
        *[(None, 2), ("q4_k_m", 2), ("UD-Q4_K_M", 3), ("GLM-UD-Q4_K_M.gguf", 3), ("IQ2_S", 4), ("F16", 5)],
        *[("bf16", 0), ("Q5_K_S", 6), ("Q2_K_XL", 7), ("ud-q2_k_xl", 7), (REPOSITORY[8], 7)],
    ],
)
def test_a_tag_chooses_one_model(tag, index):
    assert choose_model("o/r", REPOSITORY, tag, DEFAULT_TAGS) == REPOSITORY[index]


@pytest.mark.parametrize("tag", ["Q4_K", "Q8_0", "F32", "Q4_K_(", "unsloth"])
def test_a_tag_that_names_no_model_gets_the_list(tag):
    with pytest.raises(LoadError, match=r"it has BF16, Q4_K_M, UD-Q4_K_M, IQ2_S, f16, q5_k_s, UD-Q2_K_XL$"):
        choose_model("o/r", REPOSITORY, tag)


def test_a_tag_that_names_two_models_is_not_guessed():
    with pytest.raises(LoadError, match=r"as in o/r:a-4B-Q8_0.gguf, from a-4B-Q8_0.gguf, a-9B-Q8_0.gguf$"):
        choose_model("o/r", ["a-4B-Q8_0.gguf", "a-9B-Q8_0.gguf", "a-9B-Q4_0.gguf"], "Q8_0")


def test_a_folder_of_different_models_lists_their_names_and_prefers_none():
    """These are names from llama.cpp's cache."""
    names = ["a_X-GGUF_X-Q4_K_M.gguf", "b_Y-GGUF_Y-UD-Q4_K_M.gguf", "c_Z-GGUF_Z-Q8_0.gguf"]
    with pytest.raises(LoadError, match=f"from {names[0]}, {names[1]}$"):
        choose_model("cache", names, "Q4_K_M")
    with pytest.raises(LoadError, match=f"from {names[0]}, {names[2]}$"):
        choose_model("cache", names[::2], None)


def test_a_tag_may_stand_between_spaces():
    assert choose_model("o/r", ["A Q4_0.gguf", "A Q8_0 (1).gguf"], "Q8_0") == "A Q8_0 (1).gguf"


def test_an_mmproj_is_no_model_even_if_its_name_mentions_an_imatrix():
    assert choose_model("o/r", ["A-Imatrix.mmproj-f16.gguf", "A-Imatrix.Q4_0.gguf"], None) == "A-Imatrix.Q4_0.gguf"


def test_a_merged_file_comes_before_its_splits():
    assert choose_model("o/r", ["a-00001-of-00002.gguf", "a.gguf"], None) == "a.gguf"


def test_the_nearest_mmproj_of_the_best_type_comes_first():
    names = [*REPOSITORY, "BF16/mmproj-F32.gguf", "other/mmproj-BF16.gguf"]
    expected = ["BF16/mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf", "mmproj-Q8_0.gguf"]
    assert rank_mmprojs(REPOSITORY[0], names) == expected


def found(model):
    return find_model(model).gguf.paths


def test_a_file_may_have_any_name_or_be_a_link(tmp_path, monkeypatch):
    blob = place(tmp_path / "blobs" / "sha256-00")
    link = tmp_path / "toy:latest.GGUF"
    link.symlink_to(blob)
    monkeypatch.chdir(tmp_path)
    assert found("blobs/sha256-00") == [blob]
    assert found(link.name) == found(tmp_path) == [link]


def test_a_folder_needs_a_tag_only_if_it_has_several_models(tmp_path):
    splits = rewrite(TOY_GGUF, tmp_path / "Q8_0" / "toy-Q8_0.gguf", split_max_tensors=100)
    mmproj = place(tmp_path / "mmproj-F16.gguf", TOY_MMPROJ)
    place(tmp_path / "config.json", TOY / "config.json")  # GGUF repositories often have one.
    (tmp_path / "._toy-Q4_0.gguf").write_bytes(b"Mac OS X")
    assert found(tmp_path) == found(splits[1]) == [*splits, mmproj]

    other = place(tmp_path / "toy-Q4_K_M.gguf")
    with pytest.raises(LoadError, match=r"several GGUF models.* from Q8_0, Q4_K_M"):
        find_model(tmp_path)
    with pytest.raises(LoadError, match="no GGUF file for 'Q2_K'"):
        find_model(f"{tmp_path}:Q2_K")
    assert found(f"{tmp_path}:q4_k_m") == [other, mmproj]


def test_a_folder_with_a_tag_may_have_a_colon_of_its_own(tmp_path):
    path = place(tmp_path / "smb-share:server=nas" / "toy-Q8_0.gguf")
    assert found(f"{path.parent}:Q8_0") == [path]


def test_safetensors_come_before_a_gguf_file_beside_them(toy_copy):
    path = place(toy_copy / "toy-Q8_0.gguf")
    assert find_model(toy_copy).gguf is None
    assert found(f"{toy_copy}:Q8_0") == [path]


def test_an_mmproj_that_is_not_the_models_own_is_passed_over(tmp_path, caplog):
    model = place(tmp_path / "toy-Q8_0.gguf")
    text_only = find_model(model).path
    (tmp_path / "mmproj-toy-BF16.gguf").write_bytes(TOY_MMPROJ.read_bytes()[:-100])
    rewrite(TOY_MMPROJ, tmp_path / "mmproj-toy-F16.gguf", {"clip.vision.projection_dim": 256})
    rewrite(TOY_MMPROJ, tmp_path / "mmproj-Other-4B-F16.gguf", {"general.name": "Other"})
    assert found(model) == [model]
    assert find_model(model).path == text_only
    assert "is cut short" in caplog.text
    assert "its embeddings have 256 values" in caplog.text

    own = place(tmp_path / "mmproj-Q8_0.gguf", TOY_MMPROJ)
    assert found(model) == [model, own]

    tokens = [token.replace("<|image|>", "<|other|>") for token in GgufFile.open(model).metadata[Keys.Tokenizer.LIST]]
    rewrite(TOY_GGUF, model, {Keys.Tokenizer.LIST: tokens})
    assert found(model) == [model]
    assert "vocabulary has no <|image|>" in caplog.text


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("qwen3:8b", "looks like an Ollama name.*ollama show --modelfile qwen3:8b"),
        ("models/absent.gguf", "there is no file models/absent.gguf"),
        (TOY / "model.safetensors", "is not a GGUF file; for a safetensors checkpoint, give the folder"),
        (TOY_MMPROJ, "is an mmproj"),
        (f"{TOY}:Q8_0", "has no GGUF files"),
        (Path(__file__).parent, "has no config.json, and no GGUF file in it or one level down"),
        pytest.param("x" * 300, "cannot read x+: File name too long", id="a path that the system refuses"),
    ],
)
def test_what_is_not_a_model_gets_a_hint(hub, model, cause):
    with pytest.raises(LoadError, match=cause):
        find_model(model)


def test_a_gguf_file_is_not_quantised_again():
    with pytest.raises(LoadError, match="w4a8 would round a GGUF file's weights a second time"):
        LLM(TOY_GGUF, quantization="w4a8")
    with pytest.raises(LoadError, match="nothing to pack"):
        Loader(TOY_GGUF, Options()).store_packed(None)


def read_all(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_tokenizer_is_derived_again_only_if_something_has_changed(tmp_path, assets, monkeypatch):
    path = place(tmp_path / "toy.gguf")
    with ThreadPoolExecutor(4) as threads:
        (folder,) = {each.path for each in threads.map(find_model, [path] * 4)}
    files = read_all(folder)
    with monkeypatch.context() as patch:
        patch.delattr(model_files.gguf_text, "tokenizer_files")
        assert find_model(path).path == folder

    (folder / "chat_template.jinja").write_bytes(b"")
    assert read_all(find_model(path).path) == files
    with monkeypatch.context() as patch:
        patch.setattr(model_files, "_tokenizer_code_version", lambda: "another")
        assert find_model(path).path != folder
    rewrite(TOY_GGUF, path, {"tokenizer.chat_template": "new"})
    assert (find_model(path).path / "chat_template.jinja").read_text() == "new"


def test_a_start_needs_no_writable_home(tmp_path, monkeypatch):
    expected = read_all(find_model(TOY_GGUF).path)
    (tmp_path / "file").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "file" / "assets"))
    assert read_all(find_model(TOY_GGUF).path) == expected


def identity(path, **options):
    return Loader(path, Options(**options)).identity(StateLayout([]))


def test_the_identity_follows_every_byte_and_reads_them_once(tmp_path, monkeypatch):
    path = place(tmp_path / "toy.gguf")
    original = identity(path)
    assert identity(place(tmp_path / "elsewhere" / "copy.gguf")) == original
    with monkeypatch.context() as patch:
        patch.delattr("headrace.weights.folder.fingerprint")
        assert identity(path) == original
        assert identity(path, quantization="none") != original

    status = path.stat()
    flip(path, GgufFile.open(path).tensors["blk.1.ffn_up_exps.weight"].offset + 999)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert identity(path) != original


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    rewrite(TOY_GGUF, folder / "UD-Q8_K_XL" / "toy-UD-Q8_K_XL.gguf", split_max_tensors=100)
    place(folder / "toy-Q4_K_M.gguf")
    place(folder / "mmproj-F16.gguf", TOY_MMPROJ)
    place(folder / "mmproj-F32.gguf", TOY_MMPROJ)
    place(folder / "config.json", TOY / "config.json")
    return folder


def test_a_hub_model_downloads_only_its_own_files_and_then_works_offline(hub, repository, monkeypatch):
    hub.commit(repository)
    paths = found("org/model:q8_k_xl")
    assert not hub.downloads
    assert fingerprint("org/model:q8_k_xl") == fingerprint(TOY_GGUF)
    splits = [f"UD-Q8_K_XL/toy-UD-Q8_K_XL-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert hub.downloads == dict.fromkeys([*splits, "mmproj-F16.gguf"], 1)

    # The main branch moves to a commit of which the cache gets only another model.
    hub.commit(repository)
    default = find_model("org/model").shards()
    assert default[0].name == "toy-Q4_K_M.gguf"
    assert found("hf.co/org/model:latest") == found("https://huggingface.co/org/model") == default
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert find_model("org/model:UD-Q8_K_XL").shards() == paths
    assert find_model("org/model").shards() == default
    with pytest.raises(LoadError, match="cache has no GGUF file for Q2_K"):
        find_model("org/model:Q2_K")


def test_a_location_and_a_commit_lead_a_worker_to_the_same_files(hub, repository):
    commit = hub.commit(repository)
    folder = find_model("org/model:Q8_K_XL")
    hub.commit(repository)
    assert folder.commit == commit
    assert find_model(folder.location, folder.commit).shards() == folder.gguf.paths


def test_a_hub_model_that_cannot_run_is_refused_before_it_is_downloaded(hub, repository):
    rewrite(TOY_GGUF, repository / "toy-Q2_K.gguf", {"general.architecture": "mamba"})
    (repository / "toy-Q6_K.gguf").write_bytes(TOY_GGUF.read_bytes()[:-100])
    next(repository.glob("*/*-00002-of-*")).unlink()
    hub.commit(repository)
    causes = {"Q2_K": "its architecture is 'mamba'", "Q6_K": "is cut short", "Q8_K_XL": "00002-of-00002.gguf .*missing"}
    for tag, cause in causes.items():
        with pytest.raises(LoadError, match=cause):
            LLM(f"org/model:{tag}")
    with pytest.raises(LoadError, match="does not fit"):
        LLM("org/model:Q4_K_M", memory="1MB")
    assert not hub.downloads


def test_a_hub_name_without_a_tag_means_safetensors_if_there_are_any(hub, toy_copy):
    hub.commit(toy_copy)
    with pytest.raises(LoadError, match="org/model has no GGUF files"):
        find_model("org/model:Q8_0")
    place(toy_copy / "toy-Q8_0.gguf")
    hub.commit(toy_copy)
    assert find_model("hf.co/org/model").hub_name == "org/model"
    assert find_model("org/model:Q8_0").gguf


def test_a_mirror_that_lacks_the_newest_commit_serves_the_one_that_it_has(hub, toy_copy):
    commit = hub.commit(toy_copy)
    hub.announced_commit = "f" * 40
    folder = find_model("org/model")
    assert folder.commit == commit
    assert [path.read_bytes() for path in folder.shards()] == [(toy_copy / "model.safetensors").read_bytes()]


def test_a_mirror_that_lacks_the_newest_commit_serves_the_gguf_files_that_it_has(hub, repository):
    commit = hub.commit(repository)
    hub.announced_commit = "f" * 40
    folder = find_model("org/model:Q4_K_M")
    assert folder.commit == commit
    assert [path.read_bytes() for path in folder.shards()] == [TOY_GGUF.read_bytes(), TOY_MMPROJ.read_bytes()]


def test_a_repository_that_holds_no_model_is_refused(hub, toy_copy):
    (toy_copy / "config.json").unlink()
    hub.commit(toy_copy)
    with pytest.raises(LoadError, match=r"org/model has no config\.json"):
        find_model("org/model")
