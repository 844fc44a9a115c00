"""The hook through which a profiler times a service. Serving imports no profiler, and an unused hook costs one test.

These are the names of the spans:

- On the engine's thread: "step", which contains "schedule"; "add" and "abort" for one request; "tidy" for work that is
  done while there are no requests; "disk read" and "disk write" for copies between the block pool and the disk cache's
  buffers; "hand-off" for a worker's messages; "ranks finish" for the wait on the other ranks; and "wait for stages"
  for a pipeline's driver.
- On other threads: "tokenise" and "submit" for preparing a request; and "send" for a payload on its way to a worker.
"""

import contextlib
from contextlib import AbstractContextManager
from typing import Protocol

_UNTIMED = contextlib.nullcontext()


class SpanListener(Protocol):
    def span(self, name: str) -> AbstractContextManager[None]:
        """Returns a context that the work of this name runs in. It is called on the thread that does the work."""


class Hooks:
    """One service's hooks. A profiler sets `listener` for as long as it records."""

    def __init__(self) -> None:
        self.listener: SpanListener | None = None

    def span(self, name: str) -> AbstractContextManager[None]:
        listener = self.listener
        return _UNTIMED if listener is None else listener.span(name)
