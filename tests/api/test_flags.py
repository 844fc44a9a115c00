"""The command line's flags are derived from the fields of pydantic models."""

import re
from typing import Annotated

import pytest
import typer
from pydantic import BaseModel, Field
from typer.testing import CliRunner

from headrace import LoadError
from headrace.cli.flags import with_flags
from headrace.cli.main import app as headrace_app
from headrace.core.disagg import DisaggConfig
from headrace.core.options import Options, Size
from headrace.feedback.bench.workload import Workload


class Settings(BaseModel):
    max_items: Annotated[int, Field(ge=1)] | None = Field(default=None, description="The most items.")
    buffer: Size = Field(default="1kB", validate_default=True, description="The buffer's size.")
    verbose: bool = Field(default=True, description="Say more.")


def invoke(*arguments):
    """Runs a command that takes Settings. Returns its output, and the settings that it received."""
    app = typer.Typer()
    received = []

    @app.command()
    @with_flags("settings", Settings, panel="Settings")
    def command(settings: Settings) -> None:
        received.append(settings)

    return CliRunner().invoke(app, arguments, catch_exceptions=False).output, received


def test_a_field_is_all_that_a_flag_needs():
    _, (settings,) = invoke("--max-items", "3", "--buffer", "2KiB", "--no-verbose")
    assert settings == Settings(max_items=3, buffer=2048, verbose=False)
    _, (settings,) = invoke()
    assert settings.buffer == 1000
    assert not settings.model_fields_set
    help_text, _ = invoke("--help")
    assert "The most items." in help_text
    assert "1kB" in help_text


def test_a_fields_constraint_is_reported_under_the_flags_name():
    with pytest.raises(LoadError, match=r"^--max-items: .* greater than or equal to 1$"):
        invoke("--max-items", "0")


@pytest.mark.parametrize("model", [Options, DisaggConfig, Workload])
def test_every_flag_has_help(model):
    assert [name for name, field in model.model_fields.items() if not field.description] == []


def test_help_puts_everyday_flags_first_and_cuts_no_name_short():
    output = CliRunner().invoke(headrace_app, ["serve", "-h"], terminal_width=80).output
    everyday, rest = output.split("Everyday flags:")[1].split("\n\n", 1)
    expected = "--host --port --api-key --served-model-name --max-model-len --memory --threads --config -h,"
    assert re.findall(r"^  (-\S+)", everyday, re.MULTILINE) == expected.split()
    for name in (Options.model_fields | DisaggConfig.model_fields).keys() - {"max_model_len", "memory", "threads"}:
        assert f"\n  --{name.replace('_', '-')} " in rest


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("model -c 4096", "-c is another server's flag: use --max-model-len"),
        ("model --ctx-size=4096", "use --max-model-len"),
        ("model -ctk q8_0 -c 4096", "-ctk is another server's flag: use --kv-cache-dtype"),
        ("-hf owner/repo", "as the first argument"),
        ("model --api-key -t --colour", "No such option: --colour"),
    ],
)
def test_a_flag_of_llama_cpp_is_answered_with_ours(arguments, words):
    result = CliRunner().invoke(headrace_app, ["serve", *arguments.split()])
    assert result.exit_code == 2
    assert words in " ".join(result.output.replace("│", " ").split())
