"""How the scheduler keeps several batches in flight, and what the engine does when their state is lost."""

from dataclasses import replace

from headrace.core.plan import SpanResult
from headrace.engine.engine import MAX_STATE_LOSSES
from tests.engine.support import (
    Client,
    PipelinedExecutor,
    count_every_block,
    drain,
    flush_disk_cache,
    make_engine,
    serve,
)
from tests.engine.test_sampling_budget import SlowMatcher
from tests.support import random_tokens


def pipelined(**settings):
    return make_engine(blocks=400, executor=PipelinedExecutor, **settings)


def test_a_prompts_chunks_are_in_flight_together_and_are_cut_so_that_the_pipeline_fills_quickly():
    engine = pipelined(max_num_batched_tokens=512)
    client = Client(random_tokens(1536, vocabulary=3), max_tokens=2)
    sequence = engine.add_request(client.request)
    engine.step()
    engine.step()
    assert (sequence.num_computed_tokens, sequence.num_tokens_in_flight) == (0, 512)
    drain(engine)
    client.check()
    assert [len(plan.spans[0].tokens) for plan in engine.executor.runner.plans] == [256] * 6 + [1]


def test_decoding_sequences_are_divided_evenly_among_the_batches_in_flight():
    engine = pipelined()
    serve(engine, *(Client([seed % 3] * (1 + seed), max_tokens=30) for seed in range(12)))
    assert [len(plan.spans) for plan in engine.executor.runner.plans] == [12] + [4] * 3 * 29


def test_a_sequence_that_waits_for_its_grammar_mask_gives_up_its_turn():
    engine = pipelined()
    slow = Client([1, 2], max_tokens=20)
    other = Client([2, 1], max_tokens=20)
    matcher = SlowMatcher()
    slow.request = replace(slow.request, grammar_matcher=matcher)
    engine.add_request(slow.request)
    engine.add_request(other.request)
    while not slow.tokens:
        engine.step()
    matcher.is_ready = False
    for _ in range(100):
        engine.step()
    other.check()
    matcher.is_ready = True
    drain(engine)
    slow.check()


def test_the_batches_of_a_failed_request_do_not_stay_in_flight_while_the_engine_idles(monkeypatch):
    """They would be timed until the next request came, and the router would take the worker for a very slow one."""
    engine = pipelined()
    monkeypatch.setattr(engine.executor.runner, "run", lambda plan: [SpanResult(error="an expert cannot be read")])
    engine.add_request(Client(random_tokens(1536, vocabulary=3), max_tokens=2).request)
    drain(engine)
    assert engine.executor.queued
    flush_disk_cache(engine)
    assert not engine.executor.queued


def test_a_shutdown_saves_the_state_of_a_request_in_flight(tmp_path):
    engine = pipelined(reuse=True, disk=(tmp_path, 10**9))
    stopped = Client(random_tokens(300, vocabulary=3), max_tokens=100)
    sequence = engine.add_request(stopped.request)
    while len(stopped.tokens) < 70 or not sequence.is_in_flight:
        engine.step()
    engine.stop("the engine has stopped", keep_in_cache=True)
    flush_disk_cache(engine)
    history = [*stopped.request.prompt, *stopped.tokens]
    restarted = pipelined(reuse=True, disk=(tmp_path, 10**9))
    assert serve(restarted, Client([*history, 1], max_tokens=3)).cached_tokens == len(history) - 1


def test_the_mtp_layer_runs_only_when_it_would_not_empty_the_pipeline(monkeypatch):
    engine = pipelined(speculate="auto")
    submit = engine.executor.submit
    batches_ahead = []

    def record(plan):
        if plan.drafting:
            batches_ahead.append(len(engine._in_flight))
        return submit(plan)

    monkeypatch.setattr(engine.executor, "submit", record)
    serve(engine, Client([1], max_tokens=20), Client([2, 1], max_tokens=60))
    assert set(batches_ahead) == {0}


def test_lost_state_empties_the_prefix_cache_and_requests_go_on_with_the_same_tokens():
    engine = pipelined(reuse=True)
    prompt = random_tokens(300, vocabulary=3)
    serve(engine, Client(prompt, max_tokens=3))
    running = Client(random_tokens(200, seed=1, vocabulary=3), max_tokens=50)
    engine.add_request(running.request)
    while len(running.tokens) < 10:
        engine.step()
    engine.executor.lose_state()
    assert serve(engine, Client(prompt, max_tokens=3)).cached_tokens == 0
    running.check()


def test_a_request_that_is_in_flight_at_every_failure_ends_with_an_error_and_spares_the_rest():
    engine = pipelined(max_num_seqs=1)
    cause = Client(random_tokens(3000, vocabulary=3), max_tokens=5)
    waiting = Client([1, 2], max_tokens=5)
    sequence = engine.add_request(cause.request)
    engine.add_request(waiting.request)
    for _ in range(MAX_STATE_LOSSES):
        while not sequence.is_in_flight or engine.executor.statuses:
            engine.step()
        engine.executor.lose_state()
    drain(engine)
    assert "a pipeline stage failed 3 times" in cause.updates[-1].error
    waiting.check()
    count_every_block(engine)
