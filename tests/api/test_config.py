"""Checks which settings `serve --config` arrives at. No model is started."""

import contextlib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from headrace import LoadError
from headrace.cli.main import app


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


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "has version 2"),
        ("prot = 80", "no setting 'prot'; is it port"),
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
