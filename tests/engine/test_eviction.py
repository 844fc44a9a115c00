"""Tests what the prefix cache keeps when it cannot keep everything."""

import random

import pytest

from benchmarks import cache_reuse
from headrace.cache import reuse_distance
from headrace.cache.reuse_distance import ReuseDistances
from headrace.core.state import PAGE_TOKENS
from tests.engine.support import ATTENTION_ONLY, HYBRID, Client, count_every_block, make_engine, serve
from tests.support import random_tokens

LAYOUTS = pytest.mark.parametrize("layout", [HYBRID, ATTENTION_ONLY], ids=["hybrid", "attention-only"])
NUM_FITTING = 12
PROMPT_TOKENS = 300


def prompt_of(conversation, turn):
    """Each turn rewrites the last four tokens."""
    return [1000 + conversation] * (PROMPT_TOKENS - 4) + [turn] * 4


def engine_with_room(layout):
    num_blocks = NUM_FITTING * layout.blocks_for(PROMPT_TOKENS + 2) + layout.snapshot_blocks + 1
    return make_engine(num_blocks, layout, reuse=True)


def count_hits(engine, conversations, turn):
    """Gives each conversation one turn, and returns their cached tokens, in units of one prompt."""
    clients = [serve(engine, Client(prompt_of(conversation, turn), 2)) for conversation in conversations]
    count_every_block(engine)
    return sum(client.cached_tokens for client in clients) / PROMPT_TOKENS


@LAYOUTS
@pytest.mark.parametrize(("overload", "is_shuffled"), [(1.25, False), (1.5, False), (2, False), (2, True)])
def test_conversations_that_take_turns_are_reused_in_proportion_to_the_room(layout, overload, is_shuffled):
    engine = engine_with_room(layout)
    rng = random.Random(0)
    conversations = list(range(round(NUM_FITTING * overload)))
    hits = []
    for turn in range(6):
        if is_shuffled:
            rng.shuffle(conversations)
        hits.append(count_hits(engine, conversations, turn))
    assert hits[0] == 0
    assert sum(hits[1:]) >= 0.8 * NUM_FITTING * len(hits[1:])


@LAYOUTS
def test_conversations_that_have_ended_give_way_to_new_ones(layout):
    engine = engine_with_room(layout)
    for turn in range(4):
        count_hits(engine, range(2 * NUM_FITTING), turn)
    newcomers = range(100, 100 + NUM_FITTING)
    hits = [count_hits(engine, newcomers, turn) for turn in range(5)]
    assert hits[-1] >= 0.85 * NUM_FITTING


@LAYOUTS
def test_the_most_recent_prompts_stay_while_no_conversation_has_returned(layout):
    engine = engine_with_room(layout)
    count_hits(engine, range(3 * NUM_FITTING), turn=0)
    assert count_hits(engine, range(3 * NUM_FITTING - 3, 3 * NUM_FITTING), turn=1) >= 0.85 * 3


def test_without_recurrent_state_eviction_frees_only_the_pages_that_are_needed():
    engine = make_engine(20, ATTENTION_ONLY, reuse=True)
    prompt = random_tokens(16 * PAGE_TOKENS)
    serve(engine, Client(prompt, 1))
    serve(engine, Client([999] * (7 * PAGE_TOKENS), 1))
    count_every_block(engine)
    assert serve(engine, Client(prompt, 1)).cached_tokens == 13 * PAGE_TOKENS


@pytest.mark.parametrize("snapshot_blocks", [0, 30])
def test_growing_conversations_that_run_side_by_side_are_reused_in_proportion(snapshot_blocks):
    rotation = cache_reuse.Rotation("jittered", concurrency=2, growth=100, system_tokens=640)
    layout = cache_reuse.layout_with(snapshot_blocks)
    assert cache_reuse.share_of_proportional(rotation, layout, overload=1.5, num_fitting=NUM_FITTING) >= 0.8


def test_hit_density_rises_until_conversations_return_and_then_falls():
    distances = ReuseDistances()
    for now in range(1, 200):
        is_next_turn = distances.record([7, 100 + now % 30], num_shared_pages=1, now=now)
        assert is_next_turn == (now > 30)
    # A conversation that has just left gives one hit in 30 requests.
    assert distances.hit_density(0) == pytest.approx(1 / 30, rel=0.25)
    assert distances.hit_density(60) < distances.hit_density(0) < distances.hit_density(15) < distances.hit_density(28)


def test_conversations_that_never_return_are_forgotten(monkeypatch):
    monkeypatch.setattr(reuse_distance, "MAX_AGE", 64)
    distances = ReuseDistances()
    for now in range(1, 201):
        distances.record([now], num_shared_pages=0, now=now)
    assert distances.record([150], num_shared_pages=0, now=201)
    assert not distances.record([100], num_shared_pages=0, now=202)
    assert distances.hit_density(10**9) > 0
