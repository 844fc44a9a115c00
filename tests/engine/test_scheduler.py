"""Tests chunked prefill, preemption, logit edits and the choice of whether to use ReplaySSM."""

import math
import random
import statistics
from array import array

import pytest

from headrace.scheduler.replay import ROUNDS_PER_TRIAL, STEPS_PER_ROUND, ReplayTuner
from tests.engine.support import HYBRID, Client, drain, make_engine, metric, serve
from tests.support import random_tokens


def test_a_long_prompt_never_stalls_a_decoding_request():
    engine, decoding, long = make_engine(), Client([1], 100), Client(random_tokens(2000), 1)
    engine.add_request(decoding.request)
    engine.step()
    engine.add_request(long.request)
    while not long.updates:
        before = len(decoding.tokens)
        engine.step()
        assert len(decoding.tokens) == before + 1
        assert sum(len(span.tokens) for span in engine.executor.runner.plans[-1].spans) <= 1 + 128


def test_short_prompts_pass_a_long_one_but_cannot_starve_it():
    engine, long = make_engine(1000), Client(random_tokens(2048), 1)
    engine.add_request(long.request)
    for step in range(2048 // 256):
        short = [Client(random_tokens(100, seed), 1) for seed in range(10)]
        for client in short:
            engine.add_request(client.request)
        engine.step()
        assert step > 0 or short[0].finish_reason == "length"
    assert long.finish_reason == "length"


def test_the_youngest_is_preempted_and_resumes():
    engine, clients = make_engine(2 * HYBRID.blocks_for(64) + 1), [Client(random_tokens(60, n), 120) for n in range(2)]
    for client in clients:
        engine.add_request(client.request)
    while not engine.scheduler.preemptions:
        engine.step()
    assert [sequence.request for sequence in engine.scheduler.waiting] == [clients[1].request]
    drain(engine)
    for client in clients:
        client.check()
    assert metric(engine, "vllm:num_preemptions_total") >= 1


def test_penalties_bias_and_min_tokens_become_logit_edits():
    params = dict(
        repetition_penalty=1.5, presence_penalty=0.25, frequency_penalty=0.5, logit_bias={60: 3.0}, min_tokens=30
    )
    engine, client = make_engine(), Client([70, 71], 31, stop_tokens=[99], **params)
    engine.add_request(client.request)
    drain(engine)
    before_last, last = (plan.spans[0].draws[0] for plan in engine.executor.runner.plans[-2:])
    reply = client.tokens[:-1]
    assert dict(last.offsets) == {token: -0.25 - 0.5 * reply.count(token) for token in reply} | {60: 3.0}
    assert (last.penalty, sorted(array("i", last.penalised))) == (1.5, sorted({70, 71, *reply}))
    assert (99, -math.inf) in before_last.offsets


@pytest.mark.parametrize(("replay_seconds", "share"), [(0.9, 7 / 8), (1.0, 1 / 8), (1.1, 1 / 8)])
def test_replaying_becomes_the_default_only_where_it_measures_faster(replay_seconds, share):
    tuner, noise, replayed = ReplayTuner(), random.Random(0), []
    for _ in range(60 * STEPS_PER_ROUND * ROUNDS_PER_TRIAL):
        replayed.append(tuner.max_replay_tokens(16) > 0)
        tuner.observe(16, (replay_seconds if replayed[-1] else 1.0) * noise.uniform(0.8, 1.2))
    assert statistics.mean(replayed[len(replayed) // 2 :]) == pytest.approx(share)


def test_with_experts_on_disk_whole_prefill_steps_alternate_with_runs_of_decode_steps():
    engine = make_engine(blocks=200, max_num_batched_tokens=600, decode_steps_per_prefill=4)
    decoding = Client([1], 40)
    engine.add_request(decoding.request)
    engine.step()
    serve(engine, Client([2] * 1500, 1))
    decoding.check()
    rows = [sum(len(span.tokens) for span in plan.spans) for plan in engine.executor.runner.plans]
    assert rows[1:13] == [600, 1, 1, 1, 1, 600, 1, 1, 1, 1, 303, 1]
