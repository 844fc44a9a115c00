"""Runs one command in confinement, and ends it when its input closes or it takes too much memory.

It is started by its path, and so is never a candidate's copy. Its one argument is `Terms`, as JSON.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import struct
import sys
from pathlib import Path
from typing import TypedDict

import psutil

POLL_SECONDS = 0.25
# From Linux's headers.
NEW_MOUNTS, NEW_IPC, NEW_USER, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
BIND, RECURSIVE, PRIVATE, NO_EXECUTION = 0x1000, 0x4000, 0x40000, 0xE
MOUNT_SETATTR, HERE, AT_RECURSIVE, READ_ONLY = 442, -100, 0x8000, 1
SET_INTERFACE_FLAGS, UP = 0x8914, 0x41
SET_DEATH_SIGNAL, DROP_CAPABILITY, NO_NEW_PRIVILEGES = 1, 24, 38

libc = ctypes.CDLL(None, use_errno=True)


class SandboxConfig(TypedDict):
    command: list[str]
    memory: int
    isolated: bool
    hidden: list[str]  # folders that look empty,
    readable: list[str]  # but for these within them
    writable: str  # the one folder that is


def _call(name: str, *arguments: object) -> None:
    if getattr(libc, name)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str, flags: int = 0) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, None)


def _set_read_only(path: str, wanted: bool) -> None:
    attributes = struct.pack("4Q", READ_ONLY * wanted, READ_ONLY * (not wanted), 0, 0)
    _call("syscall", MOUNT_SETATTR, HERE, os.fsencode(path), AT_RECURSIVE * wanted, attributes, len(attributes))


def _leave_the_machine() -> None:
    """The next child is the first process of its own world: it sees no other, and its end ends all that it began."""
    user, group = os.getuid(), os.getgid()
    _call("unshare", NEW_USER | NEW_NETWORK | NEW_PIDS | NEW_IPC)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))


def _narrow_the_files(terms: SandboxConfig) -> None:
    _call("unshare", NEW_MOUNTS)
    _mount("", "/", "", RECURSIVE | PRIVATE)
    _mount("proc", "/proc", "proc", NO_EXECUTION)
    shown = {path: os.open(path, os.O_PATH) for path in (*sorted(terms["readable"]), terms["writable"])}
    for folder in (*terms["hidden"], "/dev/shm"):
        if Path(folder).is_dir():
            _mount("tmpfs", folder, "tmpfs")
    for path, handle in shown.items():
        if Path(source := f"/proc/self/fd/{handle}").is_dir():
            Path(path).mkdir(parents=True, exist_ok=True)
        elif not Path(path).exists():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).touch()
        _mount(source, path, "", BIND | RECURSIVE)
    _set_read_only("/", True)
    for folder in (terms["writable"], "/dev/shm"):
        _set_read_only(folder, False)
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        _call("prctl", DROP_CAPABILITY, capability, 0, 0, 0)  # or root could undo all this
    _call("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("prctl", SET_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)


def _become(terms: SandboxConfig) -> None:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if terms["isolated"]:
            _narrow_the_files(terms)
        os.chdir(terms["writable"])
        os.execvp(terms["command"][0], terms["command"])
    except OSError as error:
        print(f"error: cannot start {terms['command'][0]}: {error}", file=sys.stderr)
    finally:
        os._exit(127)


def resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def main() -> int:
    terms: SandboxConfig = json.loads(sys.argv[1])
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # for one that outruns the polling
    if terms["isolated"]:
        _leave_the_machine()
    if not (child := os.fork()):
        _become(terms)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    os.set_blocking((ended := os.pipe())[1], False)
    signal.set_wakeup_fd(ended[1], warn_on_full_buffer=False)
    family: list[psutil.Process] = []
    try:
        while not (status := os.waitpid(child, os.WNOHANG))[0]:
            family = psutil.Process().children(recursive=True)
            if resident_bytes(family) > terms["memory"]:
                print(f"\nerror: it took more than {terms['memory'] / 1e9:.2f} GB of memory", file=sys.stderr)
                return 1
            ready = select.select([0, ended[0]], [], [], POLL_SECONDS)[0]
            if 0 in ready:
                return 1
            if ready:
                os.read(ended[0], 1024)
    finally:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.waitpid(child, 0)  # until its memory is free
    if (code := os.waitstatus_to_exitcode(status[1])) < 0:
        print(f"\nerror: it was ended by signal {-code} ({signal.strsignal(-code)})", file=sys.stderr)
    return abs(code)


if __name__ == "__main__":
    sys.exit(main())
