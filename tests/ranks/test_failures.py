"""A rank that dies, hangs or fails."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from headrace import LLM, EngineError, SamplingParams
from headrace.worker.runner import ModelRunner
from standins import TOY

ENDLESS = SamplingParams(max_tokens=100_000, ignore_eos=True)


def make_steps_hang(rank_worker):
    rank_worker.get(ModelRunner).run_shard = lambda plan: time.sleep(1000)


def make_steps_raise(rank_worker):
    rank_worker.get(ModelRunner).run_shard = lambda plan: 1 / 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (signal.SIGKILL, r"rank 1 \(process \d+\) was ended by signal 9"),
        (make_steps_hang, r"rank 1 \(process \d+\) hangs"),
        (make_steps_raise, "rank 1 failed: ZeroDivisionError"),
    ],
    ids=["dies", "hangs", "raises"],
)
def test_every_request_is_told_the_cause_and_no_process_is_left(fault, cause):
    with LLM(TOY, tensor_parallel_size=2) as llm:
        service = llm._service
        stream = llm.stream([1, 2, 3], ENDLESS)
        next(stream)
        if callable(fault):
            service.thread.between_steps(lambda: service.rank_executor.call_followers(fault))
            service.rank_executor.processes[0].detect_hangs(2)
        else:
            os.kill(service.rank_executor.processes[0].pid, fault)
        with pytest.raises(EngineError, match=cause):
            list(stream)
        with pytest.raises(EngineError, match=cause):
            llm.generate([1], ENDLESS)
        assert service.status == "stopped"
        assert not psutil.pid_exists(service.rank_executor.processes[0].pid)


def serve():
    """Starts a server with two ranks, and returns its process and that of its follower."""
    command = [sys.executable, "-m", "headrace", "serve", TOY, "--port", "0", "--tensor-parallel-size", "2"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert any(line.startswith("Serving") for line in server.stderr)
    return server, psutil.Process(server.pid).children()[0]


def test_an_idle_server_whose_rank_is_frozen_exits_with_the_cause():
    server, rank = serve()
    with server:
        rank.suspend()
        assert f"error: rank 1 (process {rank.pid}) hangs" in server.stderr.read()
    assert server.returncode == 1
    assert not rank.is_running()


def test_ranks_end_when_their_server_is_killed():
    server, _ = serve()
    with server:
        server.kill()
        assert server.stderr.read() == ""  # The follower holds this pipe open until it exits.
