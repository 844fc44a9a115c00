"""Suggests flags of `serve` from what a trace saw. docs/feedback.md lists the rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from headrace.core.plan import DEFAULT_MAX_NUM_SEQS
from headrace.core.system import usable_threads
from headrace.feedback.report import Row
from headrace.feedback.trace.attribution import EXPERT_READS, MEMORY, NO_REQUESTS
from headrace.feedback.trace.capture import ServedModel

# These three are fractions of the time in which the engine had requests.
MIN_EXPERT_WAIT_SHARE = 0.1
MIN_WEIGHT_READING_SHARE = 0.3
MIN_KV_READING_SHARE = 0.25
MIN_QUEUED_SHARE = 0.2  # Of the requests' whole time.
MIN_MEMORY_GROWTH = 1.2  # A smaller rise of --memory is not worth a restart.
MIN_DRAFT_ACCEPTANCE = 0.3

Suggestion = tuple[str, str]  # A flag with its value, and the reason for it.


@dataclass(frozen=True)
class Observed:
    """What was seen of the busiest worker."""

    served: ServedModel
    tables: Mapping[str, list[Row]]
    counters: Mapping[str, float]  # How much each sample of /metrics grew.
    max_batch_size: int
    is_one_process: bool  # Otherwise, its cores and memory are shared with others, or are another machine's.

    @property
    def expert_wait_share(self) -> float:
        shares = {row["cause"]: float(row["share"] or 0) for row in self.tables["attribution"]}
        return shares.get(EXPERT_READS, 0) / (1 - shares.get(NO_REQUESTS, 0))

    @property
    def num_preemptions(self) -> int:
        return round(self.counters.get("vllm:num_preemptions_total", 0))

    def memory_bound_share(self, *ops: str) -> float:
        """Returns the share of the busy time in which these ops were limited by memory bandwidth."""
        rows = [row for row in self.tables["op_totals"] if row["op"] in ops and row["limit"] == MEMORY]
        return sum(float(row["share"] or 0) for row in rows)

    def ratio(self, numerator: str, denominator: str) -> float | None:
        return self.counters[numerator] / self.counters[denominator] if self.counters.get(denominator) else None


def suggest_flags(observed: Observed) -> Iterator[Suggestion]:
    """Those that cost no accuracy come first."""
    for rule in (_backend, _threads, _memory, _max_num_seqs, _speculate, _quantization, _kv_cache_dtype):
        yield from rule(observed)


def _backend(observed: Observed) -> Iterator[Suggestion]:
    options = observed.served.options
    if options.device == "cpu" and options.backend == "torch":
        yield "--backend native", "on a CPU, the torch back end is a slow reference."


def _threads(observed: Observed) -> Iterator[Suggestion]:
    options = observed.served.options
    cores = usable_threads()
    if observed.is_one_process and options.device == "cpu" and options.threads not in (None, cores):
        yield f"--threads {cores}", f"it has {options.threads}, and one for each physical core is usually the fastest."


def _memory(observed: Observed) -> Iterator[Suggestion]:
    served = observed.served
    memory = served.options.memory
    if not (memory and observed.is_one_process and served.options.device == "cpu"):
        return
    if observed.expert_wait_share >= MIN_EXPERT_WAIT_SHARE:
        wanted = memory + served.weight_bytes
        reason = f"steps waited for experts from disk for {observed.expert_wait_share:.0%} of the time"
    elif observed.num_preemptions:
        wanted = 2 * memory
        reason = f"requests outgrew the KV cache, and were preempted {observed.num_preemptions:,} times"
    else:
        return
    megabytes = min(wanted, served.max_memory_bytes) // 10**6
    if megabytes * 10**6 >= MIN_MEMORY_GROWTH * memory:
        size = f"{megabytes // 1000}GB" if megabytes >= 20_000 else f"{megabytes}MB"
        yield f"--memory {size}", f"{reason}, and the machine has that much room."


def _max_num_seqs(observed: Observed) -> Iterator[Suggestion]:
    limit = observed.served.options.max_num_seqs
    queued = observed.ratio("vllm:request_queue_time_seconds_sum", "vllm:e2e_request_latency_seconds_sum") or 0
    if limit <= observed.max_batch_size and limit < DEFAULT_MAX_NUM_SEQS and queued >= MIN_QUEUED_SHARE:
        reason = (
            f"requests spent {min(queued, 1):.0%} of their time in the queue, because only {limit} may run at once."
        )
        yield f"--max-num-seqs {DEFAULT_MAX_NUM_SEQS}", reason


def _speculate(observed: Observed) -> Iterator[Suggestion]:
    accepted = observed.ratio("vllm:spec_decode_num_accepted_tokens_total", "vllm:spec_decode_num_draft_tokens_total")
    is_forced = observed.served.options.speculate in ("mtp", "lookup")
    if is_forced and accepted is not None and accepted < MIN_DRAFT_ACCEPTANCE:
        yield (
            "--speculate auto",
            f"only {accepted:.0%} of the drafts were accepted, and auto drafts only when it gains.",
        )


def _quantization(observed: Observed) -> Iterator[Suggestion]:
    served = observed.served
    if served.is_packed or served.options.device != "cpu":
        return
    if served.options.quantization == "none":
        yield "--quantization w8a8", "INT8 products are faster and the weights smaller, for a small loss of accuracy."
    if served.options.quantization != "w8a8" or served.is_gguf:
        return
    share = observed.expert_wait_share + observed.memory_bound_share("swiglu", "experts")  # The rest stays INT8.
    if share >= MIN_WEIGHT_READING_SHARE:
        reason = f"reading MLP weights limited {share:.0%} of the time. It is less accurate, about as Q4_K_M is."
        yield "--quantization w4a8", reason


def _kv_cache_dtype(observed: Observed) -> Iterator[Suggestion]:
    served = observed.served
    if served.options.kv_cache_dtype not in ("auto", "bfloat16", "float32") or not served.supports_int8_kv_cache:
        return
    share = observed.memory_bound_share("attention")
    if observed.num_preemptions:
        yield (
            "--kv-cache-dtype int8",
            "requests outgrew the KV cache, and that halves it, for a small loss of accuracy.",
        )
    elif share >= MIN_KV_READING_SHARE:
        reason = (
            f"reading the KV cache limited {share:.0%} of the time, and that halves it, for a small loss of accuracy."
        )
        yield "--kv-cache-dtype int8", reason
