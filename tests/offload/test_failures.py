"""Read errors, damage, cancellation and health while experts are streamed."""

import errno
import logging
import os
import shutil
import threading
import time
from array import array
from types import SimpleNamespace

import pytest

from headrace import LLM
from headrace.comm.mesh import Mesh
from headrace.core.errors import EngineError
from headrace.core.options import Options
from headrace.core.request import Request
from headrace.engine import engine, thread
from headrace.offload.cache import ExpertCache
from headrace.offload.reader import DirectFile
from headrace.ops.batch import single_span_batch
from headrace.ops.native import callbacks
from headrace.service.defaults import GenerationDefaults
from headrace.service.loading import Loader
from headrace.service.model_shards import open_store
from tests.offload.support import cache_of, file_of, streamed
from tests.support import random_tokens, ranks, scored

PROMPT = random_tokens(100)
PARAMS = scored(max_tokens=4, prompt_logprobs=None)


@pytest.fixture(scope="module")
def expected(small):
    with LLM(small) as llm:
        return llm.generate(PROMPT, PARAMS)


@pytest.fixture
def own_model(small, tmp_path):
    """Its packed copy is its own too, so a test may damage that."""
    return shutil.copytree(small, tmp_path / "model")


def flip(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)


def run_together(llm, prompts, max_tokens=1):
    """Adds requests in one go, so that they share a step. Returns them, their outputs, and a function that waits."""
    outputs = [[] for _ in prompts]
    num_finished = threading.Semaphore(0)

    def request(prompt, own_outputs):
        def on_output(output):
            own_outputs.append(output)
            if output.finish_reason:
                num_finished.release()

        params = GenerationDefaults.read(llm._service.loader.folder.path).fill(PARAMS)
        return Request(array("i", prompt), params, max_tokens, 0, frozenset(), on_output)

    def wait():
        assert all(num_finished.acquire(timeout=60) for _ in prompts)

    return list(map(request, prompts, outputs)), outputs, wait


def test_damage_fails_only_the_requests_that_chose_the_expert(own_model, caplog):
    prompts = [[token] for token in range(3, 27)]
    with streamed(own_model, 0.1, prefix_cache=False, speculate="off") as llm:
        requests, sound, wait = run_together(llm, prompts)
        llm._service._submit(requests)
        wait()
        cache = cache_of(llm)
        flip(file_of(cache).path, cache.layers[1].records[3].extents[0].offset + 100)
        requests, outputs, wait = run_together(llm, prompts)
        llm._service._submit(requests)
        wait()
        assert llm._service.engine.scheduler.cache.num_used_blocks == 0
    errors = [output.error for (output,) in outputs if output.error]
    assert 0 < len(errors) < len(prompts)
    assert set(errors) == {f"cannot read expert 3 of {cache.layers[1].name} from disk: its checksum is wrong"}
    assert all(after[0].error or after == before for before, after in zip(sound, outputs, strict=True))
    assert f"{file_of(cache).path} is damaged" in caplog.text


def test_a_failed_read_leaves_nothing_in_either_cache(small, expected, monkeypatch):
    def fail(file, offset, buffer):
        buffer[:] = bytes(len(buffer))
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with streamed(small, 0.5) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(DirectFile, "read", fail)
            with pytest.raises(EngineError, match="from disk: Input/output error"):
                llm.generate(PROMPT, PARAMS)
        output = llm.generate(PROMPT, PARAMS)
    assert output == expected
    assert output.cached_tokens == 0


def test_a_file_that_is_cut_short_fails_requests_and_not_the_server(own_model):
    with streamed(own_model, 0.1) as llm:
        cache = cache_of(llm)
        os.truncate(file_of(cache).path, cache.layers[1].records[0].extents[0].offset + 1000)
        with pytest.raises(EngineError, match="the file is cut short"):
            llm.generate(PROMPT, PARAMS)
        assert llm._service.status == "ready"


def test_a_copy_that_is_removed_goes_on_serving(own_model, expected):
    with streamed(own_model, 0.1) as llm:
        shutil.rmtree(file_of(cache_of(llm)).path.parent)
        assert llm.generate(PROMPT, PARAMS) == expected


def test_damage_on_a_follower_rank_fails_the_request_and_not_the_ranks(own_model):
    with streamed(own_model, 0.1, threads=1, **ranks(2)) as llm:
        sound = llm.generate(PROMPT, PARAMS)
        copy = llm._service.loader.require_packed_copy()
        offset = copy.manifest.experts[f"1/{cache_of(llm).layers[0].name}"].offsets[0]
        flip(copy.blobs_path, offset)
        with pytest.raises(EngineError, match=r"expert 0 of 1/.*its checksum is wrong"):
            llm.generate(PROMPT[::-1], PARAMS)
        flip(copy.blobs_path, offset)
        assert llm.generate(PROMPT, PARAMS) == sound


def test_it_works_without_direct_reads(small, expected, monkeypatch):
    monkeypatch.delattr(os, "O_DIRECT", raising=False)
    with streamed(small, 0.1) as llm:
        assert not file_of(cache_of(llm)).is_direct
        assert llm.generate(PROMPT, PARAMS) == expected


