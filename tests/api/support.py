import contextlib
import json
import threading
import time
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def stepped(service):
    """Within this context, the engine takes only the steps that it is allowed. It yields a function to allow more.

    The MTP layer's passes do not count as steps, because how many of them run depends on timing.
    """
    allowed = threading.Semaphore(0)
    run = service.runner.run

    def run_when_allowed(plan):
        if not plan.drafting:
            allowed.acquire()
        return run(plan)

    with mock.patch.object(service.runner, "run", run_when_allowed):
        try:
            yield allowed.release
        finally:
            allowed.release(1000)


def typed_events(lines):
    """Yields each server-sent event's data, after checking that its `event:` line names its type."""
    lines = (line for line in lines if line)
    for name, data in zip(lines, lines, strict=False):
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        yield event
