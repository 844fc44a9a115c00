"""Ray nodes on this machine's loopback, as a stand-in for a cluster. They contact nothing.

Run as a program, this starts the nodes, prints the head's address, and stops them when its standard input closes.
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
    """Starts `count` nodes. Yields the head's address, and the environment that a front end needs in order to join."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:
        environment = os.environ | quiet_environment(Path(home))
        environment |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
            # HOME has changed, so the model hub's cache must be named.
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        }
        command = [sys.executable, __file__, str(count)]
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
            head_settings = {} if number else dict(include_dashboard=False)
            sizes = dict(num_cpus=2, object_store_memory=MIN_OBJECT_STORE_BYTES, resources={"TPU": 0})
            cluster.add_node(node_ip_address="127.0.0.1", **sizes, **head_settings)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
