"""Checks which settings `--config` arrives at. No model is started."""

import contextlib
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from headrace import LoadError
from headrace.cli.main import app
from headrace.core.options import Options
from headrace.feedback.target import Target


class StartedError(Exception):
    pass


@pytest.fixture
def settings(tmp_path, monkeypatch):
    def start(model, options, name, memory_context, media_hosts, launcher):
        raise StartedError(model, options, list(media_hosts))

    def read(text, *flags):
        (tmp_path / "serve.toml").write_bytes(text.encode())
        with pytest.raises(StartedError) as started:
            CliRunner().invoke(app, ["serve", *flags, "--config", str(tmp_path / "serve.toml")], catch_exceptions=False)
        return started.value.args

    monkeypatch.setattr("headrace.api.server.bind", lambda host, port: contextlib.nullcontext())
    monkeypatch.setattr("headrace.cli.serving.open_engine_service", start)
    return read


def test_a_file_as_an_editor_saves_it_and_flags_that_override_it(settings, tmp_path):
    text = '\ufeffversion = 1\r\n\r\nmodel = "./here"\r\nmemory = 8000000000\r\nthreads = 3\r\ncache-dir = "kept"\r\n'
    model, options, hosts = settings(text + 'allowed_media_domains = ["a.test", "b.test"]', "--threads", "5")
    assert (Path(model), hosts) == (tmp_path / "here", ["a.test", "b.test"])
    assert (options.memory, options.threads, options.cache_dir) == (8 * 10**9, 5, tmp_path / "kept")
    for spelling in ("no-prefix-cache = true", "prefix_cache = false"):
        model, options, _ = settings(f'model = "org/name"\n{spelling}', "other/name")
        assert (model, options.prefix_cache) == ("other/name", False)


def test_a_folder_with_a_tag_is_relative_to_the_file(settings, tmp_path):
    (tmp_path / "models").mkdir()
    assert settings('model = "models:Q8_0"')[0] == f"{tmp_path}/models:Q8_0"
    assert settings('model = "org/model:Q8_0"')[0] == "org/model:Q8_0"


def test_overrides_as_a_file_beside_it_and_as_tables(settings, tmp_path):
    (tmp_path / "mine.jinja").write_text("{{ messages }}\n", encoding="utf-16", newline="\r\n")
    text = 'chat-template = "mine.jinja"\ndefault-chat-template-kwargs = \'{"enable_thinking": false}\'\n'
    _, options, _ = settings(text + "[override-generation-config]\nmax_new_tokens = 9", "org/name")
    assert options.chat_template == "{{ messages }}\n"
    assert json.loads(options.default_chat_template_kwargs) == {"enable_thinking": False}
    assert json.loads(options.override_generation_config) == {"max_new_tokens": 9}


SERVER_FILE = """
model = "org/name"
revision = "v1"
memory = "8GB"
port = 1234
served-model-name = "one"
api-key = "secret"
chat-template = "{{ messages }}"
"""


@pytest.fixture
def target(tmp_path, monkeypatch):
    """Runs a command with a server's file, and returns what the command would have loaded or measured."""

    def start(*arguments, **keywords):
        raise StartedError(*arguments, keywords)

    def run(*arguments, text=SERVER_FILE):
        (tmp_path / "serve.toml").write_text(text)
        with pytest.raises(StartedError) as started:
            CliRunner().invoke(app, [*arguments, "--config", str(tmp_path / "serve.toml")], catch_exceptions=False)
        return started.value.args

    for name in ("cli.instruments.Target", "cli.agent.Target", "service.loading.Loader"):
        monkeypatch.setattr(f"headrace.{name}", start)
    monkeypatch.delenv("HEADRACE_API_KEY", raising=False)
    return run


@pytest.mark.parametrize("command", ["quantize", "check", "trace", "bench", "plan", "optimize"])
def test_a_servers_file_works_with_the_other_commands(target, command):
    model, options, _ = target(command)
    assert (model, options.revision) == ("org/name", "v1")
    assert options.memory == (None if command == "quantize" else 8 * 10**9)


def test_a_running_server_takes_only_the_key_from_its_file(target):
    _, options, keywords = target("bench", "http://127.0.0.1:1234", text=SERVER_FILE + "decode = 2")
    assert (options, keywords["api_key"], keywords["disagg"].is_enabled) == (Options(), "secret", False)


def test_a_models_address_on_the_hub_is_not_a_running_server(settings, target, monkeypatch):
    address = "https://huggingface.co/org/name"
    assert settings(f'model = "{address}"\nmemory = "8GB"')[1].memory == 8 * 10**9
    assert not Target(address, target("bench", address)[1]).is_url

    def start(model, **options):
        raise StartedError(model, options["memory"])

    monkeypatch.setattr("headrace.service.llm.LLM", start)
    monkeypatch.setattr("headrace.cli.chat_models.RemoteModel", None)
    assert target("chat", address) == (address, 8 * 10**9)


def test_a_commands_own_flags_go_by_their_spelling_and_paths_start_from_the_file(target, tmp_path, monkeypatch):
    def read(path):
        raise StartedError(path)

    monkeypatch.setattr("headrace.cli.agent.Objective.read", read)
    assert target("optimize", text=SERVER_FILE + 'json = true\nobjective = "goal.toml"') == (tmp_path / "goal.toml",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "has version 2"),
        ("prot = 80", "no setting 'prot' for serve; is it port"),
        ("temperature = 0", "no setting 'temperature' for serve"),
        ("[memory]\nsize = 1", "must be a string, number or boolean"),
        ('chat-template = "my_template.jinja"', "--chat-template: cannot read .*/my_template.jinja"),
        ("port = 70000", "port: .*65535"),
        ("threads = 2.5", "threads: .*valid integer"),
        ('dtype = "half"', "dtype: .*'half' is not one of"),
        ("port = [1]", "must be a string, number or boolean"),
        ("max-model-len = 9\nmax_model_len = 8", "set twice"),
        ('api-key = ""', "must not be empty"),
        ("port: 80", "not valid TOML"),
    ],
)
def test_a_wrong_file(settings, text, cause):
    with pytest.raises(LoadError, match=cause):
        settings(text, "org/name")
