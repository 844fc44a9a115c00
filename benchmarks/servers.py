"""Starts servers on loopback and sends them completions."""

import contextlib
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from benchmarks import peer
from benchmarks.models import WORK
from headrace.core.state import PAGE_TOKENS

HEADRACE = Path(sys.executable).with_name("headrace")
START_SECONDS = 900


@dataclass
class Server:
    name: str
    pid: int
    client: httpx.Client
    log: Path | None = None  # The file that has its output while it runs.

    def complete(self, prompt: list[int], tokens: int, **fields: Any) -> dict[str, Any]:
        """Returns a completion of exactly this many tokens, which is greedy unless the fields say otherwise."""
        body = dict(prompt=prompt, max_tokens=tokens, temperature=0, ignore_eos=True) | fields
        reply: dict[str, Any] = self.client.post("/v1/completions", json=body).raise_for_status().json()
        usage = reply["usage"]
        if usage["completion_tokens"] != tokens or usage["prompt_tokens"] != len(prompt):
            raise RuntimeError(f"{self.name} did other work than {len(prompt)} tokens in and {tokens} out: {usage}")
        return reply

    def seconds_for(self, prompts: list[list[int]], tokens: int) -> float:
        """Sends all these prompts at once, and returns the seconds until the last request has ended."""
        with ThreadPoolExecutor(len(prompts)) as threads:
            started = time.perf_counter()
            list(threads.map(lambda prompt: self.complete(prompt, tokens), prompts))
            return time.perf_counter() - started

    def metric(self, name: str) -> float:
        return float(re.search(rf"^{name}\S* (\S+)$", self.client.get("/metrics").text, re.MULTILINE)[1])

    def peak_memory(self) -> int:
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])

    def cache_tokens(self) -> int:
        """Returns how many tokens of KV cache Headrace's block pool would hold, if it held nothing else."""
        return PAGE_TOKENS * int(re.search(r'num_gpu_blocks="(\d+)"', self.client.get("/metrics").text)[1])


def headrace(
    folder: Path, threads: int, *flags: str, program: str | None = None
) -> contextlib.AbstractContextManager[Server]:
    """Starts `headrace serve`. If a `program` is given, that Python source runs in place of the `headrace` command."""
    launch = [sys.executable, "-c", program] if program else [HEADRACE]
    command = [*launch, "serve", folder, "--threads", str(threads), *flags]
    return _running(" ".join(["Headrace", *flags]), command)


def llama_cpp(folder: Path, threads: int, format: str, *flags: str) -> contextlib.AbstractContextManager[Server]:
    command = [peer.binary("llama-server"), "-m", peer.converted(folder, format), "-t", str(threads), *flags]
    return _running(" ".join(["llama.cpp", format, *flags]), command, peer.environment())


def llama_cpp_on_file(path: Path, threads: int, *flags: str) -> contextlib.AbstractContextManager[Server]:
    command = [peer.binary("llama-server"), "-m", path, "-t", str(threads), *flags]
    return _running(" ".join(["llama.cpp", *flags]), command, peer.environment())


@contextlib.contextmanager
def _running(name: str, command: list[str | Path], environment: dict[str, str] | None = None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    WORK.mkdir(parents=True, exist_ok=True)
    log = WORK / f"server-{port}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=output, stderr=output, env=environment
        ) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False, headers={"Connection": "close"}
        ) as client,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_healthy(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{name} did not start; see {log}")
                time.sleep(0.02)
            yield Server(name, process.pid, client, log)
        finally:
            process.terminate()
    log.unlink()


def _is_healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
