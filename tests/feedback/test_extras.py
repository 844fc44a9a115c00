"""What the commands say when an optional extra that they need is not installed."""

import subprocess
import sys

import pytest

from standins import TOY

EXTRAS = {"agent": "mcp openai optuna tomli_w", "cluster": "ray", "gpu": "triton"}


def run(folder, arguments, hidden_modules):
    """Runs `headrace` as if these modules were missing. One that is None in `sys.modules` cannot be imported."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({hidden_modules.split()}))"
    code = f"{hide}; from headrace.cli.main import main; main()"
    words = [str(TOY) if word == "MODEL" else word for word in arguments.split()]
    return subprocess.run([sys.executable, "-c", code, *words], cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("optimize MODEL", "agent"),
        ("mcp", "agent"),
        ("serve MODEL --decode 1", "cluster"),
        ("trace MODEL --decode 1", "cluster"),
        ("bench MODEL --against decode=1", "cluster"),
        ("bench MODEL --against backend=triton", "gpu"),
        ("chat MODEL --backend triton", "gpu"),
        ("check MODEL --backend triton", "gpu"),
        ("optimize MODEL --backend triton", "gpu"),
    ],
)
def test_a_missing_extra_is_named_in_one_line_before_torch_is_imported(tmp_path, arguments, extra):
    process = run(tmp_path, arguments, f"torch {EXTRAS[extra]}")
    assert process.returncode == 1 and process.stderr.endswith(f"pip install 'headrace[{extra}]'\n"), process.stderr
    assert process.stderr.count("\n") == 1 and not list(tmp_path.iterdir())
