import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.support import LAYOUT, Client, drain, fold, make_engine
from tests.support import random_tokens

ARRIVALS = st.lists(
    st.fixed_dictionaries(
        dict(
            prompt=st.integers(1, 200),
            reply=st.integers(0, 100),
            steps_before=st.integers(0, 6),
            abort=st.none() | st.none() | st.integers(0, 20),  # of some earlier request
            scored=st.booleans(),
        )
    ),
    min_size=1,
    max_size=10,
)


@settings(max_examples=120)
@given(arrivals=ARRIVALS, spare=st.integers(0, 12), step_tokens=st.integers(4, 160), sequences=st.integers(1, 6))
def test_any_traffic_gets_the_right_tokens_and_returns_every_block(arrivals, spare, step_tokens, sequences):
    blocks = spare + max(LAYOUT.blocks_for(arrival["prompt"] + arrival["reply"]) for arrival in arrivals)
    engine, clients = make_engine(blocks, step_tokens=step_tokens, sequences=sequences), []
    for seed, arrival in enumerate(arrivals):
        for _ in range(arrival["steps_before"]):
            if engine.busy:
                engine.step()
        assert engine.scheduler.cache.used == sum(len(sequence.holding) for sequence in engine.scheduler.running)
        prompt = random_tokens(arrival["prompt"], seed)
        clients.append(Client(prompt, arrival["reply"], [seed], prompt_logprobs=0 if arrival["scored"] else None))
        engine.add(clients[-1].request)
        if arrival["abort"] is not None:
            engine.abort(clients[arrival["abort"] % len(clients)].request)
    drain(engine)

    assert engine.scheduler.cache.used == 0
    for plan in engine.worker.plans:
        assert 0 < sum(len(span.tokens) for span in plan.spans) <= step_tokens
        assert len(plan.spans) <= sequences
        assert all(block < blocks for span in plan.spans for block in span.slot + span.pages)
    for client in clients:
        assert [update.finish_reason is not None for update in client.updates].count(True) == 1
        if client.finish_reason == "abort":
            assert client.tokens == client.expected()[: len(client.tokens)]
            continue
        assert client.finish_reason in ("stop", "length")
        assert client.tokens == client.expected()
        prompt = client.request.prompt if client.request.params.prompt_logprobs is not None else ()
        heard = [(entry.token, entry.logprob) for update in client.updates for entry in update.prompt_logprobs]
        assert heard == [(prompt[at], fold(0, prompt[:at])) for at in range(1, len(prompt))]


def test_a_long_prompt_never_stalls_a_running_stream():
    engine, stream, long = make_engine(), Client([1], 100), Client(random_tokens(2000), 1)
    engine.add(stream.request)
    engine.step()
    engine.add(long.request)
    while not long.updates:
        before = len(stream.tokens)
        engine.step()
        assert len(stream.tokens) == before + 1
        assert sum(len(span.tokens) for span in engine.worker.plans[-1].spans) <= 1 + 128


def test_short_prompts_pass_a_long_one_but_cannot_starve_it():
    engine, long = make_engine(1000), Client(random_tokens(2048), 1)
    engine.add(long.request)
    for step in range(2048 // 256):
        short = [Client(random_tokens(100, seed), 1) for seed in range(10)]
        for client in short:
            engine.add(client.request)
        engine.step()
        assert step > 0 or short[0].finish_reason == "length"
    assert long.finish_reason == "length"


def test_the_youngest_is_preempted_and_resumes():
    engine, clients = make_engine(2 * LAYOUT.blocks_for(64) + 1), [Client(random_tokens(60, n), 120) for n in range(2)]
    for client in clients:
        engine.add(client.request)
    while not engine.scheduler.preemptions:
        engine.step()
    assert [sequence.request for sequence in engine.scheduler.waiting] == [clients[1].request]
    drain(engine)
    assert [client.tokens for client in clients] == [client.expected() for client in clients]
    assert engine.metrics.registry.get_sample_value("vllm:num_preemptions_total", {"model_name": "fake"}) >= 1


def test_penalties_bias_and_min_tokens_become_edits():
    params = dict(
        repetition_penalty=1.5, presence_penalty=0.25, frequency_penalty=0.5, logit_bias={60: 3.0}, min_tokens=30
    )
    engine, client = make_engine(), Client([70, 71], 31, stop_tokens=[99], **params)
    engine.add(client.request)
    drain(engine)
    before_last, last = (plan.spans[0].draw.edits for plan in engine.worker.plans[-2:])
    reply = client.tokens[:-1]
    assert len(set(reply)) < len(reply)
    wanted = {(token, 1.5, -0.25 - 0.5 * reply.count(token)) for token in reply}
    assert set(last) == wanted | {(70, 1.5, 0.0), (71, 1.5, 0.0), (60, 1.0, 3.0)}
    assert (99, 1.0, -math.inf) in before_last
