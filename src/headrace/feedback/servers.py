"""Reaching an OpenAI-compatible server, or starting Headrace's own on loopback."""

import contextlib
import logging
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

PATIENCE = httpx.Timeout(3600, connect=10)
STOP_SECONDS = 30


@dataclass(frozen=True)
class ServerClient:
    url: str  # without /v1
    api_key: str | None = None
    model: str = ""
    vocab_size: int = 32000  # for a server that does not say; no model in use has fewer tokens

    @property
    def client_options(self) -> dict[str, Any]:
        """For a client. A proxy from the environment would be measured along with the server, so none is used."""
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return dict(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)

    def post(self, route: str, body: dict[str, Any]) -> bytes:
        return self.request("POST", route, body).content

    def request(self, method: str, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            with httpx.Client(**self.client_options) as client:
                response = client.request(method, route, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise LoadError(f"cannot reach {self.url}: {error}") from error
        if not response.is_success:
            raise LoadError(f"{self.url}{route} answered {response.status_code}: {response.text[:300]}")
        return response


@contextlib.contextmanager
def connect_to(target: Target) -> Iterator[ServerClient]:
    with contextlib.nullcontext(target.name) if target.is_url else _started(target) as url:
        server = ServerClient(url.rstrip("/").removesuffix("/v1"), target.api_key)
        try:
            model = server.request("GET", "/v1/models").json()["data"][0]
            size = model.get("vocab_size") or (model.get("meta") or {}).get("n_vocab")  # ours, or llama.cpp's
            server = replace(server, model=model["id"], vocab_size=int(size or server.vocab_size))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LoadError(f"{server.url}/v1/models lists no model in OpenAI's form") from error
        yield server


@contextlib.contextmanager
def _started(target: Target) -> Iterator[str]:
    log.info("Starting %s", target)
    command = [sys.executable, "-m", "headrace", *target.arguments("serve", "--port", 0)]
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process,
    ):
        try:
            while True:
                has_ended, said = process.poll() is not None, Path(output.name).read_text(errors="replace")
                if has_ended:
                    reason = said.strip().rpartition("\n")[2].removeprefix("error: ")
                    raise LoadError(reason or f"the server ended with status {process.returncode}")
                if address := re.search(r"^Serving .* at (http://\S+)\n", said, re.MULTILINE):
                    break
                time.sleep(0.05)
            yield address[1]
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()
