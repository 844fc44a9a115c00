"""Stages that die, lose their links, fail in a step, or differ from the rest."""

import os
import shutil
import signal
import threading
from dataclasses import replace
from itertools import islice

import psutil
import pytest

from benchmarks.split import until
from headrace import LLM, EngineError, LoadError
from headrace.pipeline.launcher import LocalLauncher
from headrace.pipeline.stage_server import StageServer
from headrace.service import stage_worker
from headrace.worker.runner import ModelRunner
from standins import TOY
from tests.offload.support import caching_experts
from tests.pipeline.support import stage_objects
from tests.support import random_tokens, scored

PROMPT = random_tokens(300)
PARAMS = scored(max_tokens=300, temperature=1, seed=0, prompt_logprobs=None)
SHORT = scored(max_tokens=5, temperature=1, seed=0, prompt_logprobs=None)


@pytest.fixture(scope="module")
def expected(toy_llm):
    return toy_llm.generate(PROMPT, PARAMS).logprobs


def logprobs_despite(llm, fault):
    """Has the fault happen between two steps, after the stream's first tokens."""
    service = llm._service
    stream = llm.stream(PROMPT, PARAMS)
    first = list(islice(stream, 2))
    assert service.thread.between_steps(lambda: (fault(), service.engine.has_requests)[1]).result()
    return [entry for delta in [*first, *stream] for entry in delta.logprobs]


def stage_pids(llm):
    return [stage["pid"] for stage in llm._service.workers()[0]["stages"]]


def test_a_killed_process_is_replaced_and_none_is_left(expected, caplog):
    with LLM(TOY, pipeline_parallel_size=2) as llm:
        first, second = stage_pids(llm)
        assert logprobs_despite(llm, lambda: os.kill(first, signal.SIGKILL)) == expected
        assert f"Replacing stage 0: stage 0 (process {first}) was ended by signal 9" in caplog.text
        replacement, same = stage_pids(llm)
        assert same == second and replacement != first
    assert not any(map(psutil.pid_exists, (first, second, replacement)))


@pytest.mark.parametrize("index", [0, 1, 2])
def test_any_stage_may_die_or_lose_its_links_while_busy_or_idle(expected, stages_in_threads, index):
    with LLM(TOY, pipeline_parallel_size=3) as llm:
        stages = llm._service.stage_group.stages
        workers = [stage.process.worker for stage in stages]
        assert logprobs_despite(llm, stage_objects(llm, StageServer)[index]._close_links) == expected
        assert [stage.process.worker for stage in stages] == workers
        workers[index].kill()
        until(lambda: stages[index].process.worker is not workers[index] and llm._service.status == "ready")
        output = llm.generate(PROMPT, SHORT)
        assert output.logprobs == expected[:5] and output.cached_tokens == 0


def test_an_error_in_one_step_fails_only_its_requests(expected, stages_in_threads, monkeypatch):
    with LLM(TOY, pipeline_parallel_size=3) as llm:
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="the step failed with ZeroDivisionError"):
            patch.setattr(stage_objects(llm, ModelRunner)[1], "run", lambda plan: 1 / 0)
            llm.generate(PROMPT, PARAMS)
        assert llm.generate(PROMPT, SHORT).logprobs == expected[:5]


def test_a_cancelled_prefill_leaves_a_step_that_streams_experts(expected, stages_in_threads, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.stage_server.PROGRESS_SECONDS", 0)
    with caching_experts(0.25), LLM(TOY, pipeline_parallel_size=2) as llm:
        service = llm._service
        first, last = stage_objects(llm, ModelRunner)
        poll = first.dropped_spans.poll_cancelled
        has_started = threading.Event()
        plans_in_last_stage = []

        def wait_until_cancelled(plan):
            has_started.set()
            return until(lambda: poll(plan))

        with monkeypatch.context() as patch:
            patch.setattr(first.dropped_spans, "poll_cancelled", wait_until_cancelled)
            patch.setattr(last, "run", plans_in_last_stage.append)
            abort = service.start([llm._completion_job(PROMPT, PARAMS)], lambda index, output: None)
            has_started.wait()
            abort()
            until(lambda: not service.engine.has_requests)
        assert not plans_in_last_stage
        assert llm.generate(PROMPT, SHORT).logprobs == expected[:5]


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        (dict(weights_identity="other"), "stage 1 on 127.0.0.1 has other weights"),
        (dict(arithmetic="native other"), "stage 1 on 127.0.0.1 computes with native other.*HEADRACE_MAX_CPU_ISA"),
    ],
)
def test_an_unlike_stage_is_refused(stages_in_threads, monkeypatch, difference, cause):
    open_model = stage_worker.open_model

    def open_differently(worker, setup):
        info = open_model(worker, setup)
        return replace(info, **difference) if threading.current_thread().name == "stage 1" else info

    monkeypatch.setattr(stage_worker, "open_model", open_differently)
    with pytest.raises(LoadError, match=cause):
        LLM(TOY, pipeline_parallel_size=2)


def test_a_replacement_that_finds_other_weights_stops_the_service(stages_in_threads, toy_copy):
    with LLM(toy_copy, pipeline_parallel_size=2) as llm:
        shutil.copyfile(TOY / "model.safetensors", toy_copy / "model.safetensors")
        with pytest.raises(EngineError, match=r"cannot be restarted: stage 1 on 127.0.0.1 has other weights"):
            logprobs_despite(llm, llm._service.stage_group.stages[1].process.worker.kill)


def test_a_replacement_whose_host_kernels_differ_stops_the_service(stages_in_threads, monkeypatch):
    load = stage_worker.load
    with LLM(TOY, pipeline_parallel_size=2) as llm:
        monkeypatch.setattr(stage_worker, "load", lambda *arguments: replace(load(*arguments), host_arithmetic="other"))
        with pytest.raises(EngineError, match=r"cannot be restarted: stage 1 .* runs its experts on a CPU"):
            logprobs_despite(llm, llm._service.stage_group.stages[1].process.worker.kill)


def test_a_start_that_is_interrupted_does_not_wait_for_a_stage_that_has_no_node_yet(stages_in_threads, monkeypatch):
    start = LocalLauncher.start
    is_waiting = threading.Event()
    has_node = threading.Event()
    late = []

    def start_slowly(launcher, index):
        if index == 0:
            is_waiting.wait()
            raise LoadError("stage 0 cannot start")
        is_waiting.set()
        has_node.wait(10)
        late.append(start(launcher, index))
        return late[0]

    monkeypatch.setattr(LocalLauncher, "start", start_slowly)
    with pytest.raises(LoadError, match="stage 0 cannot start"):
        LLM(TOY, pipeline_parallel_size=2)
    assert not late
    has_node.set()
    until(lambda: late and not late[0].worker.is_alive)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(pipeline_parallel_size=9), "this model has layers for at most"),
        (dict(pipeline_parallel_size=2, context_parallel_size=2), "does not go with --context-parallel-size"),
        (dict(pipeline_parallel_size=2, memory="100TB"), "is free for each of 2 ranks"),
        (dict(pipeline_parallel_size=2, memory="1MB"), "stage . on 127.0.0.1: the model does not fit"),
    ],
)
def test_refusals(stages_in_threads, options, cause):
    with pytest.raises(LoadError, match=cause):
        LLM(TOY, **options)
