"""A failure ends only the requests that it affects, and each of those gets a final output."""

from dataclasses import replace
from queue import SimpleQueue

import pytest

from headrace import EngineError
from headrace.core.plan import NOT_FINITE
from headrace.engine.thread import EngineThread
from tests.engine.support import Client, HashRunner, drain, make_engine

POISON = 666


class RaisingRunner(HashRunner):
    def run(self, plan):
        if any(POISON in span.tokens for span in plan.spans):
            raise MemoryError
        return super().run(plan)


class NonFiniteRunner(HashRunner):
    def _advance(self, span):
        result = super()._advance(span)
        return replace(result, tokens=[NOT_FINITE]) if POISON in span.tokens else result


@pytest.mark.parametrize(("runner", "max_num_seqs"), [(RaisingRunner, 1), (NonFiniteRunner, 2)])
def test_a_failure_spares_other_requests(runner, max_num_seqs):
    engine = make_engine(runner=runner, reuse=True, max_num_seqs=max_num_seqs)
    bad = Client([POISON], 5)
    good = Client([1], 5)
    engine.add_request(bad.request)
    engine.add_request(good.request)
    drain(engine)
    assert (bad.finish_reason, bad.tokens) == ("error", [])
    good.check()
    assert engine.scheduler.cache.num_used_blocks == 0


@pytest.mark.parametrize("on_output", [lambda output: 1 / 0, lambda output: True])
def test_an_output_callback_that_raises_or_asks_to_stop_ends_its_request(on_output):
    engine = make_engine()
    engine.add_request(replace(Client([1], 50).request, on_output=on_output))
    engine.step()
    assert not engine.has_requests
    assert engine.scheduler.cache.num_used_blocks == 0


def test_a_dead_engine_fails_its_requests_and_refuses_more(monkeypatch):
    engine, outputs = make_engine(), SimpleQueue()
    monkeypatch.setattr(engine.scheduler, "schedule", lambda propose: 1 / 0)
    thread, request = EngineThread(engine), replace(Client([1], 5).request, on_output=outputs.put)
    thread.submit(lambda: engine.add_request(request))
    assert outputs.get(timeout=60).error == "the engine has stopped"
    assert not thread.alive
    with pytest.raises(EngineError):
        thread.submit(lambda: engine.add_request(request))


def test_the_error_of_a_failed_step_reveals_no_other_requests_tokens(caplog):
    def fail(plan):
        raise ValueError(f"bad tokens: {[span.tokens for span in plan.spans]}")

    engine = make_engine()
    engine.executor.runner.run = fail
    clients = [Client([12345], 1), Client([1], 1)]
    for client in clients:
        engine.add_request(client.request)
    engine.step()
    assert clients[1].updates[-1].error == "the step failed with ValueError; see the log"
    assert "12345" in caplog.text


def test_a_request_gets_its_error_even_if_freeing_it_stops_the_engine(monkeypatch):
    engine = make_engine(reuse=True)
    monkeypatch.setattr(engine.executor.runner, "settle", lambda *arguments: 1 / 0)
    outputs = SimpleQueue()
    request = replace(Client([1], 1).request, on_output=outputs.put)
    EngineThread(engine).submit(lambda: engine.add_request(request))
    assert outputs.get(timeout=60).error == "the engine has stopped"


def test_callbacks_run_on_an_idle_thread_so_that_a_workers_leases_can_expire():
    thread = EngineThread(make_engine())
    calls = SimpleQueue()
    thread.call_after_work(lambda: calls.put("called"))
    assert calls.get(timeout=60) == "called"
    thread.close()
