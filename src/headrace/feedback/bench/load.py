"""Sends a workload to /v1/completions as token ids, and times each stream."""

import asyncio
import json
import random
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import httpx

from headrace.core.errors import LoadError
from headrace.feedback.bench.workload import MOST_AT_ONCE, Conversations, TraceRequest, Workload
from headrace.feedback.servers import ServerClient


@dataclass(frozen=True)
class SampledOutput:
    """All that is needed to verify one: it was drawn with this seed, at temperature 1 and with no filter."""

    prompt: list[int]
    seed: int
    tokens: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class RequestTiming:
    due: float  # a request that had to wait for the client is late, and that counts
    first: float
    last: float
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    reply: SampledOutput | None = None

    @property
    def ttft(self) -> float:
        return self.first - self.due

    @property
    def tpot(self) -> float | None:
        return (self.last - self.first) / (self.tokens - 1) if self.tokens > 1 else None


def send_workload(
    server: ServerClient, workload: Workload, conversations: Conversations, salt: str | None = None
) -> list[RequestTiming]:
    """The tokens are new each time, so no run finds another's prompts in a cache.

    With a `salt`, they and the seeds follow from that instead, and replies are kept. That needs a server of ours.
    """
    try:
        return asyncio.run(_drive(server, workload, conversations, salt))
    except* LoadError as errors:
        raise errors.exceptions[0] from None


def resend_alone(server: ServerClient, reply: SampledOutput) -> SampledOutput | None:
    async def ask() -> RequestTiming:
        async with httpx.AsyncClient(**server.client_options) as client:
            return await _complete(client, server, reply.prompt, len(reply.tokens), 0, reply.seed)

    return asyncio.run(ask()).reply


def summarize_timings(timings: Sequence[RequestTiming], workload: Workload) -> dict[str, float | None]:
    seconds = max(each.last for each in timings) - min(each.due for each in timings)
    ttfts, tpots = [each.ttft for each in timings], [each.tpot for each in timings if each.tpot is not None]
    good = sum(each.ttft <= workload.slo_ttft and (each.tpot or 0) <= workload.slo_tpot for each in timings)
    return {
        "ttft_seconds": _quantile(ttfts, 0.5),
        "ttft_p99_seconds": _quantile(ttfts, 0.99),
        "tpot_seconds": _quantile(tpots, 0.5),
        "tpot_p99_seconds": _quantile(tpots, 0.99),
        "tokens_per_second": sum(each.tokens for each in timings) / seconds,
        "goodput_per_second": good / seconds,
        "cached_share": sum(each.cached_tokens for each in timings) / sum(each.prompt_tokens for each in timings),
        "seconds": seconds,
    }


def _quantile(values: list[float], share: float) -> float | None:
    if not values:
        return None
    ordered, (index, rest) = sorted(values), divmod(share * (len(values) - 1), 1)
    return ordered[int(index)] * (1 - rest) + ordered[min(int(index) + 1, len(values) - 1)] * rest


def arrival_times(workload: Workload, conversations: Sequence[Sequence[TraceRequest]]) -> list[list[float]]:
    """The earliest time of each turn. The same in every run, so that two variants meet the same bursts."""
    if workload.request_rate:
        source = random.Random(0)
        starts = accumulate((source.expovariate(workload.request_rate) for _ in conversations), initial=0.0)
        return [[start] * len(turns) for start, turns in zip(starts, conversations, strict=False)]
    first = min(turn.timestamp for turns in conversations for turn in turns)
    pace = 0 if workload.max_concurrency else 1e-3
    return [[(turn.timestamp - first) * pace for turn in turns] for turns in conversations]


async def _drive(
    server: ServerClient, workload: Workload, conversations: Conversations, given: str | None
) -> list[RequestTiming]:
    timings: list[RequestTiming] = []
    salt, places = given or secrets.token_hex(8), asyncio.Semaphore(workload.max_concurrency or MOST_AT_ONCE)

    async def converse(number: int, turns: list[TraceRequest], times: list[float]) -> None:
        await asyncio.sleep(start + times[0] - time.perf_counter())
        async with places:
            for index, (turn, earliest) in enumerate(zip(turns, times, strict=True)):
                prompt = conversations.prompt(turn, f"{number} {index}", salt, server.vocab_size)
                is_open_loop = index == 0 and not workload.max_concurrency
                due = start + earliest if is_open_loop else max(start + earliest, time.perf_counter())
                await asyncio.sleep(due - time.perf_counter())
                seed = random.Random(f"{salt} {number} {index} seed").getrandbits(63) if given else None
                timings.append(await _complete(client, server, prompt, turn.output_length, due, seed))

    # A connection that a server has just closed for being idle would fail a request, so none is used twice.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(**server.client_options, limits=limits) as client, asyncio.TaskGroup() as tasks:
        start = time.perf_counter()
        for number, times in enumerate(arrival_times(workload, conversations.turns)):
            tasks.create_task(converse(number, conversations.turns[number], times))
    return timings


async def _lines(response: httpx.Response) -> AsyncIterator[str]:
    """httpx's own also end at U+2028 and its kin, which a token may be."""
    rest = b""
    async for data in response.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line.decode(errors="replace")


async def _complete(
    client: httpx.AsyncClient, server: ServerClient, prompt: list[int], tokens: int, due: float, seed: int | None
) -> RequestTiming:
    # Sampled, since a greedy reply to random tokens soon loops, and drafts would then be accepted far too often.
    body = dict(model=server.model, prompt=prompt, max_tokens=tokens, temperature=1.0, ignore_eos=True, stream=True)
    reply = None if seed is None else SampledOutput(prompt, seed, [], [])
    if reply:
        body |= dict(seed=seed, top_k=0, top_p=1, min_p=0, repetition_penalty=1, logprobs=0, return_token_ids=True)
    times: list[float] = []
    usage: dict[str, Any] = {}
    try:
        async with client.stream(
            "POST", "/v1/completions", json=body | {"stream_options": {"include_usage": True}}
        ) as r:
            if not r.is_success:
                raise LoadError(
                    f"{server.url} answered {r.status_code}: {(await r.aread())[:300].decode(errors='replace')}"
                )
            async for line in _lines(r):
                if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                    arrived, event = time.perf_counter(), json.loads(data)
                    if "error" in event:
                        raise LoadError(f"{server.url} failed a request: {str(event['error'])[:300]}")
                    for choice in event.get("choices") or ():
                        times += [arrived] if not reply or choice["token_ids"] else []
                        if reply:
                            reply.tokens.extend(map(int, choice["token_ids"]))
                            reply.logprobs.extend(map(float, choice["logprobs"]["token_logprobs"]))
                    usage = event.get("usage") or usage
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    except (httpx.HTTPError, ValueError, TypeError, AttributeError, LookupError, OverflowError) as error:
        raise LoadError(f"a stream from {server.url} broke off: {error!r}") from error
    if not times or usage.get("completion_tokens", tokens) != tokens:
        given = usage.get("completion_tokens", 0)
        raise LoadError(f"{server.url} gave {given} tokens for {tokens}: it must honour ignore_eos and have the room")
    if reply and not tokens == len(reply.tokens) == len(reply.logprobs):
        raise LoadError(f"{server.url} counted {tokens} tokens, and sent {len(reply.tokens)}")
    return RequestTiming(due, times[0], times[-1], len(prompt), cached, tokens, reply)
