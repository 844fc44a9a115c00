import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

from headrace.agent.change import RejectedError
from headrace.agent.sandbox.processes import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    for name in ("scratch", "shown"):
        (tmp_path / name).mkdir()
    return Sandbox(tmp_path / "scratch", [tmp_path / "shown"], os.environ | {"HEADRACE_ENDPOINT_KEY": "sesame"})


@pytest.fixture
def isolated(sandbox):
    if not sandbox.is_isolated:
        pytest.skip(f"this system gives no namespaces: {sandbox.why_not}")
    return sandbox


def python(code):
    return [sys.executable, "-S", "-c", code]


def test_a_child_gets_no_key_and_a_home_of_its_own(sandbox, tmp_path):
    variables = sandbox.run(["sh", "-c", "touch ~/file && env"])
    assert "sesame" not in variables and f"HOME={tmp_path}" in variables


def test_it_cannot_reach_a_server_outside_but_has_a_loopback_of_its_own(isolated):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(RejectedError, match="refused"):
        isolated.run(python(f"import socket; socket.create_connection({server.getsockname()})"))
    own = (
        "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname()); print(1)"
    )
    assert isolated.run(python(own)) == "1\n"


def test_it_reads_only_what_it_is_shown_writes_none_of_it_and_sees_no_other_process(isolated, tmp_path):
    for path in (tmp_path / "shown" / "file", tmp_path / "key"):
        path.write_text("kept")
    assert isolated.run(["cat", tmp_path / "shown" / "file"]) == "kept"
    with pytest.raises(RejectedError, match="Read-only"):
        isolated.run(["touch", tmp_path / "shown" / "file"])
    if tmp_path.is_relative_to("/tmp"):
        with pytest.raises(RejectedError, match="No such file"):
            isolated.run(["cat", tmp_path / "key"])
    assert isolated.run(python("import os; print([p for p in os.listdir('/proc') if p.isdigit()])")) == "['1']\n"
    assert "CapEff:\t0000000000000000" in isolated.run(["cat", "/proc/self/status"])


@pytest.mark.parametrize("namespaces", [True, False])
def test_it_is_stopped_for_its_time_or_its_memory(sandbox, namespaces):
    sandbox.is_isolated &= namespaces
    sandbox.memory = 100_000_000
    with pytest.raises(RejectedError, match="of memory"):
        sandbox.run(python("import time; x = b'x' * 150_000_000; time.sleep(60)"))
    sandbox.patience = lambda: 0.3
    with pytest.raises(RejectedError, match="was stopped"):
        sandbox.run(["sleep", "60"])


def test_all_that_it_began_ends_when_the_loop_is_killed(tmp_path):
    code = f"""
import os, pathlib, time
from headrace.agent.sandbox.processes import Sandbox
with Sandbox(pathlib.Path({str(tmp_path)!r}), [], os.environ).start(["sh", "-c", "sleep 60 & sleep 60"]) as child:
    while sum(each.name() == "sleep" for each in child.family) < 2:
        time.sleep(0.01)
    child.send(19)
    print(flush=True)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as loop:
        loop.stdout.readline()
        family = psutil.Process(loop.pid).children(recursive=True)
        loop.kill()
    assert len(family) >= 3

    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(lives, family)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(lives, family))
