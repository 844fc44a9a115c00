"""How the scheduler keeps several batches in flight, and what the engine does when their state is lost."""

from headrace.engine.engine import MAX_STATE_LOSSES
from tests.engine.support import Client, PipelinedExecutor, count_every_block, drain, make_engine, serve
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
