import pytest

from tests.pipeline.support import ThreadWorker


@pytest.fixture
def stages_in_threads(monkeypatch):
    monkeypatch.setattr("headrace.pipeline.launcher.WorkerProcess", ThreadWorker)
    # The stages share this process, whose memory must not count against each one's --memory.
    monkeypatch.setattr("headrace.service.memory_budget.resident_memory", lambda: 0)


@pytest.fixture
def quick_stages(request):
    """Stages are threads, unless the tests run with --thorough."""
    if not request.config.getoption("--thorough"):
        request.getfixturevalue("stages_in_threads")
