"""A scripted stand-in for a tool-calling model, on loopback. It shows that the loop works, and nothing about models."""

import contextlib
import json
import threading
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from headrace.agent.change import Edit
from headrace.agent.drills import drill_edits
from standins.release import Json

Call = tuple[str, Json]
Step = tuple[int, Json]  # a status and a body


def says(content: str | None = None, *calls: tuple[str, Any], finish: str = "stop") -> Step:
    functions = [dict(name=name, arguments=each if isinstance(each, str) else json.dumps(each)) for name, each in calls]
    listed = [dict(id=f"call_{index}", type="function", function=each) for index, each in enumerate(functions)]
    message = dict(role="assistant", content=content, tool_calls=listed or None)
    return 200, dict(choices=[dict(index=0, message=message, finish_reason=finish)], usage=dict(total_tokens=100))


def refuses(status: int, message: str) -> Step:
    return status, {"error": {"message": message}}


def mending(drill: str) -> list[Call]:
    """From the finding to the patch, by way of one wrong edit."""
    (planted,) = drill_edits(drill, lambda path: "")
    right = Edit(path=planted.path, old=planted.new, new=planted.old)
    if drill == "repeated-normalisation":
        name, wrong = "void gated_norm", right.new.replace("gate[row] + head * width + i", "gate[row] + i")
        submit = ("submit", dict(hypothesis="Each tile normalises the whole row; do each head once", op="gated_norm"))
    else:
        name, wrong = "def merge_state", right.old.replace("0x1000 & -0x2000", "0x800 & -0x1000")
        submit = ("submit", dict(hypothesis="The state merge rounds its inputs; keep all of float32"))
    looking: list[Call] = [("status", {}), ("search", dict(text=name)), ("read", dict(path=right.path))]
    return [*looking, ("edit", dict(right) | dict(new=wrong)), submit, ("edit", dict(right)), submit]


@contextlib.contextmanager
def scripted(steps: Iterable[Step]) -> Iterator[tuple[str, list[Json]]]:
    """Its URL, and the requests that it gets, each with its `authorization`."""
    remaining, heard = iter(steps), list[Json]()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.answer(200, dict(object="list", data=[dict(id="scripted")]))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            heard.append(body | {"authorization": self.headers["Authorization"]})
            self.answer(*next(remaining, says("I have nothing more to try.")))

        def answer(self, status: int, body: Json) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0.05")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *values: Any) -> None: ...

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", heard
        finally:
            server.shutdown()
