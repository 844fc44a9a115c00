"""The progress that a prefill reports, in one engine and through a cluster's front end."""

from dataclasses import replace

import pytest

from headrace import SamplingParams
from standins import TOY
from tests.cluster.support import Cluster, text
from tests.engine.support import Client, make_engine
from tests.offload.support import streamed
from tests.support import random_tokens


def watched(prompt):
    """Returns a client whose `reports` get the total, cached and processed tokens of each report."""
    client = Client(prompt, 3)
    client.reports = []

    def on_progress(progress):
        assert not client.updates
        client.reports.append((progress.total, progress.cache, progress.processed))

    client.sent = replace(client.request, on_progress=on_progress)
    return client


def test_an_engine_reports_the_start_and_each_chunk_and_then_the_cache_hit():
    engine = make_engine(reuse=True, max_num_batched_tokens=100)
    first = watched(text(250))
    second = watched(text(250)[:-1] + text(120, 1))
    for client in (first, second):
        engine.add_request(client.sent)
        while engine.has_requests:
            engine.step()
        client.check()
    assert first.reports == [(250, 0, processed) for processed in (0, 100, 200, 250)]
    hit = second.cached_tokens
    assert hit > 200 and second.reports == [(369, hit, processed) for processed in (hit, hit + 100, 369)]


@pytest.mark.parametrize(("prefill", "chunk_ends"), [(0, (0, 100, 200, 250)), (1, (0, 100, 200, 249, 250))])
def test_a_front_end_reports_the_worker_that_computes_the_prompt(prefill, chunk_ends):
    client = Cluster(prefill=prefill).serve(watched(text(250)))
    assert client.reports == [(250, 0, processed) for processed in chunk_ends]


def test_a_step_that_streams_experts_reports_as_it_passes_the_layers(monkeypatch):
    monkeypatch.setattr("headrace.engine.engine.PARTIAL_PROGRESS_SECONDS", 0)
    with streamed(TOY, 0.5) as llm:
        *reports, first = llm.stream(random_tokens(300), SamplingParams(max_tokens=1), return_progress=True)
    processed = [piece.prompt_progress.processed for piece in reports]
    assert processed == sorted(processed) and (processed[0], processed[-1]) == (0, 300) and len(set(processed)) > 3
    assert not any(piece.token_ids or piece.prompt_token_ids for piece in reports)
    assert first.prompt_progress is None and len(first.prompt_token_ids) == 300
