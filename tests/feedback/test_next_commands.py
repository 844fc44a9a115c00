"""A finding's next command runs as it is printed, through a real shell, and measures what its report measured."""

import io
import shutil
import subprocess
import sys
import time

import pytest
from rich.console import Console
from typer.testing import CliRunner

from benchmarks.hosting import serve_in_thread
from headrace import LoadError
from headrace.cli import instruments
from headrace.cli.main import app
from headrace.core.disagg import DisaggConfig
from headrace.core.options import Options
from headrace.feedback.bench.workload import Workload
from headrace.feedback.report import Report
from headrace.feedback.summary import show
from headrace.feedback.target import Target
from headrace.service.local import LocalService
from headrace.weights.disk_rows import DiskRows
from standins import TOY

LOAD = "--requests", 2, "--input-len", 40, "--output-len", 8


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder whose name needs every kind of quoting. Its `toy` is the toy."""
    monkeypatch.chdir(tmp_path)
    folder = (
        tmp_path / 'it\'s a "long" $name; `with` [bold]*more* (and #more) \\ that no line of a terminal has room for'
    )
    shutil.copytree(TOY, folder / "toy")
    return folder


def shell_arguments(command):
    """Returns the arguments that `headrace` gets if this is pasted into a shell."""
    script = f"headrace() {{ printf '%s\\0' \"$@\"; }}\n{command}"
    return subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout.split("\0")[:-1]


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code in (0, 3), result.output
    return Report.model_validate_json(result.stdout)


def printed_commands(report):
    """Prints each finding in a narrow terminal, and returns the arguments of its command."""
    commands = []
    for finding in report.findings:
        console = Console(width=60, file=io.StringIO())
        show(report.model_copy(update=dict(findings=[finding], tables={})), console)
        (line,) = (line for line in console.file.getvalue().splitlines() if line.startswith("   Next "))
        commands.append(shell_arguments(line.removeprefix("   Next ")))
    return commands


def test_every_kind_of_flag_comes_back_from_its_command(folder, monkeypatch):
    options = Options(
        memory=1_234_567,
        host_memory="2.5GB",
        threads=3,
        quantization="w4a8",
        cache_dir=folder,
        cache_dir_size="1GB",
        tensor_parallel_size=2,
        layer_split=True,
    )
    disagg = DisaggConfig(prefill="1-2", decode=3, ray_address="[::1]:6379")
    workload = Workload(trace=folder / "-trace", request_rate=1e-7, slo_tpot=0.25, slo_ttft=Workload().slo_ttft)
    received = []
    monkeypatch.setattr(instruments, "require_for", lambda *arguments: None)
    monkeypatch.setattr("headrace.feedback.trace.run.trace", lambda *arguments: received.append(arguments[:2]) or empty)
    empty = Report(command="trace", target="")
    for each in (options, Options(prefix_cache=False)):
        target = Target(str(folder / "toy"), each, disagg=disagg).with_workload(workload)
        run(*shell_arguments(target.command("trace")))
        received_target, received_workload = received.pop()
        assert (received_target, received_workload) == (target, workload)
        assert received_workload.model_fields_set == workload.model_fields_set  # Even one at its default value.


def test_plans_commands_keep_the_profile_and_the_workload(folder):
    (folder / "device.toml").write_text('name = "mine"\nmemory = "1GB"\nbandwidth = "100GB"\nint8_tops = 1\n')
    flags = folder / "toy", "--profile", folder / "device.toml", *LOAD, "--kv-cache-dtype", "int8"
    missed = run("plan", *flags, "--slo-tpot", 1e-9, "--tensor-parallel-size", 1, "--context-parallel-size", 1)
    (command,) = printed_commands(missed)
    met = run(*command)
    assert missed.alarms and not met.alarms
    assert (met.setup["device"], met.setup["prompt_tokens"], met.target) == ("mine", 40, missed.target)
    (serve,) = printed_commands(met)
    assert serve[:2] == ["serve", str(folder / "toy")] and "--ray-address" not in serve

    (bench,) = printed_commands(run("plan", *flags, "--as-given"))
    assert bench == ["bench", str(folder / "toy"), "--kv-cache-dtype", "int8", *map(str, LOAD)]


def test_checks_command_keeps_the_text(folder):
    (folder / "text").write_text("Count to 5. " * 5)
    (command,) = printed_commands(run("check", folder / "toy", "--only", "layers", "--text", folder / "text"))
    assert [row["text"] for row in run(*command).tables["quality"]] == ["text", "all"]


def test_a_trace_of_a_url_names_the_servers_own_model(folder, monkeypatch):
    # On a busy machine, none of the toy's ops takes 1% of the time, and the report would list no op.
    monkeypatch.setattr("headrace.feedback.trace.findings.MIN_FINDING_SHARE", 1e-9)
    only_for_serve = dict(chat_template="{{ messages }}", override_generation_config={"temperature": 1})
    options = Options(quantization="none", threads=1, cache_dir=folder / "cache", **only_for_serve)
    with serve_in_thread(LocalService(folder / "toy", options), api_key="clé") as url:
        report = run("trace", url, *LOAD, "--api-key", "clé")
    commands = {tuple(command) for command in printed_commands(report)}
    benches = {command for command in commands if command[0] == "bench"}
    model = str(folder / "toy"), "--threads", "1", "--quantization", "none"
    assert {command[1:-2] for command in benches} == {(*model, *map(str, LOAD))}
    assert commands - benches == {("trace", url, *map(str, LOAD))}
    assert run(*min(benches), "--rounds", 1).tables["op_times"]

    (speed,) = report.tables["speed"]
    assert report.summary[0].startswith("Tokens a second:") and min(speed.values()) > 0
    assert "--quantization w8a8" in [row["flag"] for row in report.tables["flags"]]


def test_a_slow_ngram_table_is_no_kernels_fault_and_is_not_timed_on_dummy_inputs(qwen4, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read = DiskRows.read
    monkeypatch.setattr(DiskRows, "read", lambda *arguments: time.sleep(0.03) or read(*arguments))
    with serve_in_thread(LocalService(qwen4, Options(threads=1))) as url:
        report = run("trace", url, *LOAD)
    reads = [finding for finding in report.findings if finding.place and finding.place.op == "look_up_embeddings"]
    assert {(finding.severity, finding.next.split()[1]) for finding in reads} == {("note", "trace")}
    with pytest.raises(LoadError, match="dummy inputs cannot time it"):
        run("bench", qwen4, "--op", "look_up_embeddings")


@pytest.mark.parametrize("key_flag", [["--api-key", "1"], ["--api-key=1"]])
def test_benchs_own_command_leaves_out_the_key_and_nothing_else(monkeypatch, key_flag):
    monkeypatch.setattr(sys, "argv", ["headrace", "bench", "http://127.0.0.1:1", *key_flag, "--requests", "1"])
    assert instruments._command_line() == "headrace bench http://127.0.0.1:1 --requests 1"
