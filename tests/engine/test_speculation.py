"""Tests how much `--speculate auto` drafts, and what the n-gram proposer proposes."""

from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.load import ExpertCacheStats
from headrace.speculation.ngram_proposer import NGRAM_LENGTHS, NgramProposer
from tests.engine.support import Client, HashRunner, make_engine, metric, serve


class TimedRunner(HashRunner):
    """Keeps a fake clock. A step takes 1, plus `row_cost` for each row after its first, and an MTP pass takes 0.05."""

    now = 0.0
    row_cost = 0.1
    disk_cost = 0.0  # Each row also waits this long for its experts.
    disk_seconds = 0.0

    def run(self, plan):
        waited = 0.0 if plan.drafting else self.disk_cost * sum(len(span.tokens) for span in plan.spans)
        self.disk_seconds += waited
        self.now += waited
        self.now += 0.05 if plan.drafting else 1 + self.row_cost * (sum(len(span.tokens) for span in plan.spans) - 1)
        return super().run(plan)


@pytest.fixture
def engine(monkeypatch):
    engine = make_engine(runner=TimedRunner, speculate="auto")
    engine.speculator._use_ngram = False
    for module in ("engine.engine", "speculation.speculator", "speculation.mtp_proposer"):
        monkeypatch.setattr(f"headrace.{module}.time", SimpleNamespace(perf_counter=lambda: engine.executor.runner.now))
    return engine


def time_per_token(engine, tokens=1000):
    started = engine.executor.runner.now
    serve(engine, Client([1], tokens))
    return (engine.executor.runner.now - started) / tokens


def test_auto_drafts_deeply_when_that_pays(engine):
    engine.executor.runner.wrong_draft_interval = 1000
    assert time_per_token(engine) < 0.32  # The best possible is 1.75 / 6.
    assert metric(engine, "vllm:spec_decode_num_accepted_tokens_total") > 800


def test_auto_stops_when_nothing_is_accepted_warns_and_recovers(engine, caplog):
    engine.executor.runner.wrong_draft_interval = 1000
    time_per_token(engine)
    assert not caplog.text
    engine.executor.runner.wrong_draft_interval = 1
    time_per_token(engine, 200)
    assert caplog.text.count("acceptance has collapsed") == 1
    assert time_per_token(engine) < 1.01
    engine.executor.runner.wrong_draft_interval = 1000
    assert time_per_token(engine, 4000) < 0.6


def test_auto_stops_when_a_row_costs_as_much_as_a_step(engine):
    engine.executor.runner.row_cost = 1.0
    time_per_token(engine, 200)
    assert time_per_token(engine) < 1.03


@pytest.mark.parametrize("wrong_draft_interval", [1, 3])
def test_auto_stops_within_a_few_steps_when_drafts_read_their_own_experts(engine, wrong_draft_interval):
    runner = engine.executor.runner
    runner.disk_cost = 10.0
    runner.wrong_draft_interval = wrong_draft_interval
    engine._read_expert_stats = lambda: ExpertCacheStats(wait_seconds=runner.disk_seconds)
    assert time_per_token(engine, 40) < 1.08 * 11  # A step without drafts takes 11.


def test_a_failing_proposer_harms_no_request(engine, monkeypatch):
    monkeypatch.setattr(engine.executor.runner, "_draft", lambda span: 1 / 0)
    assert serve(engine, Client([1], 20)).finish_reason == "length"


# The bytes of these tokens also match at offsets that are not the boundaries of tokens.
@given(tokens=st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=60))
def test_lookup_continues_the_latest_longest_match(tokens):
    matches = [
        (length, end)
        for length in NGRAM_LENGTHS
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    draft_tokens = [token for token, _ in NgramProposer().propose(array("i", tokens), 4)]
    assert draft_tokens == ((tokens[max(matches)[1] :] * 4)[:4] if matches else [])


def test_lookup_follows_a_long_quotation_past_later_partial_matches():
    text, lookup = [*range(40), 30, 31, 99, 98], NgramProposer()
    for length in range(2, 39):
        assert lookup.propose(array("i", text + text[:length]), 1)[0][0] == length
