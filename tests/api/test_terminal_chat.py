"""`headrace chat` with a server's URL, from a pipe and in a terminal."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from PIL import Image
from typer.testing import CliRunner

from benchmarks.hosting import serve_in_thread
from headrace import HeadraceError
from headrace.cli.main import app
from headrace.core.options import Options
from headrace.service.local import LocalService
from standins import TOY
from tests.api.support import eventually

HEADRACE = Path(sys.executable).with_name("headrace")
REPLY_END = r"\[\d+ tokens"


def chat(model, lines, *flags):
    arguments = ["chat", model, "--temperature", "0", *flags]
    return CliRunner().invoke(app, arguments, input=lines, catch_exceptions=False)


@pytest.fixture
def conversations(service, monkeypatch):
    """The messages of each request that reaches the server."""
    seen = []
    process_chat = service.input_processor.process_chat

    def record(conversation):
        seen.append(conversation.messages)
        return process_chat(conversation)

    monkeypatch.setattr(service.input_processor, "process_chat", record)
    monkeypatch.setattr(service.generation_defaults, "max_new_tokens", 40)  # The toy rambles after unfamiliar text.
    return seen


def test_each_piped_line_is_a_message_or_a_command(url, conversations, tmp_path):
    Image.new("RGB", (56, 56), "red").save(tmp_path / "a square.png")
    lines = [
        "The code is 48213. the cat",
        "What is the code?",
        "/clear",
        f"/image {TOY / 'config.json'}",
        f"/image {tmp_path}/a square.png",
        f"/image '{tmp_path}/a square.png'",
        "Hello",
        "/exit",
        "Hello",
    ]
    result = chat(f"{url}/v1/", "\n".join(lines))
    assert result.stdout.startswith("Noted.\nIt is 48213.\n")
    assert "It was given earlier." in result.stderr and "config.json: it is not an image" in result.stderr
    assert [len(messages) for messages in conversations] == [1, 3, 1]
    assert [getattr(part, "kind", part) for part in conversations[2][0].content] == ["image", "image", "Hello"]


def test_a_key_and_the_reasons_for_a_cut_reply():
    service = LocalService(TOY, Options(max_model_len=36, override_generation_config={"max_new_tokens": 6}), "toy")
    with serve_in_thread(service, api_key="secret") as url:
        with pytest.raises(HeadraceError, match="give it with --api-key"):
            chat(url, "Hello")
        with pytest.raises(HeadraceError, match="--memory cannot change a server"):
            chat(url, "Hello", "--memory", "1GB")
        stderr = chat(url, "Hello\n" * 5, "--api-key", "secret").stderr
    assert "limit of 6 tokens" in stderr and "the context of 36 tokens is full" in stderr
    assert "/clear starts" in stderr.partition("error: This model's maximum context length is 36")[2]


def test_nothing_from_a_server_reaches_the_terminal_as_an_escape_sequence(monkeypatch):
    escapes = "\x1b]0;title\x07\x9b2J\r"
    events = [
        {"choices": [{"delta": {"reasoning": f"[red]a{escapes}"}}]},
        {"choices": [{"delta": {"content": f"b\u2028{escapes}"}}]},
        {"error": {"message": f"c{escapes}"}},
    ]

    def answer(request):
        if request.method == "GET":
            return httpx.Response(200, json={"data": [{"id": "other"}]})
        return httpx.Response(200, text="".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in events))

    client = httpx.Client(transport=httpx.MockTransport(answer))
    monkeypatch.setattr(httpx, "stream", lambda *arguments, trust_env, **fields: client.stream(*arguments, **fields))
    result = chat("http://127.0.0.1:1", "Hello")
    assert result.stdout == "b\u2028]0;title2J\n"
    assert result.stderr == "[red]a]0;title2J\nerror: c]0;title2J\n"


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._unread = b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + 30
        while not (found := re.search(pattern.encode(), self._unread)):
            assert select.select([self._descriptor], [], [], max(0, deadline - time.monotonic()))[0], self._unread
            self._unread += os.read(self._descriptor, 65536)
        self._unread = self._unread[found.end() :]

    def type_at_prompt(self, keys):
        self.expect(r"\x1b\[\?2004h")  # The line editor switches bracketed paste on.
        self.type(keys)


@contextlib.contextmanager
def chat_in_terminal(url, state_folder):
    ours, theirs = pty.openpty()
    environment = os.environ | {"XDG_STATE_HOME": str(state_folder), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    # setsid makes the terminal the controlling one, so that Ctrl-C becomes a signal.
    # A shell starts background jobs with that signal ignored, which env undoes.
    command = ["env", "--default-signal=INT", "setsid", "--ctty", HEADRACE, "chat", url, "--temperature", "0"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield Terminal(ours)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.skipif(sys.platform != "linux", reason="setsid is util-linux's")
def test_pasting_stopping_and_history_in_a_terminal(url, service, conversations, tmp_path, monkeypatch):
    history = tmp_path / "headrace" / "chat_history"
    with chat_in_terminal(url, tmp_path) as terminal:
        terminal.type_at_prompt("\x1b[200~  one\r\ttwo\r/exit\x1b[201~\r")
        terminal.expect(REPLY_END)
        terminal.type_at_prompt("one\r\ttwo\r")  # This is a paste in a terminal that does not mark it.
        terminal.expect(REPLY_END)
        assert [messages[-1].content[0] for messages in conversations] == ["  one\n\ttwo\n/exit", "one\n\ttwo"]

        terminal.type_at_prompt("/hlep\r")
        terminal.expect("there is no command /hlep")
        terminal.type_at_prompt("abandoned\x03")
        monkeypatch.setattr(service, "_eos_token_ids", set())  # Now no reply ends by itself.
        monkeypatch.setattr(service.generation_defaults, "max_new_tokens", None)
        terminal.type_at_prompt("Hello\r")
        terminal.expect("你好")
        terminal.type("\x03")
        terminal.expect("stopped")
        eventually(lambda: not service.engine.has_requests)
        assert conversations[-1][-1].content[0] == "Hello"
        terminal.type_at_prompt("/exit\r")
    assert "+one\n+\ttwo\n" in history.read_text() and history.stat().st_mode & 0o077 == 0
