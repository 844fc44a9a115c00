"""Connects to an OpenAI-compatible server, after starting `headrace serve` on loopback if the target is a model."""

import contextlib
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx

from headrace.core.errors import LoadError
from headrace.feedback.target import Target

log = logging.getLogger(__name__)

REQUEST_TIMEOUT = httpx.Timeout(3600, connect=10)
STOP_SECONDS = 30  # A server that was started here gets this long to exit before it is killed.


@dataclass(frozen=True)
class ServerClient:
    """The address of a running server and what is known about its model, with methods to send it requests."""

    url: str  # The base URL, without /v1.
    api_key: str | None = None
    model: str = ""
    vocab_size: int = 32000  # The default is for a server that does not report it. No model in use has fewer tokens.

    @property
    def client_options(self) -> dict[str, Any]:
        """The arguments for an httpx client. It ignores proxy variables, or a proxy would be measured too."""
        headers = {b"Authorization": os.fsencode(f"Bearer {self.api_key.strip()}")} if self.api_key else {}
        return dict(base_url=self.url, headers=headers, timeout=REQUEST_TIMEOUT, trust_env=False)

    def post(self, route: str, body: dict[str, Any]) -> bytes:
        return self.request("POST", route, body).content

    def request(self, method: str, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        """Sends one request. Raises LoadError if the server cannot be reached or answers with an error."""
        try:
            with httpx.Client(**self.client_options) as client:
                response = client.request(method, route, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise LoadError(f"cannot reach {self.url}: {error}") from error
        if response.status_code == httpx.codes.UNAUTHORIZED and not self.api_key:
            raise LoadError(f"{self.url} needs its API key: set HEADRACE_API_KEY, or give --api-key")
        if not response.is_success:
            raise LoadError(f"{self.url}{route} answered {response.status_code}: {response.text[:300]}")
        return response


@contextlib.contextmanager
def connect_to(target: Target) -> Iterator[ServerClient]:
    """Yields a client for the target's URL, or for a server of the target's model that runs until the block ends."""
    with contextlib.nullcontext(target.name) if target.is_url else _start_server(target) as url:
        server = ServerClient(url.rstrip("/").removesuffix("/v1"), target.api_key)
        try:
            model = server.request("GET", "/v1/models").json()["data"][0]
            # Headrace reports `vocab_size`, and llama.cpp reports `meta.n_vocab`.
            vocab_size = model.get("vocab_size") or (model.get("meta") or {}).get("n_vocab")
            server = replace(server, model=model["id"], vocab_size=int(vocab_size or server.vocab_size))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LoadError(f"{server.url}/v1/models lists no model in OpenAI's form") from error
        yield server


@contextlib.contextmanager
def _start_server(target: Target) -> Iterator[str]:
    """Runs `headrace serve` on a free port in a child process, and yields its URL."""
    log.info("Starting %s", target)
    command = [sys.executable, "-m", "headrace", *target.arguments("serve", "--port", 0)]
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process,
    ):
        try:
            yield wait_for_url(process, Path(output.name))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()


def wait_for_url(process: subprocess.Popen[bytes], output_path: Path) -> str:
    """Polls a starting server's output until it prints its URL. If it exits first, its last line is the error."""
    while True:
        has_exited = process.poll() is not None
        output = output_path.read_text(errors="replace")
        if has_exited:
            reason = output.strip().rpartition("\n")[2].removeprefix("error: ")
            raise LoadError(reason or f"the server ended with status {process.returncode}")
        match = re.search(r"^Serving .* at (http://\S+)\n", output, re.MULTILINE)
        if match:
            return match[1]
        time.sleep(0.05)
