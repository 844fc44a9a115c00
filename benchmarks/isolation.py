"""What one heavy request does to everyone else, and how much memory it takes. Linux only.

Each request is sent to a server on `tiny`, behind GLM-5.3-Flash's released template, while another process reads a
stream and polls /health. No request may stop either for more than 0.5 s, or take more than ten times its size (an
image's is its pixels, in RGB) plus 100 MB.

Memory is the rise of the peak resident set, less the growth of the KV cache, which
is part of --memory. The exit status is 1 if a request fails either bound or gets a 5xx.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import httpx

from benchmarks import servers
from benchmarks.heavy_requests import Case, all_cases
from benchmarks.models import WORK, model_folder
from benchmarks.report import print_table
from standins.templates import released_template

MAX_STALL_SECONDS = 0.5
SIZE_FACTOR = 10
ALLOWANCE_BYTES = 100_000_000
RESTART_BYTES = 20_000_000  # A server that has grown by this much is replaced, or its free heap would hide a peak.
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Result:
    case: Case
    status: str
    size: int
    stream_stall: float
    health_stall: float
    memory: int

    @property
    def memory_share(self) -> float:
        return self.memory / (SIZE_FACTOR * self.size + ALLOWANCE_BYTES)

    @property
    def has_passed(self) -> bool:
        stall = max(self.stream_stall, self.health_stall)
        return stall <= MAX_STALL_SECONDS and self.memory_share <= 1 and not self.status.startswith("5")


def watch(url: str, parent: Connection) -> None:
    """Runs in its own process, so that sending a large body cannot delay it. Each message ends one measurement."""
    arrivals: dict[str, list[float]] = {"stream": [], "health": []}

    def read_stream() -> None:
        body = {"prompt": "Count", "max_tokens": 1_000_000, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=None, trust_env=False) as response:
            for _ in response.iter_raw():
                arrivals["stream"].append(time.monotonic())

    def poll_health() -> None:
        with httpx.Client(timeout=None, trust_env=False) as client:
            while client.get(f"{url}/health").is_success:
                arrivals["health"].append(time.monotonic())
                time.sleep(POLL_SECONDS)

    for target in (read_stream, poll_health):
        threading.Thread(target=target, daemon=True).start()
    while min(map(len, arrivals.values())) < 10:
        time.sleep(POLL_SECONDS)
    while parent.recv():
        stalls = []
        for times in arrivals.values():
            stalls.append(max(b - a for a, b in itertools.pairwise([*times, time.monotonic()])))
            del times[:-1]
        parent.send(stalls)


class WatchedServer:
    def __init__(self, server: servers.Server, watcher: Connection) -> None:
        self._server = server
        self._watcher = watcher
        self._longest_stalls()
        self._first_resident = self._status("VmRSS") - self._cache_bytes()

    @property
    def has_grown(self) -> bool:
        return self._status("VmRSS") - self._cache_bytes() - self._first_resident > RESTART_BYTES

    def measure(self, case: Case, seconds: float) -> Result:
        body = case.body()
        Path(f"/proc/{self._server.pid}/clear_refs").write_text("5")  # This resets the peak.
        before = self._status("VmRSS") - self._cache_bytes()
        self._longest_stalls()
        status = self._send(case.route, body, seconds)
        deadline = time.monotonic() + 120
        while self._metric("headrace:open_requests") > 1 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        time.sleep(4 * POLL_SECONDS)
        stalls = self._longest_stalls()
        memory = self._status("VmHWM") - self._cache_bytes() - before
        return Result(case, status, len(body) + 3 * case.pixels, *stalls, max(0, memory))

    def _send(self, route: str, body: bytes, seconds: float) -> str:
        """Hangs up on a reply that is still running after `seconds`."""
        deadline = time.monotonic() + seconds
        with (
            contextlib.suppress(httpx.ReadTimeout),
            self._server.client.stream("POST", route, content=body, timeout=seconds) as response,
        ):
            if all(time.monotonic() < deadline for _ in response.iter_raw()):
                return str(response.status_code)
        return "running"

    def _longest_stalls(self) -> list[float]:
        self._watcher.send(True)
        return self._watcher.recv()

    def _status(self, field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self._server.pid}/status").read_text())[1])

    def _cache_bytes(self) -> int:
        """The KV cache is by far the largest mapping, and takes real memory only as it fills."""
        mappings = re.findall(r"^Size:\s*(\d+).*?^Rss:\s*(\d+)", self._smaps(), re.MULTILINE | re.DOTALL)
        return 1024 * int(max(mappings, key=lambda mapping: int(mapping[0]))[1])

    def _smaps(self) -> str:
        return Path(f"/proc/{self._server.pid}/smaps").read_text()

    def _metric(self, name: str) -> float:
        return float(re.search(rf"^{name}\S* (\S+)$", self._server.client.get("/metrics").text, re.MULTILINE)[1])


@contextlib.contextmanager
def watched_server(folder: Path) -> Iterator[WatchedServer]:
    with servers.headrace(folder, 1, "--memory", "6GB", "--shutdown-timeout", "0") as server:
        ours, theirs = multiprocessing.Pipe()
        watcher = multiprocessing.Process(target=watch, args=(str(server.client.base_url), theirs), daemon=True)
        watcher.start()
        try:
            yield WatchedServer(server, ours)
        finally:
            watcher.kill()
            watcher.join()


def measure_all(cases: list[Case], seconds: float) -> Iterator[Result]:
    folder = shutil.copytree(model_folder("tiny"), WORK / "tiny-released-template", dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(released_template("glm5_3_flash"), "utf-8")
    remaining = list(cases)
    while remaining:
        with watched_server(folder) as server:
            while remaining:
                yield server.measure(remaining.pop(0), seconds)
                if server.has_grown:
                    break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regex for the group and name of the requests to send")
    parser.add_argument("--seconds", type=float, default=20, help="hang up on a reply after this long")
    parser.add_argument("--thorough", action="store_true", help="send every kind of text in every field")
    arguments = parser.parse_args()
    cases = [case for case in all_cases(arguments.thorough) if re.search(arguments.only, f"{case.group} {case.name}")]
    results = []
    for result in measure_all(cases, arguments.seconds):
        results.append(result)
        print(
            f"{'ok  ' if result.has_passed else 'FAIL'} {result.case.group} {result.case.name}: {result.status}, "
            f"{result.size / 1e6:.1f} MB; stream {result.stream_stall:.2f} s, health {result.health_stall:.2f} s; "
            f"{result.memory / 1e6:.0f} MB, {result.memory_share:.0%} of its bound",
            flush=True,
        )
    rows = []
    for group, members in itertools.groupby(results, lambda result: result.case.group):
        own = list(members)
        rows.append(
            [
                group,
                f"{sum(result.has_passed for result in own)} of {len(own)}",
                f"{max(result.stream_stall for result in own):.2f} s",
                f"{max(result.health_stall for result in own):.2f} s",
                f"{max(result.memory_share for result in own):.0%}",
            ]
        )
    print_table(
        ["Requests", "Within the bounds", "Longest gap in a stream", "In /health", "Memory, of its bound"], rows
    )
    sys.exit(not all(result.has_passed for result in results))


if __name__ == "__main__":
    main()
