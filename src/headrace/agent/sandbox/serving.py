"""A build's server, which runs only when it is its turn."""

import contextlib
import re
import signal
import socket
import time
from collections.abc import Iterator, Mapping

from headrace.agent.change import RejectedError
from headrace.agent.sandbox.builds import Build
from headrace.agent.sandbox.launcher import resident_bytes
from headrace.agent.sandbox.processes import Sandbox
from headrace.core.errors import LoadError
from headrace.feedback.servers import ServerClient

NAME = "candidate"


class SandboxedServer:
    """It begins to load at once. Between turns it is stopped, so it can neither work ahead nor slow its rival."""

    def __init__(
        self, stack: contextlib.ExitStack, sandbox: Sandbox, build: Build, vocabulary: int, more: Mapping[str, str] = {}
    ) -> None:
        # The socket is made here, since the child has a network of its own.
        with socket.socket(proto=socket.IPPROTO_TCP) as listener:
            listener.bind(("127.0.0.1", 0))
            command = build.command("serve", "--served-model-name", NAME, "--listener", listener.fileno())
            self.child = stack.enter_context(sandbox.start(command, {**build.environment, **more}, [listener.fileno()]))
            self._server = ServerClient(f"http://127.0.0.1:{listener.getsockname()[1]}", None, NAME, vocabulary)
        self._sandbox, self._is_ready, self.peak_bytes = sandbox, False, 0

    def await_ready(self) -> None:
        child = self.child
        with child.within(self._sandbox.patience()):
            while not self._is_ready:
                if child.process.poll() is not None:
                    raise RejectedError(f"its server did not start: {child.last_words}")
                self._is_ready = bool(re.search(r"^Serving ", child.said(child.errors), re.MULTILINE))
                time.sleep(0.05)

    @contextlib.contextmanager
    def turn(self, seconds: float = float("inf")) -> Iterator[ServerClient]:
        self.await_ready()
        self.child.send(signal.SIGCONT)
        with self.child.within(min(seconds, self._sandbox.patience())):
            try:
                yield self._server
            except LoadError as error:
                raise RejectedError(f"{error}. Its log ends: {self.child.last_words}") from error
        self.child.send(signal.SIGSTOP)
        self.peak_bytes = max(self.peak_bytes, resident_bytes(self.child.family))

    def finish(self) -> None:
        """Lets it end by itself, as it must to write what it has counted."""
        self.child.send(signal.SIGCONT)
        self.child.send(signal.SIGINT, to_all=False)
        with self.child.within(self._sandbox.patience()):
            self.child.process.wait()
