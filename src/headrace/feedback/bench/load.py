"""The load generator. It sends a workload to /v1/completions as token ids, and times each streamed response."""

import asyncio
import json
import random
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from headrace.core.errors import LoadError
from headrace.feedback.bench.workload import MAX_CONCURRENCY, Conversations, TraceRequest, Workload
from headrace.feedback.servers import ServerClient

RoundMetrics = dict[str, float | None]  # The metrics of one run of a workload, keyed by report column.


@dataclass(frozen=True)
class SampledOutput:
    """A request's output with all that is needed to verify it. It was sampled at temperature 1, with no filter."""

    prompt: list[int]
    seed: int
    tokens: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class RequestTiming:
    # When the request was due to be sent. TTFT counts from here, so a client that falls behind cannot hide latency.
    arrival_time: float
    first_token_time: float
    last_token_time: float
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int
    output: SampledOutput | None = None  # Only a seeded request keeps its output.

    @property
    def ttft(self) -> float:
        return self.first_token_time - self.arrival_time

    @property
    def tpot(self) -> float | None:
        if self.num_output_tokens <= 1:
            return None
        return (self.last_token_time - self.first_token_time) / (self.num_output_tokens - 1)


def send_workload(
    server: ServerClient, workload: Workload, conversations: Conversations, salt: str | None = None
) -> list[RequestTiming]:
    """Send every request of the conversations, and return the timings in the order in which the requests finished.

    By default the prompts have new random tokens each time, so no run finds another's in the prefix cache. With a
    `salt`, the prompts and the seeds are derived from it and the outputs are kept, which needs a Headrace server.
    """
    try:
        return asyncio.run(_send_workload(server, workload, conversations, salt))
    except* LoadError as errors:
        raise errors.exceptions[0] from None


def resend_alone(server: ServerClient, output: SampledOutput) -> SampledOutput | None:
    """Repeat the request that gave `output`, with no other load, and return the new output."""

    async def resend() -> RequestTiming:
        async with httpx.AsyncClient(**server.client_options) as client:
            return await _send_request(
                client, server, output.prompt, max_tokens=len(output.tokens), arrival_time=0, seed=output.seed
            )

    return asyncio.run(resend()).output


def summarize_timings(timings: Sequence[RequestTiming], workload: Workload) -> RoundMetrics:
    seconds = max(timing.last_token_time for timing in timings) - min(timing.arrival_time for timing in timings)
    ttfts = [timing.ttft for timing in timings]
    tpots = [timing.tpot for timing in timings if timing.tpot is not None]
    within_slo = [
        timing for timing in timings if timing.ttft <= workload.slo_ttft and (timing.tpot or 0) <= workload.slo_tpot
    ]
    num_cached_tokens = sum(timing.num_cached_tokens for timing in timings)
    num_prompt_tokens = sum(timing.num_prompt_tokens for timing in timings)
    return {
        "ttft_seconds": _quantile(ttfts, 0.5),
        "ttft_p99_seconds": _quantile(ttfts, 0.99),
        "tpot_seconds": _quantile(tpots, 0.5),
        "tpot_p99_seconds": _quantile(tpots, 0.99),
        "tokens_per_second": sum(timing.num_output_tokens for timing in timings) / seconds,
        "goodput_per_second": len(within_slo) / seconds,
        "cached_share": num_cached_tokens / num_prompt_tokens,
        "seconds": seconds,
    }


def _quantile(values: list[float], probability: float) -> float | None:
    """Return a quantile, interpolating linearly between the two nearest values."""
    if not values:
        return None
    ordered = sorted(values)
    index, fraction = divmod(probability * (len(values) - 1), 1)
    below = ordered[int(index)]
    above = ordered[min(int(index) + 1, len(values) - 1)]
    return below * (1 - fraction) + above * fraction


def arrival_times(workload: Workload, conversations: Sequence[Sequence[TraceRequest]]) -> list[list[float]]:
    """Return the earliest time of each turn of each conversation, in seconds from the start of the run."""
    if workload.request_rate:
        # Conversations arrive as a Poisson process. Its seed is fixed, so that every variant gets the same bursts.
        rng = random.Random(0)
        times = []
        start = 0.0
        for turns in conversations:
            times.append([start] * len(turns))
            start += rng.expovariate(workload.request_rate)
        return times
    if workload.max_concurrency:
        # In a closed loop, a trace's timestamps are ignored and only the concurrency sets the pace.
        return [[0.0] * len(turns) for turns in conversations]
    first_timestamp = min(turn.timestamp for turns in conversations for turn in turns)
    return [[(turn.timestamp - first_timestamp) * 1e-3 for turn in turns] for turns in conversations]


