"""Compares the containers that hold tokens and log-probabilities without copies or Python objects with plain lists."""

import tracemalloc
from array import array

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.cluster.messages import OutputReady
from headrace.core.logprobs import FlatLogprobsBuilder
from headrace.core.plan import SpanResult, TokenLogprobs
from headrace.core.request import EngineOutput
from headrace.core.tokens import JoinedTokens, common_prefix_length
from tests.engine.support import Client, HashRunner, drain, make_engine

TOKENS = st.integers(0, 2**31 - 1)
LOGPROBS = st.floats(width=32, allow_nan=False)
POSITIONS = st.builds(TokenLogprobs, TOKENS, LOGPROBS, st.lists(st.tuples(TOKENS, LOGPROBS), max_size=4).map(tuple))
BOUNDS = st.none() | st.integers(-12, 12)


@given(positions=st.lists(POSITIONS, max_size=6), part=st.slices(6))
def test_flat_logprobs_read_as_the_list_that_they_were_made_from(positions, part):
    builder = FlatLogprobsBuilder()
    builder.extend(positions[:2])
    builder.extend(positions[2:])
    flat = builder.take()
    assert list(flat) == positions and flat == positions and flat[part] == positions[part]
    assert [flat[index] for index in range(-len(flat), len(flat))] == positions * 2
    assert flat != [*positions, TokenLogprobs(1, 0.0, ())]
    with pytest.raises(IndexError):
        flat[len(positions)]
    message = OutputReady("stage", EngineOutput(1, prompt_logprobs=flat))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=OutputReady) == message


class ScoringRunner(HashRunner):
    def run(self, plan):
        (span,) = plan.spans
        scored = [
            TokenLogprobs(token, -1.0, tuple((1000 + rank, -rank / 4) for rank in range(19)))
            for token in (span.scoring.tokens if span.scoring else ())
        ]
        return [SpanResult(scored=scored)]


def test_prompt_logprobs_take_few_bytes_per_entry():
    engine = make_engine(100, runner=ScoringRunner, max_num_batched_tokens=32)
    client = Client([1] * 4001, 0, prompt_logprobs=19)
    tracemalloc.start()
    try:
        engine.add_request(client.request)
        drain(engine)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(client.updates[0].prompt_logprobs) == 4000
    assert peak < 40 * 4000 * 20


@given(prompt=st.lists(TOKENS, max_size=5), reply=st.lists(TOKENS, max_size=5), start=BOUNDS, stop=BOUNDS)
def test_joined_tokens_read_as_one_array(prompt, reply, start, stop):
    joined = JoinedTokens(array("i", prompt), array("i", reply))
    whole = array("i", prompt + reply)
    assert joined[start:stop] == whole[start:stop]
    assert [joined[index] for index in range(-len(joined), len(joined))] == list(whole) * 2


@pytest.mark.parametrize("shared", [0, 5, 16_383, 16_384, 16_385, 40_000])
def test_the_common_prefix_is_found_in_any_chunk(shared):
    longer = array("i", range(50_000))
    assert common_prefix_length(longer, longer[:shared]) == shared
    assert common_prefix_length(longer, JoinedTokens(longer[:shared], array("i", [-1] * 20_000))) == shared
