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

MIN_OBJECT_STORE_BYTES = 80 << 20  # Ray accepts no less. Headrace puts nothing large in the object store.
# Ray makes Unix sockets deep inside its temporary folder, and a socket's path may have only 107 characters.
MAX_TEMP_FOLDER_CHARACTERS = 20
CONNECT_TIMEOUT_SECONDS = 5


def quiet_environment(home: Path) -> dict[str, str]:
    """Prepares a home folder, and returns the environment in which a new Ray contacts nothing outside this machine."""
    # Without this file, Ray's head asks cloud metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This makes Ray use loopback as this machine's address.
        "RAY_worker_niceness": "0",
    }


@contextlib.contextmanager
def ray_session(address: str | None) -> Iterator[Mapping[str, str]]:
    """Connects to the Ray at `address`, or to a private one, and yields the environment that its actors should set.

    Enter it before anything imports Ray, because Ray reads its settings from the environment when it is imported.
    """
    if not importlib.util.find_spec("ray"):
        raise LoadError("Ray needs the extra `cluster`: pip install 'headrace[cluster]'")
    # With these off, Ray forwards every line that workers log, without colours.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    # A thread that calls Ray after the session has ended would otherwise start a new Ray, with Ray's own defaults.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    if address:
        _check_address(address)
        with _connected(address):
            yield {}
    else:
        user_home = str(Path.home())
        with _private_ray(user_home):
            yield {"HOME": user_home}  # Workers need the real home folder, which has the model hub's cache.


@contextlib.contextmanager
def _private_ray(user_home: str) -> Iterator[None]:
    """Starts a Ray with a temporary home folder, and afterwards kills every process that it started."""
    temp_root = tempfile.gettempdir()
    if len(temp_root) > MAX_TEMP_FOLDER_CHARACTERS:
        temp_root = "/tmp"
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="ray-", dir=temp_root, ignore_cleanup_errors=True)
        )
        os.environ.update(quiet_environment(Path(home)))
        # Ray's ports run any code that they are sent, so a token keeps this machine's other users out.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        connection = _connected(
            "local",
            resources={"TPU": 0},  # If it is given no number of TPUs, Ray may ask a metadata address about them.
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
            num_cpus=usable_threads(),
            _memory=available_memory(),
            object_store_memory=MIN_OBJECT_STORE_BYTES,
        )
        earlier_children = set(psutil.Process().children())
        ray_processes: list[psutil.Process] = []
        # On the way out, the stack lists Ray's processes, shuts Ray down, and then kills whatever is left.
        stack.callback(_kill, ray_processes)
        try:
            with _sigterm_blocked():
                stack.enter_context(connection)
        finally:
            os.environ["HOME"] = user_home
        ray_processes.extend(set(psutil.Process().children()) - earlier_children)
        stack.callback(_add_descendants, ray_processes)
        yield


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Blocks SIGTERM. Processes started in the block inherit the mask, as do theirs, so it never reaches them.

    systemd signals every process of a unit at once, and the server needs its workers to finish its running requests.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _add_descendants(processes: list[psutil.Process]) -> None:
    """Extends the list with its processes' descendants, which can be found only while their parents are alive."""
    for process in list(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.extend(process.children(recursive=True))


def _kill(processes: list[psutil.Process]) -> None:
    """Kills what Ray's shutdown has left. That uses SIGTERM, which these processes have blocked."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _check_address(address: str) -> None:
    """Refuses a wrong or unreachable address at once, since Ray itself would go on trying it for minutes."""
    if address.startswith("ray://"):
        raise LoadError("--ray-address must be the head's host and port: a front end runs on a node of the cluster")
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except (ValueError, OverflowError) as error:
        raise LoadError(f"--ray-address takes HOST:PORT or auto, not {address!r}") from error
    except OSError as error:
        raise LoadError(f"no Ray answers at {address}: {error.strerror or error}") from error


@contextlib.contextmanager
def _connected(address: str, **settings: object) -> Iterator[None]:
    """Runs the block between `ray.init` and `ray.shutdown`. The address `local` starts a new Ray."""
    import ray

    ignores_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN  # A worker does, so that the server can drain.
    try:
        ray.init(address, logging_level=logging.ERROR, **settings)  # type: ignore[arg-type]
    except Exception as error:
        ray.shutdown()
        action = "start" if address == "local" else "join"
        raise LoadError(f"cannot {action} Ray: {error}") from error
    if threading.current_thread() is threading.main_thread():
        # Ray has installed a SIGTERM handler that would skip Headrace's own clean-up.
        signal.signal(signal.SIGTERM, signal.SIG_IGN if ignores_sigterm else signal.default_int_handler)
    try:
        yield
    finally:
        ray.shutdown()
