"""llama.cpp's `return_progress` and `timings_per_token`."""

import pytest

from headrace import SamplingParams
from headrace.api.generation_stats import GenerationStats
from headrace.core.request import PromptProgress
from headrace.service.service import GenerationJob
from headrace.text.output import Output
from tests.support import random_tokens


@pytest.mark.parametrize("n", [1, 3])
def test_a_stream_begins_with_the_prefills_progress_and_has_the_same_reply(client, n):
    request = dict(model="toy", messages=[{"role": "user", "content": "a b " * 1000}], max_tokens=4, seed=1, n=n)
    extra = {"return_progress": True, "timings_per_token": True, "cache_salt": f"progress {n}"}
    with client.chat.completions.stream(**request, extra_body=extra, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk.model_dump() for event in stream if event.type == "chunk"]
        reply = stream.current_completion_snapshot
    total = reply.usage.prompt_tokens
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert all("prompt_progress" in chunk for chunk in chunks[: len(reports)])
    assert {(report["total"], report["cache"]) for report in reports} == {(total, 0)}
    processed = [report["processed"] for report in reports]
    assert processed == sorted(processed) and processed[-1] == total and reports[-1]["time_ms"] > 0
    timings = chunks[-2]["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, total, 4 * n)
    plain = client.chat.completions.create(**request)
    for streamed, whole in zip(reply.choices, plain.choices, strict=True):
        assert (streamed.message.role, streamed.message.reasoning_content) == (
            "assistant",
            whole.message.reasoning_content,
        )


def test_a_batchs_progress_covers_all_its_prompts_and_is_sent_only_on_request(client):
    request = dict(model="toy", prompt=[random_tokens(700, 71), random_tokens(50, 72)], max_tokens=1, stream=True)
    chunks = [
        chunk.model_dump() for chunk in client.completions.create(**request, extra_body={"return_progress": True})
    ]
    last = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk][-1]
    assert (last["total"], last["processed"]) == (750, 750)
    assert [chunk.model_extra for chunk in client.completions.create(**request)] == [{}, {}]


def test_progress_follows_the_furthest_choice_and_a_request_that_resumes_on_another_worker(service):
    job = GenerationJob(service.input_processor.process_prompt([1] * 100), SamplingParams())
    stats = GenerationStats([job, job])
    seen = []
    # Choice 0 passes choice 1, loses its worker, and finds some of its own work in another one's cache.
    for index, cache, processed in (1, 0, 30), (0, 0, 60), (1, 0, 40), (0, 50, 50), (0, 50, 100), (1, 99, 99):
        stats.record(index, Output(prompt_progress=PromptProgress(100, cache, processed, 0)))
        seen.append((stats.progress.cache, stats.progress.processed))
    assert seen == [(0, 30), (0, 60), (0, 60), (0, 50), (0, 100), (0, 100)]
