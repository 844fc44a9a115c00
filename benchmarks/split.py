"""A split service as a user starts it, and what can be asked of it from outside."""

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

Answer = TypeVar("Answer")


class Served:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self._log = process, log

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def connect(self) -> "Served":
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
        """Every worker is up, and holds nothing."""
        loads = [(worker["state"], worker["load"]) for worker in self.workers()]
        return all(state == "ready" and not any(v for k, v in own.items() if k != "blocks") for state, own in loads)

    def stream(self, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The first choice of each event."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        with self.http.stream("POST", route, json={**body, "stream": True}) as response:
            response.raise_for_status()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield (event := json.loads(line[6:])).get("choices", [event])[0]


@contextlib.contextmanager
def started(model: object, *flags: object, environment: Mapping[str, str] | None = None) -> Iterator[Served]:
    """It has yet to `connect`, so that several can load at once."""
    command = [sys.executable, "-m", "headrace", "serve", str(model), "--port", "0", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            yield Served(process, Path(log.name))
        finally:
            process.terminate()


def until(condition: Callable[[], Answer | None], seconds: float = 120, pause: float = 0.02) -> Answer:
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited for {seconds} seconds")
        time.sleep(pause)
    return answer