async def _send_workload(
    server: ServerClient, workload: Workload, conversations: Conversations, salt: str | None
) -> list[RequestTiming]:
    timings: list[RequestTiming] = []
    prompt_salt = salt or secrets.token_hex(8)
    concurrency_limit = asyncio.Semaphore(workload.max_concurrency or MAX_CONCURRENCY)

    async def send_conversation(number: int, turns: list[TraceRequest], times: list[float]) -> None:
        await asyncio.sleep(start + times[0] - time.perf_counter())
        async with concurrency_limit:
            for index, (turn, earliest) in enumerate(zip(turns, times, strict=True)):
                prompt = conversations.prompt(turn, f"{number} {index}", prompt_salt, server.vocab_size)
                # In an open loop, a conversation's first turn is due on schedule, even if the client is late. Any
                # other request is not due until the one before it has finished.
                arrival_time = start + earliest
                if index > 0 or workload.max_concurrency:
                    arrival_time = max(arrival_time, time.perf_counter())
                await asyncio.sleep(arrival_time - time.perf_counter())
                seed = random.Random(f"{salt} {number} {index} seed").getrandbits(63) if salt else None
                timings.append(await _send_request(client, server, prompt, turn.output_length, arrival_time, seed))

    # Connections are not reused, because a request would fail on one that the server has just closed for being idle.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(**server.client_options, limits=limits) as client, asyncio.TaskGroup() as tasks:
        start = time.perf_counter()
        for number, times in enumerate(arrival_times(workload, conversations.turns)):
            tasks.create_task(send_conversation(number, conversations.turns[number], times))
    return timings


async def _sse_data(response: httpx.Response) -> AsyncIterator[str]:
    """Yield the data of each server-sent event, except for the final [DONE].

    httpx's `aiter_lines` will not do: it also splits at Unicode line separators, such as U+2028, which a token can be.
    """
    unfinished_line = b""
    async for chunk in response.aiter_bytes():
        *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data = line.removeprefix(b"data:").decode(errors="replace").strip()
                if data != "[DONE]":
                    yield data


def _request_body(server: ServerClient, prompt: list[int], max_tokens: int, seed: int | None) -> dict[str, Any]:
    body = dict(
        model=server.model,
        prompt=prompt,
        max_tokens=max_tokens,
        # Greedy output after random tokens soon repeats itself, so draft tokens would be accepted far too often.
        temperature=1.0,
        ignore_eos=True,
        stream=True,
        stream_options={"include_usage": True},
    )
    if seed is not None:
        # The model's default filters are switched off, so that the output can be verified from the seed alone.
        body |= dict(seed=seed, top_k=0, top_p=1, min_p=0, repetition_penalty=1, logprobs=0, return_token_ids=True)
    return body


async def _send_request(
    client: httpx.AsyncClient,
    server: ServerClient,
    prompt: list[int],
    max_tokens: int,
    arrival_time: float,
    seed: int | None,
) -> RequestTiming:
    body = _request_body(server, prompt, max_tokens, seed)
    output = None if seed is None else SampledOutput(prompt, seed, tokens=[], logprobs=[])
    token_times: list[float] = []
    usage: dict[str, Any] = {}
    try:
        async with client.stream("POST", "/v1/completions", json=body) as response:
            if not response.is_success:
                text = (await response.aread())[:300].decode(errors="replace")
                raise LoadError(f"{server.url} answered {response.status_code}: {text}")
            async for data in _sse_data(response):
                now = time.perf_counter()
                event = json.loads(data)
                if "error" in event:
                    raise LoadError(f"{server.url} failed a request: {str(event['error'])[:300]}")
                for choice in event.get("choices") or []:
                    if output is None:
                        token_times.append(now)
                        continue
                    # An event without tokens is not timed, so a server cannot fake its TTFT with an empty chunk.
                    if choice["token_ids"]:
                        token_times.append(now)
                    output.tokens.extend(map(int, choice["token_ids"]))
                    output.logprobs.extend(map(float, choice["logprobs"]["token_logprobs"]))
                usage = event.get("usage") or usage
        num_cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    except (httpx.HTTPError, ValueError, TypeError, AttributeError, LookupError, OverflowError) as error:
        raise LoadError(f"a stream from {server.url} broke off: {error!r}") from error

    if not token_times or usage.get("completion_tokens", max_tokens) != max_tokens:
        raise LoadError(
            f"{server.url} gave {usage.get('completion_tokens', 0)} tokens for {max_tokens}: "
            "it must honour ignore_eos and have a long enough context"
        )
    if output and not max_tokens == len(output.tokens) == len(output.logprobs):
        raise LoadError(f"{server.url} counted {max_tokens} tokens, and sent {len(output.tokens)}")
    return RequestTiming(
        arrival_time=arrival_time,
        first_token_time=token_times[0],
        last_token_time=token_times[-1],
        num_prompt_tokens=len(prompt),
        num_cached_tokens=num_cached_tokens,
        num_output_tokens=max_tokens,
        output=output,
    )
