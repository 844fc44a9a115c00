"""Joins a Ray cluster, or starts a private one that contacts nothing and listens only on loopback."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from headrace.core.errors import LoadError
from headrace.core.system import available_memory, usable_threads

MIN_OBJECT_STORE_BYTES = 80 << 20  # that Ray takes; nothing large goes through it
LONGEST_FOLDER = 20  # characters: Ray's sockets are far below it, and a socket's path may have 107
CONNECT_SECONDS = 5


def quiet_environment(home: Path) -> dict[str, str]:
    """For the processes of a new Ray. Without this file in its home, its head asks cloud metadata addresses where it
    runs, even with statistics off."""
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so it takes loopback for this machine's address
        "RAY_worker_niceness": "0",
    }


@contextlib.contextmanager
def ray_session(address: str | None) -> Iterator[Mapping[str, str]]:
    """Before anything imports Ray, which reads its settings then. Gives what to set in the processes that it starts."""
    if not importlib.util.find_spec("ray"):
        raise LoadError("--decode needs the extra `cluster`: pip install 'headrace[cluster]'")
    for name in ("RAY_DEDUP_LOGS", "RAY_COLOR_PREFIX"):  # workers' lines arrive whole and plain
        os.environ.setdefault(name, "0")
    with contextlib.ExitStack() as stack:
        if address:
            _check(address)
            stack.enter_context(_session(address))
            yield {}
            return
        place = tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_FOLDER else "/tmp"
        home, own = stack.enter_context(tempfile.TemporaryDirectory("", "ray-", place, True)), str(Path.home())
        # Ray's ports run the code that they are sent, so other users of this machine must be kept out.
        os.environ.update(quiet_environment(Path(home)), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        settings = dict(include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=home)
        sizes = dict(num_cpus=usable_threads(), _memory=available_memory(), object_store_memory=MIN_OBJECT_STORE_BYTES)
        earlier_children = set(psutil.Process().children())
        ray_processes: list[psutil.Process] = []
        stack.callback(_kill, ray_processes)
        try:
            with _sigterm_blocked():
                # Given no number of TPUs, Ray may ask a metadata address about them.
                stack.enter_context(_session("local", resources={"TPU": 0}, **settings, **sizes))
        finally:
            os.environ["HOME"] = own
        ray_processes += set(psutil.Process().children()) - earlier_children
        stack.callback(_note_descendants, ray_processes)
        yield {"HOME": own}  # where the hub's cache is


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Processes that are started meanwhile inherit the mask, as do theirs, so SIGTERM never reaches them.

    systemd signals every process of a unit at once, and the server needs its workers in order to drain.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _note_descendants(processes: list[psutil.Process]) -> None:
    """Before Ray shuts down, while they still have their parents."""
    for process in list(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += process.children(recursive=True)


def _kill(processes: list[psutil.Process]) -> None:
    """After Ray has shut down. Its own SIGTERM does not reach them either."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _check(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address.startswith("ray://"):
        raise LoadError("--ray-address must be the head's host and port: a front end runs on a node of the cluster")
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (ValueError, OverflowError) as error:
        raise LoadError(f"--ray-address takes HOST:PORT or auto, not {address!r}") from error
    except OSError as error:
        raise LoadError(f"no Ray answers at {address}: {error.strerror or error}") from error


@contextlib.contextmanager
def _session(address: str, **settings: object) -> Iterator[None]:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, **settings)  # type: ignore[arg-type]
    except Exception as error:
        ray.shutdown()
        raise LoadError(f"cannot {'start' if address == 'local' else 'join'} Ray: {error}") from error
    if threading.current_thread() is threading.main_thread():  # Ray's handler would skip our own clearing up
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        ray.shutdown()
