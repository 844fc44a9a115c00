"""Starts `headrace serve` as a user would, and queries it over HTTP, for the tests and benchmarks of a cluster."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import httpx
from prometheus_client.parser import text_string_to_metric_families

Result = TypeVar("Result")


class ServerProcess:
    """A running server, and its log."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        self._log = log

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def connect(self) -> "ServerProcess":
        """Waits until the server is listening, and makes an HTTP client for it."""

        def address() -> re.Match[str] | None:
            if self.process.poll() is not None:
                raise RuntimeError(self.log)
            return re.search(r"^Serving .* at (http://\S+)/v1\n", self.log, re.MULTILINE)

        self.url = until(address, 600)[1]
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=600, headers={"x-api-key": "key"})
        return self

    def workers(self, role: str | None = None) -> list[dict[str, Any]]:
        return [worker for worker in self.http.get("/workers").json() if role in (None, worker["role"])]

    def metric(self, name: str) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def is_idle(self) -> bool:
        """Whether every worker is ready, and has no request and no block in use."""
        for worker in self.workers():
            has_load = any(worker["load"][name] for name in ("running", "waiting", "backlog", "used_blocks"))
            if worker["state"] != "ready" or has_load:
                return False
        return True

    def stream(self, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Streams a request, and yields the first choice of each event, or the event itself if it is an error."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        with self.http.stream("POST", route, json={**body, "stream": True}) as response:
            response.raise_for_status()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    yield event.get("choices", [event])[0]


@contextlib.contextmanager
def started(model: object, *flags: object, environment: Mapping[str, str] | None = None) -> Iterator[ServerProcess]:
    """Starts a server without waiting for it, so that several can load at once. Call `connect` before using it."""
    command = [sys.executable, "-m", "headrace", "serve", str(model), "--port", "0", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            yield ServerProcess(process, Path(log.name))
        finally:
            process.terminate()


def until(condition: Callable[[], Result | None], seconds: float = 120, pause: float = 0.02) -> Result:
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited for {seconds} seconds")
        time.sleep(pause)
    return result
