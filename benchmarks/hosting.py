"""A server on a thread of this process, so that its model can be watched or scripted."""

import contextlib
import threading
from collections.abc import Iterator

from headrace.api import server
from headrace.api.admission import AdmissionControl
from headrace.api.app import create_app
from headrace.cli.tracing import with_trace_routes
from headrace.service.service import Service


@contextlib.contextmanager
def serve_in_thread(
    service: Service, api_key: str | None = None, max_queued: int = 1024, allowed_origins: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Its URL, on loopback. The service is closed with it."""
    gate = AdmissionControl(service, api_key, max_queued)
    app = with_trace_routes(create_app(service, gate, allowed_origins), service)
    with server.bind("127.0.0.1", 0) as listener:
        listener.listen()
        running = server.ApiServer(app, service, gate)
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            running.should_exit = True
            thread.join()
