"""A call with costly sampling delays its own choices, and no other call."""

from dataclasses import replace

from tests.engine.support import Client, drain, make_engine


class SlowMatcher:
    failure = ""

    def __init__(self, is_ready=True, grown_bytes=0):
        self.is_ready = is_ready
        self.grown_bytes = grown_bytes

    def prepare(self, drafts):
        return self.is_ready

    def allowed(self, drafts):
        return b""

    def note(self, token):
        pass


def add_requests(engine, count, **fields):
    clients = [Client([70, 71], 5) for _ in range(count)]
    for client in clients:
        client.request = replace(client.request, **fields)
        engine.add_request(client.request)
    return clients


def test_a_sequence_whose_mask_is_not_ready_is_not_scheduled():
    engine = make_engine()
    grammar_matcher = SlowMatcher(is_ready=False)
    (slow,) = add_requests(engine, 1, grammar_matcher=grammar_matcher)
    (other,) = add_requests(engine, 1)
    for _ in range(5):
        engine.step()
    assert (len(slow.tokens), other.finish_reason) == (0, "length")
    assert engine.step()  # False would make the engine's thread sleep, although the mask is on its way.
    grammar_matcher.is_ready = True
    drain(engine)
    slow.check()


def test_choices_with_large_matchers_run_one_at_a_time():
    engine = make_engine()
    clients = add_requests(engine, 3, grammar_matcher=SlowMatcher(grown_bytes=20 << 20), parent_id=1)
    drain(engine)
    assert max(sum(span.start > 0 for span in plan.spans) for plan in engine.executor.runner.plans) == 1
    for client in clients:
        client.check()


def test_choices_with_many_logit_edits_share_one_budget(monkeypatch):
    monkeypatch.setattr("headrace.scheduler.sampling_state.SECONDS_PER_EDIT", 0.03)
    engine = make_engine()
    clients = add_requests(engine, 6, banned_tokens=(1,), parent_id=1)
    (other,) = add_requests(engine, 1, banned_tokens=(1,), parent_id=2)
    for _ in range(5):
        engine.step()
    assert [len(client.tokens) for client in [*clients, other]] == [5, 5, 1, 1, 1, 1, 5]
    drain(engine)
    for client in clients:
        client.check()
