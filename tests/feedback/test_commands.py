"""`check`, `trace` and `bench` as a user runs them, and the HTML page of their reports."""

import json
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from headrace.core.options import Options
from headrace.feedback.page import render
from headrace.feedback.report import Finding, Report
from headrace.feedback.servers import ServerClient, connect_to, wait_for_url
from headrace.feedback.target import Target
from headrace.feedback.trace.run import fetch_token, start, stop
from standins import TOY

SMALL_LOAD = "--requests", "2", "--input-len", "40", "--output-len", "8"


@pytest.fixture
def run(tmp_path):
    def run(*arguments, status=0):
        """Runs `headrace`, expects this exit status, and returns what it printed."""
        command = [sys.executable, "-m", "headrace", *map(str, arguments)]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
        return process.stdout or process.stderr

    return run


@pytest.fixture(scope="module")
def url():
    with connect_to(Target(str(TOY), Options(max_model_len=2000))) as server:
        yield server.url


class TagCollector(HTMLParser):
    """Lists a page's start tags with their attributes."""

    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_an_alarm_sets_the_status_and_its_next_command_runs(run, small):
    output = run("--drill", "missing-clamp", "check", small, "--length", 256, status=3)
    assert "1. experts differs from its reference" in output
    command = next(line for line in output.splitlines() if "Next" in line).split("headrace", 1)[1]
    assert json.loads(run(*shlex.split(command), "--json", status=3))["findings"][0]["place"]["op"] == "experts"


def test_reports_of_all_three_make_one_page(run, url, tmp_path):
    commands = {
        "check": (TOY, "--only", "layers"),
        "trace": (url, *SMALL_LOAD),
        "bench": (f"{url}/v1", "--against", url, "--rounds", 3, *SMALL_LOAD),
    }
    for name, arguments in commands.items():
        command = [sys.executable, "-m", "headrace", name, *map(str, arguments), "--json"]
        (tmp_path / name).write_bytes(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    assert (tmp_path / "headrace-trace.json.gz").exists()
    tags = TagCollector((tmp_path / run("report", *commands).strip()).read_text(encoding="utf-8")).found
    plots = {attributes["aria-label"] for tag, attributes in tags if tag == "svg"}
    assert {"Timeline", "Roofline", "Error by layer", "B against A"} < plots
    assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in tags)


def test_a_scenario_replays_a_trace_and_its_budget_sets_the_status(run, url, tmp_path):
    turns = [dict(session_id=1, input_length=n, output_length=4, hash_ids=[*range(n // 16)]) for n in (640, 800)]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/t.jsonl").write_text("\n".join(map(json.dumps, turns)))
    scenario = 'version = 1\r\n[workload]\r\ntrace = "t.jsonl"\r\n[[budgets]]\r\nmetric = "ttft"\r\nat_most = {}\r\n'
    for limit, status in ((1000, 0), (1e-9, 3)):
        (tmp_path / "in/s.toml").write_text(scenario.format(limit), encoding="utf-8-sig")
        report = json.loads(run("bench", url, "--scenario", "in/s.toml", "--json", status=status))
        assert 600 / 1440 < report["tables"]["load"][0]["cached_share"] <= 640 / 1440


def test_serve_imports_no_instrument_until_a_trace_starts(tmp_path):
    log_path = tmp_path / "log"

    def imported_instruments():
        return set(re.findall(r"^import '(headrace\.(?:feedback|agent)[\w.]*)'", log_path.read_text(), re.MULTILINE))

    # With -v, Python logs every module as it is imported.
    command = [sys.executable, "-v", "-m", "headrace", "serve", str(TOY), "--port", "0"]
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            server = ServerClient(wait_for_url(process, log_path).removesuffix("/v1"))
            reply = json.loads(server.post("/v1/completions", dict(prompt="Hello", max_tokens=2, ignore_eos=True)))
            assert reply["usage"]["completion_tokens"] == 2
            assert fetch_token(server)
            assert imported_instruments() == set()

            start(server, 60)
            assert list(stop(server)) == [""]
            assert "headrace.feedback.trace.recorder" in imported_instruments()
            assert "headrace.feedback.drills" not in imported_instruments()
        finally:
            process.kill()


def test_errors_name_their_cause(run, url):
    assert "answered 400" in run("bench", url, "--input-len", 3000, status=1)
    assert "gave 10 tokens for 64" in run("bench", url, "--input-len", 1990, status=1)
    assert "--threads cannot change" in run("trace", url, "--threads", 1, status=1)
    assert "no folder ./nowhere" in run("trace", "./nowhere", status=1)
    assert "--concurrency" in run("bench", url, "--concurrency", 0, status=1)


def test_text_in_a_report_stays_text():
    markup = "<script>[bold]</script>"
    finding = Finding(severity="note", kind="", title=markup, evidence=markup, limits="", next=markup)
    tables = {"layer_errors": [dict(layer=markup, kl=1.0, share=1.0)]}
    page = render([Report(command="check", target=markup, findings=[finding], tables=tables)])
    assert "script" not in dict(TagCollector(page).found) and "&lt;script&gt;" in page
