"""A scripted stand-in for a tool-calling LLM, on loopback. It tests the agent's loop, and shows nothing about LLMs."""

import contextlib
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from headrace.agent.drills import drill_edits
from standins.release import Json

ToolCall = tuple[str, Json]  # A tool's name and its arguments.
Response = tuple[int, Json]  # An HTTP status and a body.


def completion(content: str | None = None, tool_calls: Sequence[tuple[str, Json | str]] = ()) -> Response:
    """Return a chat completion. Arguments that are given as a string are sent unchanged, so they can be malformed."""
    calls = []
    for index, (name, arguments) in enumerate(tool_calls):
        function = dict(name=name, arguments=arguments if isinstance(arguments, str) else json.dumps(arguments))
        calls.append(dict(id=f"call_{index}", type="function", function=function))
    message = dict(role="assistant", content=content, tool_calls=calls or None)
    return 200, dict(choices=[dict(index=0, message=message, finish_reason="stop")], usage=dict(total_tokens=100))


def error_response(status: int, message: str) -> Response:
    return status, {"error": {"message": message}}


def repair_calls(drill: str) -> list[ToolCall]:
    """Return the tool calls that fix a drill: read the code, submit one wrong edit, and then submit the right one."""
    (injected,) = drill_edits(drill, lambda path: "")
    fix = injected.inverse()
    if drill == "repeated-normalisation":
        definition = "void gated_norm"
        wrong_text = fix.new.replace("gate[row] + head * width + i", "gate[row] + i")  # Every head reads head 0's gate.
        submission = dict(hypothesis="Each tile normalises the whole row; do each head once", op="gated_norm")
    else:
        definition = "def merge_state"
        wrong_text = fix.old.replace("0x1000 & -0x2000", "0x800 & -0x1000")  # It keeps one more bit, but still rounds.
        submission = dict(hypothesis="The state merge rounds its inputs; keep all of float32")
    return [
        ("status", {}),
        ("search", dict(text=definition)),
        ("read", dict(path=fix.path)),
        ("edit", dict(path=fix.path, old=fix.old, new=wrong_text)),
        ("submit", submission),
        ("edit", dict(fix)),
        ("submit", submission),
    ]


@contextlib.contextmanager
def scripted_endpoint(responses: Iterable[Response]) -> Iterator[tuple[str, list[Json]]]:
    """Serve the responses in order. Yields the URL, and a list that collects each request with its `authorization`."""
    remaining = iter(responses)
    requests: list[Json] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.respond(200, dict(object="list", data=[dict(id="scripted")]))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"authorization": self.headers["Authorization"]})
            self.respond(*next(remaining, completion("I have nothing more to try.")))

        def respond(self, status: int, body: Json) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0.05")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *values: Any) -> None: ...

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs=dict(poll_interval=0.01)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
