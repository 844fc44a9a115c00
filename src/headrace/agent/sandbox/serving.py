"""Runs `headrace serve` for one build in the sandbox."""

import contextlib
import math
import re
import signal
import socket
import time
from collections.abc import Iterator, Mapping

from headrace.agent.change import RejectedError
from headrace.agent.sandbox.builds import Build
from headrace.agent.sandbox.launcher import total_resident_bytes
from headrace.agent.sandbox.processes import Sandbox
from headrace.core.errors import LoadError
from headrace.feedback.servers import ServerClient

SERVED_MODEL_NAME = "candidate"


class SandboxedServer:
    """A server that starts loading at once, and is killed when `stack` closes.

    It is suspended with SIGSTOP whenever it is not being measured, so it can neither compute ahead nor take CPU time
    from the server that it is compared with.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        sandbox: Sandbox,
        build: Build,
        vocab_size: int,
        extra_environment: Mapping[str, str] = {},
    ) -> None:
        # The child has its own network namespace, so it is reachable only through a socket that is bound out here.
        with socket.socket(proto=socket.IPPROTO_TCP) as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            command = build.command("serve", "--served-model-name", SERVED_MODEL_NAME, "--listener", listener.fileno())
            environment = {**build.environment, **extra_environment}
            self.child = stack.enter_context(sandbox.start(command, environment, pass_fds=[listener.fileno()]))
        self._server = ServerClient(f"http://127.0.0.1:{port}", model=SERVED_MODEL_NAME, vocab_size=vocab_size)
        self._sandbox = sandbox
        self._is_ready = False
        self.peak_bytes = 0

    def wait_until_ready(self) -> None:
        child = self.child
        with child.time_limit(self._sandbox.timeout()):
            while not self._is_ready:
                if child.launcher.poll() is not None:
                    raise RejectedError(f"its server did not start: {child.error_message}")
                self._is_ready = bool(re.search(r"^Serving ", child.read_stderr(), re.MULTILINE))
                time.sleep(0.05)

    @contextlib.contextmanager
    def resumed(self, timeout: float = math.inf) -> Iterator[ServerClient]:
        """Let the server run during the `with` block. Afterwards, suspend it and sample its memory."""
        self.wait_until_ready()
        self.child.send_signal(signal.SIGCONT)
        with self.child.time_limit(min(timeout, self._sandbox.timeout())):
            try:
                yield self._server
            except LoadError as error:
                raise RejectedError(f"{error}. Its log ends: {self.child.error_message}") from error
        self.child.send_signal(signal.SIGSTOP)
        self.peak_bytes = max(self.peak_bytes, total_resident_bytes(self.child.process_tree))

    def shut_down(self) -> None:
        """Stop the server gracefully. A coverage build writes its counters only on a normal exit."""
        self.child.send_signal(signal.SIGCONT)
        self.child.send_signal(signal.SIGINT, include_descendants=False)
        with self.child.time_limit(self._sandbox.timeout()):
            self.child.launcher.wait()
