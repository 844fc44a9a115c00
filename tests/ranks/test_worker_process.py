"""The environment that a worker process starts with."""

from huggingface_hub.utils import are_progress_bars_disabled

from headrace.comm.worker_process import WorkerProcess


def draws_download_bars(context):
    return not are_progress_bars_disabled()


def test_a_worker_draws_no_download_bars(monkeypatch):
    """Pipeline stages download at the same time, and share one terminal."""
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "0")
    worker = WorkerProcess("stage 0")
    try:
        assert not worker.call(draws_download_bars).result(timeout=60)
    finally:
        worker.kill()
