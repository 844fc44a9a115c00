"""Two Ray nodes in network namespaces of their own, joined by a slow link that can be cut. They can reach nothing else.

It needs Linux, `unshare`, `nsenter` and `ip`. The link is a pair of TUN devices, since not every kernel has netem.
"""

import contextlib
import fcntl
import os
import secrets
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import psutil

from benchmarks.split import until
from headrace.cluster.joining import MIN_OBJECT_STORE_BYTES, quiet_environment

HOSTS = ("192.0.2.1", "192.0.2.2")  # This range is reserved for documentation.
HEAD_ADDRESS = f"{HOSTS[0]}:6379"
MTU = 60_000  # Large packets keep the Python relay from taking much of a core.
TUNSETIFF = 0x400454CA
IFF_TUN_WITHOUT_HEADER = 0x1001
INSIDE_VARIABLE = "HEADRACE_BENCHMARK_NAMESPACE"


def enter_own_namespace(module: str) -> None:
    """Runs the program again in a new network namespace, which becomes the first node's. It returns only in there."""
    if INSIDE_VARIABLE not in os.environ:
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", "--net", *as_root, sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe("unshare", command, os.environ | {INSIDE_VARIABLE: "1"})


class DelayedLink:
    """Carries packets between two TUN devices, each `delay_seconds` late. While `is_cut` is set, it drops them."""

    def __init__(self, delay_seconds: float) -> None:
        self.is_cut = False
        self._delay_seconds = delay_seconds
        self._devices = [_open_tun(f"link{index}") for index in range(2)]

    def start(self) -> None:
        for source, target in (self._devices, self._devices[::-1]):
            packets: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
            threading.Thread(target=self._receive, args=(source, packets), daemon=True).start()
            threading.Thread(target=self._deliver, args=(target, packets), daemon=True).start()

    def _receive(self, device: int, packets: SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):  # The device goes away with its namespace.
            while True:
                packet = os.read(device, MTU)
                if not self.is_cut:
                    packets.put((time.monotonic() + self._delay_seconds, packet))

    def _deliver(self, device: int, packets: SimpleQueue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):
            while True:
                due, packet = packets.get()
                time.sleep(max(0.0, due - time.monotonic()))
                os.write(device, packet)


@dataclass(frozen=True)
class TwoNodes:
    link: DelayedLink
    environment: dict[str, str]  # A server needs this in order to join at HEAD_ADDRESS.


@contextlib.contextmanager
def two_nodes(delay_seconds: float) -> Iterator[TwoNodes]:
    """Call `enter_own_namespace` first. Each node has one CPU."""
    assert INSIDE_VARIABLE in os.environ
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp"))
        stack.callback(_kill_descendants)
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        prefixes = [[], ["nsenter", "--net", "--target", str(holder.pid)]]
        link = DelayedLink(delay_seconds)
        subprocess.run(["ip", "link", "set", "link1", "netns", str(holder.pid)], check=True)
        for index, prefix in enumerate(prefixes):
            for command in (
                "link set lo up",
                f"address add {HOSTS[index]}/24 dev link{index}",
                f"link set link{index} mtu {MTU} up",
                f"route add default dev link{index}",  # Ray finds a node's own address by the default route.
            ):
                subprocess.run([*prefix, "ip", *command.split()], check=True)
        link.start()

        environment = os.environ | quiet_environment(Path(home))
        del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": home}
        roles = [["--head", "--port", "6379", "--include-dashboard", "false"], ["--address", HEAD_ADDRESS]]
        for prefix, host, role in zip(prefixes, HOSTS, roles, strict=True):
            _start_ray([*prefix, str(Path(sys.executable).with_name("ray")), "start", *role], host, environment)
        yield TwoNodes(link, environment)


def _start_ray(command: list[str], host: str, environment: dict[str, str]) -> None:
    """With --block, Ray's processes stay descendants of this one."""
    settings = ["--node-ip-address", host, "--num-cpus", "1", "--resources", '{"TPU": 0}', "--block"]
    settings += ["--object-store-memory", str(MIN_OBJECT_STORE_BYTES)]
    process = subprocess.Popen(
        [*command, *settings], env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=subprocess.PIPE, text=True
    )
    assert process.stdout
    if not any("Ray runtime started" in line for line in process.stdout):
        raise RuntimeError(f"Ray did not start on {host}")


def _open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TUN_WITHOUT_HEADER))
    return device


def _kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)
