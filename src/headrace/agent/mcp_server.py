"""The run's tools for any coding agent, over the Model Context Protocol on standard input and output."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from headrace.agent.optimization import OptimizationRun
from headrace.agent.tools import INSTRUCTIONS, NAMES, Tools
from headrace.core.errors import HeadraceError

Opener = Callable[[str], contextlib.AbstractContextManager[OptimizationRun]]


class _Session:
    """The run opens at the first call, since a client waits only seconds for the handshake."""

    def __init__(self, stack: contextlib.ExitStack, opener: Opener, model: str | None) -> None:
        self._stack, self._opener, self._model = stack, opener, model
        self._tools: Tools | None = None
        self._turn = threading.Lock()  # two measurements at once would spoil each other

    def begin(self, model: str) -> str:
        """Starts or resumes the run on a model: a folder or a hub name. Call it before any other tool."""
        with self._turn:
            if self._tools:
                raise ToolError(f"the run on {self._model} has begun, and a server holds one run")
            self._model = model
        return self.call("status")

    def call(self, tool: str, /, **arguments: Any) -> str:
        with self._turn:
            if not self._model:
                raise ToolError("call begin first")
            try:
                self._tools = self._tools or Tools(self._stack.enter_context(self._opener(self._model)))
                return str(getattr(self._tools, tool)(**arguments))
            except HeadraceError as error:
                raise ToolError(str(error)) from error


def serve(opener: Opener, model: str | None) -> None:
    with contextlib.ExitStack() as stack:
        session, server = _Session(stack, opener, model), MCPServer("headrace", instructions=INSTRUCTIONS)
        if not model:
            server.add_tool(session.begin, structured_output=False)
        for name in NAMES:
            server.add_tool(_bound(session, name), structured_output=False)
        server.run()


def _bound(session: _Session, name: str) -> Callable[..., str]:
    @functools.wraps(method := getattr(Tools, name))
    def tool(**arguments: Any) -> str:
        return session.call(name, **arguments)

    tool.__signature__ = inspect.signature(functools.partial(method, None))  # type: ignore[attr-defined]
    return tool
