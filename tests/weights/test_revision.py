"""`--revision`, against a mock hub whose main branch has moved on to a model that cannot be loaded."""

import shutil

import pytest
from typer.testing import CliRunner

from headrace import LLM, LoadError
from headrace.cli.main import app
from headrace.cli.serving import _cluster_config
from headrace.core.disagg import DisaggConfig
from headrace.core.options import Options
from headrace.service.loading import Loader
from standins import TOY, TOY_GGUF
from tests.support import edit_json, scored

NAME = "org/model"


@pytest.fixture
def old_commit(hub, toy_copy):
    """The branch `v1` has the toy, as safetensors and as GGUF."""
    shutil.copyfile(TOY_GGUF, toy_copy / "toy-Q8_0.gguf")
    hub.branches["v1"] = hub.commit(toy_copy)
    edit_json(toy_copy / "config.json", lambda fields: fields.update(model_type="newer"))
    for name in ("toy-Q8_0.gguf", "model.safetensors"):
        (toy_copy / name).write_bytes(b"newer")
    hub.commit(toy_copy)
    return hub.branches["v1"]


@pytest.mark.parametrize("model", [NAME, f"{NAME}:Q8_0"])
def test_a_branch_is_loaded_and_workers_get_its_commit_even_offline(old_commit, model, monkeypatch):
    with pytest.raises(LoadError):
        LLM(model)
    with pytest.raises(LoadError, match="has no branch, tag or commit"):
        LLM(model, revision="v2")
    with LLM(model, revision="v1") as llm:
        assert llm.chat([{"role": "user", "content": "Hello"}], scored(ignore_eos=False)).text.startswith("Hello!")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert _cluster_config(model, Options(revision="v1"), DisaggConfig(decode=1), None).revision == old_commit


def test_a_packed_copy_belongs_to_its_revision(old_commit, hub, tmp_path):
    CliRunner().invoke(app, ["quantize", NAME, "--revision", "v1"], catch_exceptions=False)
    assert f"model  {NAME} --revision {old_commit}\n" in CliRunner().invoke(app, ["copies"]).stdout
    assert Loader(NAME, Options(revision=old_commit))._packed_copy
    other = shutil.copytree(TOY, tmp_path / "other")
    with (other / "model.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x01")
    hub.commit(other)
    assert Loader(NAME, Options())._packed_copy is None


def test_plan_reads_the_revision_and_prints_it_in_its_command(old_commit, tmp_path):
    (tmp_path / "machines.toml").write_text('[[machines]]\nmemory = "64GB"\ncores = 8\n')
    arguments = ["plan", NAME, "--revision", "v1", "--machines", str(tmp_path / "machines.toml"), "--json"]
    assert f"headrace serve {NAME} --revision v1" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
