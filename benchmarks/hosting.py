"""Runs a server on a thread of this process, so that its model can be inspected or scripted."""

import contextlib
import threading
from collections.abc import Iterator

from headrace.api.admission import AdmissionControl
from headrace.api.app import create_app
from headrace.api.server import ApiServer, bind
from headrace.cli.tracing import with_trace_routes
from headrace.service.service import Service


@contextlib.contextmanager
def serve_in_thread(
    service: Service, api_key: str | None = None, max_queued: int = 1024, allowed_origins: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Serves on a free loopback port, and yields the URL. Leaving the context also closes the service."""
    admission = AdmissionControl(service, api_key, max_queued)
    app = with_trace_routes(create_app(service, admission, allowed_origins), service)
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        server = ApiServer(app, service, admission)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
