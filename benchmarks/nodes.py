"""Ray nodes on this machine's loopback, as a stand-in for a cluster. They contact nothing.

Run as a program, it starts them, prints the head's address, and stops them when its input ends.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from headrace.cluster.joining import MIN_OBJECT_STORE_BYTES, quiet_environment


@contextlib.contextmanager
def loopback_nodes(count: int) -> Iterator[tuple[str, dict[str, str]]]:
    """The address, and the environment that a front end needs in order to join."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:
        own = quiet_environment(Path(home)) | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        own |= {"RAY_TMPDIR": home}
        hub = {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))}
        command, environment = [sys.executable, __file__, str(count)], os.environ | own | hub
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as ray:
            assert ray.stdout
            yield ray.stdout.readline().strip(), environment


def main() -> None:
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for number in range(int(sys.argv[1])):
            head = {} if number else dict(include_dashboard=False)
            sizes = dict(num_cpus=2, object_store_memory=MIN_OBJECT_STORE_BYTES, resources={"TPU": 0})
            cluster.add_node(node_ip_address="127.0.0.1", **sizes, **head)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
