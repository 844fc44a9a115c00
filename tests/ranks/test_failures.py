"""A rank that dies, hangs or fails."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from headrace import LLM, EngineError, SamplingParams
from headrace.comm import multiproc_executor
from headrace.worker.runner import ModelRunner
from standins import TOY

ENDLESS = SamplingParams(max_tokens=100_000, ignore_eos=True)


def block(rank_worker):
    rank_worker.get(ModelRunner).run = lambda plan: time.sleep(1000)


def spoil(rank_worker):
    rank_worker.get(ModelRunner).run = lambda plan: 1 / 0


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (signal.SIGKILL, r"rank 1 \(process \d+\) was ended by signal 9"),
        (block, r"rank 1 \(process \d+\) hangs"),
        (spoil, "rank 1 failed: ZeroDivisionError"),
    ],
    ids=["dies", "hangs", "raises"],
)
def test_every_request_hears_the_cause_and_no_process_is_left(monkeypatch, harm, cause):
    with LLM(TOY, tensor_parallel_size=2) as llm:
        service, stream = llm._service, llm.stream([1, 2, 3], ENDLESS)
        next(stream)
        if callable(harm):
            service.thread.between_steps(lambda: service.rank_executor.call_followers(harm))
            monkeypatch.setattr(multiproc_executor, "HUNG_SECONDS", 2)
        else:
            os.kill(service.rank_executor.processes[0].pid, harm)
        with pytest.raises(EngineError, match=cause):
            list(stream)
        with pytest.raises(EngineError, match=cause):
            llm.generate([1], ENDLESS)
        assert service.status == "stopped" and not psutil.pid_exists(service.rank_executor.processes[0].pid)


def serve():
    command = [sys.executable, "-m", "headrace", "serve", TOY, "--port", "0", "--tensor-parallel-size", "2"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert any(line.startswith("Serving") for line in server.stderr)
    return server, psutil.Process(server.pid).children()[0]


def test_an_idle_server_whose_rank_is_frozen_exits_with_the_cause():
    server, rank = serve()
    with server:
        rank.suspend()
        assert f"error: rank 1 (process {rank.pid}) hangs" in server.stderr.read()
    assert server.returncode == 1 and not rank.is_running()


def test_ranks_end_when_their_server_is_killed():
    with serve()[0] as server:
        server.kill()
        assert server.stderr.read() == ""  # the rank has this pipe too, until it ends
