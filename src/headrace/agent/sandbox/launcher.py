"""A script that runs one command in Linux namespaces, and kills it if it uses too much memory or stdin closes.

Its only argument is a `SandboxConfig` as JSON. It is started by its file path and imports nothing from Headrace, so a
candidate's copy of the source can never replace it.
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
STDIN = 0

# These constants have the names and values of Linux's headers.
CLONE_NEWNS = 0x20000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
SYS_MOUNT_SETATTR = 442
AT_FDCWD = -100
AT_RECURSIVE = 0x8000
MOUNT_ATTR_RDONLY = 0x1
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1
IFF_RUNNING = 0x40
PR_SET_PDEATHSIG = 1
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38

libc = ctypes.CDLL(None, use_errno=True)


class SandboxConfig(TypedDict):
    command: list[str]
    max_memory_bytes: int
    isolated: bool  # If False, no namespace is used and the three fields below only set the working folder.
    hidden: list[str]  # These folders look empty.
    readable: list[str]  # These paths inside the hidden folders stay readable.
    writable: str  # The only folder that the command can write to, apart from a private /dev/shm.


def _call_libc(name: str, *arguments: object) -> None:
    converted = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    if getattr(libc, name)(*converted) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, filesystem: str, flags: int = 0) -> None:
    _call_libc("mount", os.fsencode(source), os.fsencode(target), filesystem.encode(), flags, None)


def _mount_setattr(path: str, flags: int = 0, attr_set: int = 0, attr_clr: int = 0) -> None:
    mount_attr = struct.pack("4Q", attr_set, attr_clr, 0, 0)
    _call_libc("syscall", SYS_MOUNT_SETATTR, AT_FDCWD, os.fsencode(path), flags, mount_attr, len(mount_attr))


def _enter_namespaces() -> None:
    """Enter new user, network, PID and IPC namespaces, and bring up the private loopback interface.

    The next child becomes PID 1 of its namespace. It sees no outside process, and its exit kills all its descendants.
    """
    uid = os.getuid()
    gid = os.getgid()
    _call_libc("unshare", CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWIPC)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP | IFF_RUNNING))


def _restrict_filesystem(config: SandboxConfig) -> None:
    """In a new mount namespace, hide the hidden folders and make everything else read-only."""
    _call_libc("unshare", CLONE_NEWNS)
    _mount("", "/", "", MS_REC | MS_PRIVATE)
    _mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)

    # The paths that stay visible are opened before an empty tmpfs covers them, and then bind-mounted back.
    descriptors = {path: os.open(path, os.O_PATH) for path in (*sorted(config["readable"]), config["writable"])}
    for folder in (*config["hidden"], "/dev/shm"):
        if Path(folder).is_dir():
            _mount("tmpfs", folder, "tmpfs")
    for path, descriptor in descriptors.items():
        source = f"/proc/self/fd/{descriptor}"
        if Path(source).is_dir():
            Path(path).mkdir(parents=True, exist_ok=True)
        elif not Path(path).exists():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).touch()
        _mount(source, path, "", MS_BIND | MS_REC)

    _mount_setattr("/", AT_RECURSIVE, attr_set=MOUNT_ATTR_RDONLY)
    for folder in (config["writable"], "/dev/shm"):
        _mount_setattr(folder, attr_clr=MOUNT_ATTR_RDONLY)


def _drop_privileges() -> None:
    """Drop every capability, or a command that runs as root could undo the mounts."""
    last_capability = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    for capability in range(last_capability + 1):
        _call_libc("prctl", PR_CAPBSET_DROP, capability, 0, 0, 0)
    _call_libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _exec_command(config: SandboxConfig) -> None:
    """Replace the forked child with the command. This never returns."""
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
        if config["isolated"]:
            _restrict_filesystem(config)
            _drop_privileges()
            # The kernel kills the command if the launcher itself is killed.
            _call_libc("prctl", PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        os.chdir(config["writable"])
        os.execvp(config["command"][0], config["command"])
    except OSError as error:
        print(f"error: cannot start {config['command'][0]}: {error}", file=sys.stderr)
    finally:
        os._exit(127)


def total_resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _supervise(child_pid: int, max_memory_bytes: int) -> int:
    """Wait for the command and return its exit status. Whatever happens, none of its processes is left running."""
    # SIGCHLD writes to this pipe, so that select() returns as soon as the command exits.
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)

    descendants: list[psutil.Process] = []
    try:
        while True:
            exited_pid, wait_status = os.waitpid(child_pid, os.WNOHANG)
            if exited_pid:
                break
            descendants = psutil.Process().children(recursive=True)
            if total_resident_bytes(descendants) > max_memory_bytes:
                print(f"\nerror: it took more than {max_memory_bytes / 1e9:.2f} GB of memory", file=sys.stderr)
                return 1
            readable, _, _ = select.select([STDIN, wakeup_reader], [], [], POLL_SECONDS)
            if STDIN in readable:  # The parent never writes to stdin, so it has closed the pipe or died.
                return 1
            if wakeup_reader in readable:
                os.read(wakeup_reader, 1024)
    finally:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(OSError):
            os.killpg(child_pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.waitpid(child_pid, 0)  # When this returns, the command's memory is free for the next one.

    exit_code = os.waitstatus_to_exitcode(wait_status)
    if exit_code < 0:
        print(f"\nerror: it was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})", file=sys.stderr)
    return abs(exit_code)


def main() -> int:
    config: SandboxConfig = json.loads(sys.argv[1])
    # If the command allocates faster than the polling notices, the kernel's OOM killer should choose it first.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if config["isolated"]:
        _enter_namespaces()
    child_pid = os.fork()
    if child_pid == 0:
        _exec_command(config)
    return _supervise(child_pid, config["max_memory_bytes"])


if __name__ == "__main__":
    sys.exit(main())
