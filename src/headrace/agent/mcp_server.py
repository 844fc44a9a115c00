"""`headrace mcp`: serves a run's tools to any coding agent, over the Model Context Protocol on stdin and stdout."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from headrace.agent.optimization import OptimizationRun
from headrace.agent.tools import INSTRUCTIONS, TOOL_NAMES, AgentTools
from headrace.core.errors import HeadraceError

OpenRun = Callable[[str], contextlib.AbstractContextManager[OptimizationRun]]  # Opens a run, given a model's name.


class _McpSession:
    """Opens the run at the first tool call and not at start-up, since clients wait only seconds for the handshake."""

    def __init__(self, stack: contextlib.ExitStack, open_run: OpenRun, model: str | None) -> None:
        self._stack = stack
        self._open_run = open_run
        self._model = model
        self._tools: AgentTools | None = None
        self._lock = threading.Lock()  # Tools run one at a time, because two measurements would disturb each other.

    def begin(self, model: str) -> str:
        """Starts or resumes the run on a model: a folder or a hub name. Call it before any other tool."""
        with self._lock:
            if self._tools:
                raise ToolError(f"the run on {self._model} has begun, and a server holds one run")
            self._model = model
        return self.call("status")

    def call(self, tool: str, /, **arguments: Any) -> str:
        with self._lock:
            if not self._model:
                raise ToolError("call begin first")
            try:
                if self._tools is None:
                    run = self._stack.enter_context(self._open_run(self._model))
                    self._tools = AgentTools(run)
                return str(getattr(self._tools, tool)(**arguments))
            except HeadraceError as error:
                raise ToolError(str(error)) from error


def serve(open_run: OpenRun, model: str | None) -> None:
    """Serve until the client disconnects. Without a `model`, the client names one with the extra tool `begin`."""
    with contextlib.ExitStack() as stack:
        session = _McpSession(stack, open_run, model)
        server = MCPServer("headrace", instructions=INSTRUCTIONS)
        if not model:
            server.add_tool(session.begin, structured_output=False)
        for name in TOOL_NAMES:
            server.add_tool(_bind_tool(session, name), structured_output=False)
        server.run()


def _bind_tool(session: _McpSession, name: str) -> Callable[..., str]:
    """Wrap a method of AgentTools as a function. The SDK builds the tool's schema from its docstring and signature."""
    method = getattr(AgentTools, name)

    @functools.wraps(method)
    def tool(**arguments: Any) -> str:
        return session.call(name, **arguments)

    signature_without_self = inspect.signature(functools.partial(method, None))
    tool.__signature__ = signature_without_self  # type: ignore[attr-defined]
    return tool