def test_a_file_system_that_refuses_direct_reads(tmp_path, monkeypatch):
    real_open = os.open

    def refuse(path, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(path, flags)

    (tmp_path / "file").write_bytes(b"0123456789")
    monkeypatch.setattr(os, "open", refuse)
    buffer = memoryview(bytearray(3))
    DirectFile(tmp_path / "file").read(5, buffer)
    assert buffer == b"567"


def at_each_layer(monkeypatch, action):
    """Calls action(layer index) before each MoE layer of this process begins. Returns the list of those indices."""
    begin = ExpertCache.begin
    indices = []

    def begin_after_action(cache, layer, *arguments):
        indices.append(layer.index)
        action(layer.index)
        begin(cache, layer, *arguments)

    monkeypatch.setattr(ExpertCache, "begin", begin_after_action)
    return indices


@pytest.mark.parametrize("layout", [{}, ranks(2), ranks(1, 2)], ids=["one", "tensor", "context"])
def test_a_cancelled_prefill_ends_in_the_middle_of_its_step(small, monkeypatch, layout):
    with streamed(small, 0.25, threads=1, speculate="off", **layout) as llm:
        sound = llm.generate(PROMPT[::-1], scored(max_tokens=4))
        requests, outputs, wait = run_together(llm, [PROMPT])
        with monkeypatch.context() as patch:
            layers = at_each_layer(patch, lambda index: index == 1 and llm._service._cancel(requests))
            llm._service._submit(requests)
            wait()
        assert layers == [0, 1]
        assert [(output.token, output.finish_reason) for output in outputs[0]] == [(None, "abort")]
        assert llm.generate(PROMPT, PARAMS).cached_tokens == 0
        assert llm.generate(PROMPT[::-1], scored(max_tokens=4)) == sound


def test_cancelling_one_prefill_leaves_the_others_of_its_step_their_bits(small, expected, monkeypatch):
    with streamed(small, 0.25, speculate="off") as llm:
        requests, outputs, wait = run_together(llm, [PROMPT[::-1], PROMPT], max_tokens=4)
        at_each_layer(monkeypatch, lambda index: index == 1 and llm._service._cancel(requests[:1]))
        llm._service._submit(requests)
        wait()
    assert [(output.token, output.finish_reason) for output in outputs[0]] == [(None, "abort")]
    assert [output.logprobs for output in outputs[1]] == expected.logprobs


def test_a_long_prompt_that_is_cancelled_and_sent_again_loses_one_step(small, monkeypatch):
    prompt = random_tokens(2000)
    with streamed(small, 0.25, speculate="off", max_num_batched_tokens=600) as llm:
        requests, _, wait = run_together(llm, [prompt])
        with monkeypatch.context() as patch:
            layers = at_each_layer(patch, lambda _: layers.count(0) == 3 and llm._service._cancel(requests))
            llm._service._submit(requests)
            wait()
        assert llm.generate(prompt, PARAMS).cached_tokens == 1200


def test_a_restart_in_a_long_prompt_resumes_from_the_disk_cache(small, monkeypatch, tmp_path):
    prompt = random_tokens(2000)
    options = dict(speculate="off", max_num_batched_tokens=600, cache_dir=tmp_path)
    with streamed(small, 0.25, **options) as llm, monkeypatch.context() as patch:
        layers = at_each_layer(patch, lambda _: layers.count(0) == 3 and llm._service.engine.interrupt())
        with pytest.raises(EngineError, match="the engine has stopped"):
            llm.generate(prompt, PARAMS)
    with streamed(small, 0.25, **options) as llm:
        assert llm.generate(prompt, PARAMS).cached_tokens == 1200


def test_a_callback_that_never_ran_ends_the_program(small, monkeypatch):
    """Ctrl-C can strike a callback before its first line."""
    real_function = callbacks._WaitFunction
    monkeypatch.setattr(callbacks, "_WaitFunction", lambda _: real_function(lambda *_: None))
    loader = Loader(small, Options())
    (sizes,), _ = loader.rank_sizes()
    model, layout = loader.build(open_store(loader, Mesh(), sizes, 4)[0])
    with pytest.raises(KeyboardInterrupt):
        model(single_span_batch(layout, (1, 2), loader.ops.device))


def test_a_step_that_advances_is_not_stuck_and_one_that_stands_still_is(small, monkeypatch):
    now = [1000.0]
    statuses = []
    with streamed(small, 0.25, speculate="off") as llm:

        def pass_time(index):
            now[0] += [0.9, 0.9, 1.1][index] * thread.STUCK_SECONDS
            statuses.append(llm._service.status)

        with monkeypatch.context() as patch:
            clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=time.perf_counter)
            patch.setattr(thread, "time", clock)
            patch.setattr(engine, "time", clock)
            at_each_layer(patch, pass_time)
            llm.generate(PROMPT, scored(max_tokens=1))
    assert statuses == ["busy", "busy", "stuck"]


def test_an_exception_in_the_cache_fails_the_step_and_not_the_next(small, expected, monkeypatch, caplog):
    with streamed(small, 0.1) as llm:
        with monkeypatch.context() as patch, caplog.at_level(logging.CRITICAL):
            patch.setattr(ExpertCache, "_deliver", lambda *_: 1 / 0)
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                llm.generate(PROMPT, PARAMS)
        assert llm.generate(PROMPT, PARAMS) == expected


def test_damage_in_the_draft_layer_switches_drafting_off_and_changes_no_token(own_model, expected):
    with streamed(own_model, 0.1, speculate="mtp") as llm:
        cache = cache_of(llm)
        for record in cache.layers[-1].records:
            flip(file_of(cache).path, record.extents[0].offset)
        assert llm.generate(PROMPT, PARAMS) == expected
        assert llm._service.engine.speculator is None
