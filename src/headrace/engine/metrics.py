"""Prometheus metrics. Those that vLLM also has keep its names, so that dashboards and routers work unchanged."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from headrace.core.load import ExpertCacheStats, StatsSource
from headrace.core.request import EngineOutput, FinishReason, Request
from headrace.core.state import PAGE_TOKENS

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
TOKENS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))


@dataclass
class RequestTimes:
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None  # When its first step was scheduled.
    first_token: float | None = None
    last_token: float | None = None


class Metrics:
    def __init__(self, model_name: str, scheduler: StatsSource, blocks: int = 0) -> None:
        """`blocks` is the size of the block pool, if the scheduler cannot tell yet."""
        self.registry = CollectorRegistry()
        self.model_name = _without_folders(model_name)
        self._scheduler = scheduler
        load = scheduler.load
        for name, text, read in (
            ("vllm:num_requests_running", "Requests that hold blocks", lambda: load().running),
            ("vllm:num_requests_waiting", "Requests in the waiting queue", lambda: load().waiting),
            ("vllm:kv_cache_usage_perc", "Fraction of the block pool in use, from 0 to 1", lambda: load().usage),
        ):
            Gauge(name, text, ["model_name"], registry=self.registry).labels(self.model_name).set_function(read)
        self._prompt_tokens = self.counter("vllm:prompt_tokens", "Prompt tokens of requests that reached a reply")
        self._generated = self.counter("vllm:generation_tokens", "Tokens generated")
        self._preemptions = self.counter("vllm:num_preemptions", "Preemptions of running requests")
        self._queries = self.counter("vllm:prefix_cache_queries", "Prompt tokens looked for in the prefix cache")
        self._hits = self.counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache")
        self._drafts = self.counter("vllm:spec_decode_num_drafts", "Speculative steps of one request")
        self._drafted = self.counter("vllm:spec_decode_num_draft_tokens", "Draft tokens verified")
        self._accepted = self.counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted")
        self._accepted_at = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted, by their position in the draft",
            ["model_name", "position"],
            registry=self.registry,
        )
        self._ttft = self._histogram("vllm:time_to_first_token_seconds", "From arrival to the first token")
        self._itl = self._histogram("vllm:inter_token_latency_seconds", "From one token to the next")
        self._latency = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to the end")
        self._queued = self._histogram("vllm:request_queue_time_seconds", "From arrival to the first step")
        self._prefill = self._histogram("vllm:request_prefill_time_seconds", "From the first step to the first token")
        self._decode = self._histogram("vllm:request_decode_time_seconds", "From the first token to the last")
        self._tpot = self._histogram("vllm:request_time_per_output_token_seconds", "Mean time of one output token")
        self._prompt_sizes = self._histogram("vllm:request_prompt_tokens", "Tokens of a prompt", TOKENS)
        self._reply_sizes = self._histogram("vllm:request_generation_tokens", "Tokens of a reply", TOKENS)
        pool = dict(block_size=PAGE_TOKENS, enable_prefix_caching=scheduler.enable_prefix_caching)
        pool |= dict(num_gpu_blocks=blocks or load().blocks)
        Gauge("vllm:cache_config_info", "The block pool", pool, registry=self.registry).labels(**pool).set(1)
        ProcessCollector(registry=self.registry)
        labels = ["model_name", "finished_reason"]
        self._ended = Counter("vllm:request_success", "Requests ended", labels, registry=self.registry)
        labels = ["model_name", "rank"]
        self._weight_bytes = Gauge("headrace:weight_bytes", "Packed weights held", labels, registry=self.registry)
        self._token_bytes = Gauge(
            "headrace:cache_bytes_per_token", "KV cache bytes for each token", labels, registry=self.registry
        )
        self._expert_bytes = self.counter("headrace:expert_read_bytes", "Bytes of experts read from disk")
        self._expert_queries = self.counter("headrace:expert_cache_queries", "Experts looked for in the expert cache")
        self._expert_hits = self.counter("headrace:expert_cache_hits", "Experts found there, and not just prefetched")
        self._expert_wait = self.counter("headrace:expert_wait_seconds", "Time that steps waited for experts' reads")
        self._preemptions_seen = 0

    def describe_rank(self, rank: int, weight_bytes: int, cache_bytes_per_token: float) -> None:
        self._weight_bytes.labels(self.model_name, rank).set(weight_bytes)
        self._token_bytes.labels(self.model_name, rank).set(cache_bytes_per_token)

    def scheduled(self, prefills: Iterable[RequestTimes]) -> None:
        """Records the queue time of each request in its first step, and updates the count of preemptions."""
        for timing in prefills:
            if timing.started is None:
                timing.started = time.monotonic()
                self._queued.observe(timing.started - timing.arrived)
        if (preemptions := self._scheduler.preemptions) > self._preemptions_seen:
            self._preemptions.inc(preemptions - self._preemptions_seen)
            self._preemptions_seen = preemptions

    def token(self, request: Request, output: EngineOutput, timing: RequestTimes) -> None:
        now = time.monotonic()
        if timing.last_token is None:
            self._prompt_tokens.inc(len(request.prompt))
            self._queries.inc(len(request.prompt) * self._scheduler.enable_prefix_caching)
            self._hits.inc(output.num_cached_tokens)
            self._ttft.observe(now - timing.arrived)
            self._prefill.observe(now - (timing.started or now))
            timing.first_token = now
        else:
            self._itl.observe(now - timing.last_token)
        self._generated.inc()
        timing.last_token = now

    def verified(self, drafts: int, accepted: int) -> None:
        self._drafts.inc()
        self._drafted.inc(drafts)
        self._accepted.inc(accepted)
        for position in range(accepted):
            self._accepted_at.labels(self.model_name, position).inc()

    def streamed_experts(self, since_last_call: ExpertCacheStats) -> None:
        self._expert_bytes.inc(since_last_call.read_bytes)
        self._expert_queries.inc(since_last_call.queries)
        self._expert_hits.inc(since_last_call.hits)
        self._expert_wait.inc(since_last_call.wait_seconds)

    def ended(self, reason: FinishReason, timing: RequestTimes, prompt_tokens: int, tokens: int) -> None:
        self._ended.labels(self.model_name, reason).inc()
        self._latency.observe(time.monotonic() - timing.arrived)
        self._prompt_sizes.observe(prompt_tokens)
        self._reply_sizes.observe(tokens)
        if timing.first_token and timing.last_token and tokens > 1:
            self._decode.observe(timing.last_token - timing.first_token)
            self._tpot.observe((timing.last_token - timing.first_token) / (tokens - 1))

    def totals(self) -> dict[str, float]:
        """Returns the sums since the start from which hit rates and mean speeds are worked out."""
        return {
            "prompt_tokens": _read(self._prompt_tokens, "_total"),
            "cached_tokens": _read(self._hits, "_total"),
            "prefill_seconds": _read(self._prefill, "_sum"),
            "output_tokens": _read(self._generated, "_total"),
            "decoded_tokens": _read(self._itl, "_count"),
            "decode_seconds": _read(self._itl, "_sum"),
            "draft_tokens": _read(self._drafted, "_total"),
            "accepted_draft_tokens": _read(self._accepted, "_total"),
            "expert_queries": _read(self._expert_queries, "_total"),
            "expert_hits": _read(self._expert_hits, "_total"),
            "expert_read_bytes": _read(self._expert_bytes, "_total"),
            "preemptions": _read(self._preemptions, "_total"),
        }

    def counter(self, name: str, text: str) -> Counter:
        return Counter(name, text, ["model_name"], registry=self.registry).labels(self.model_name)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
        return Histogram(name, text, ["model_name"], registry=self.registry, buckets=buckets).labels(self.model_name)


def _read(metric: Counter | Histogram, suffix: str) -> float:
    samples = (sample for family in metric.collect() for sample in family.samples)
    return next(sample.value for sample in samples if sample.name.endswith(suffix))


def _without_folders(model_name: str) -> str:
    """/metrics needs no key, so a model that is served under its local path is labelled with its folder's name."""
    with contextlib.suppress(OSError, RuntimeError):  # A served name need not be a valid path.
        path = Path(model_name).expanduser()
        if path.is_dir():
            return path.name or path.resolve().name
    return model_name
