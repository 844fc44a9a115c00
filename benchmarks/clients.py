"""Runs real coding agents against the server, through a tool loop and then a second turn of the same session.

The model is the toy behind GLM-5.3-Flash's released template, and its replies are scripted. Each agent is pointed at
loopback with its telemetry off; to be sure that it reaches nothing else, run this under `unshare -n`, after
`ip link set lo up`. Agents that are not on the PATH are skipped.
"""

import argparse
import json
import logging
import logging.handlers
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.hosting import serve_in_thread
from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.service.local import LocalService
from headrace.text.conversation import Conversation
from standins.scripts import scripted
from standins.templates import toy_with_template

MODEL = "glm"
KEY = "secret"
CONTEXT_TOKENS = 131072
OUTPUT_TOKENS = 32000
TIMEOUT_MS = 1_800_000
QUESTIONS = "What does note.txt say?", "Thank you."
# Maps the name of each agent's shell tool to the argument that takes the command.
SHELL_TOOLS = {"Bash": "command", "bash": "command", "exec_command": "cmd", "shell_command": "command"}


@dataclass(frozen=True)
class Agent:
    """How to run one coding agent. The question is appended to each command."""

    start_command: list[str]
    resume_command: list[str]
    environment: dict[str, str]


def claude(url: str, home: Path) -> Agent:
    names = ("MODEL", "DEFAULT_OPUS_MODEL", "DEFAULT_SONNET_MODEL", "DEFAULT_HAIKU_MODEL")
    environment = {f"ANTHROPIC_{name}": MODEL for name in names} | {"ANTHROPIC_BASE_URL": url}
    environment |= {"ANTHROPIC_AUTH_TOKEN": KEY, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(CONTEXT_TOKENS)
    environment |= dict.fromkeys(("CLAUDE_STREAM_IDLE_TIMEOUT_MS", "API_TIMEOUT_MS"), str(TIMEOUT_MS))
    command = ["claude", "--allowedTools=Bash(cat note.txt)", "-p"]
    return Agent(command, [*command, "--continue"], environment)


def codex(url: str, home: Path) -> Agent:
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(
        f'model = "{MODEL}"\nmodel_provider = "headrace"\ncheck_for_update_on_startup = false\n'
        f"model_context_window = {CONTEXT_TOKENS}\n"
        "[analytics]\nenabled = false\n"
        f'[model_providers.headrace]\nname = "Headrace"\nbase_url = "{url}/v1"\nenv_key = "HEADRACE_API_KEY"\n'
    )
    command = ["codex", "exec", "--skip-git-repo-check"]
    return Agent(command, [*command, "resume", "--last"], {"HEADRACE_API_KEY": KEY})


def opencode(url: str, home: Path) -> Agent:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1", "apiKey": KEY}}
    limit = {"context": CONTEXT_TOKENS, "output": OUTPUT_TOKENS}
    provider |= {"models": {MODEL: {"limit": limit, "interleaved": {"field": "reasoning_content"}}}}
    config = {
        "provider": {"headrace": provider},
        "model": f"headrace/{MODEL}",
        "autoupdate": False,
        "share": "disabled",
    }
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")}
    environment |= {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "npm_config_offline": "true"}
    return Agent(["opencode", "run"], ["opencode", "run", "--continue"], environment)


def reply(conversation: Conversation) -> str:
    """Returns the scripted output. The model first runs `cat`, and then repeats the word that this printed."""
    tool_messages = [message for message in conversation.messages if message.role == "tool"]
    results = " ".join(str(part) for message in tool_messages for part in message.content)
    shell = next((tool for tool in conversation.tools if tool.name in SHELL_TOOLS), None)
    if results or not shell:
        return f"I have it.</think>It says {' '.join(re.findall(r'word-[0-9a-f]+', results)) or 'nothing'}."
    arguments = dict.fromkeys(shell.parameters.get("required", ()), "Read it") | {
        SHELL_TOOLS[shell.name]: "cat note.txt"
    }
    written = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"I will read it.</think><tool_call>{shell.name}{written}</tool_call>"


def try_agent(name: str, url: str, access_log: list[logging.LogRecord]) -> list[str]:
    """Runs an agent through both questions, and returns its row of the table from the server's access log."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        word = f"word-{secrets.token_hex(4)}"
        agent = AGENTS[name](url, home)
        work = home / "work"
        work.mkdir()
        (work / "note.txt").write_text(word)
        environment = {"PATH": os.environ["PATH"], "HOME": folder} | agent.environment

        def run(*command: str) -> str:
            done = subprocess.run(
                command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
            )
            if done.returncode or (word not in done.stdout and "--version" not in command):
                raise RuntimeError(f"{name} failed:\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}")
            return done.stdout

        access_log.clear()
        version = re.search(r"[\d.]+", run(name, "--version"))[0]
        for command, question in zip((agent.start_command, agent.resume_command), QUESTIONS, strict=True):
            run(*command, question)
    lines = [record.getMessage() for record in access_log if re.search(r" POST \S+ \d{3} ", record.getMessage())]
    counts = (re.search(r"(\d+) tokens in, (\d+) of them", line) for line in lines)
    hits = [f"{int(found[2]):,} of {int(found[1]):,}" for found in counts if found]
    errors = [line for line in lines if " 200 " not in line]
    return [f"{name} {version}", "; ".join(errors) or "none", "; ".join(hits)]


AGENTS = {agent.__name__: agent for agent in (opencode, codex, claude)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", nargs="*", default=list(AGENTS))
    names = filter(shutil.which, parser.parse_args().agents)
    log = logging.getLogger("headrace.api.access_log")
    handler = logging.handlers.BufferingHandler(10**6)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    with tempfile.TemporaryDirectory() as folder:
        service = LocalService(
            toy_with_template("glm5_3_flash", Path(folder)), Options(max_model_len=CONTEXT_TOKENS), MODEL
        )
        with serve_in_thread(service, KEY) as url, scripted(service, reply):
            rows = [try_agent(name, url, handler.buffer) for name in names]
    print_table(["Agent", "Errors", "Prompt tokens from the cache, in each request"], rows)


if __name__ == "__main__":
    main()
