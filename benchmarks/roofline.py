"""Compares whole requests with the machine's roofline: decode with memory bandwidth, and prefill with the INT8 peak.

Each round measures the limits and then the requests. The bytes and operations are the least that the model needs: its
weights and state, and its INT8 products. Everything else that a step does, Python included, counts only as time.
"""

import argparse
import random
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.models import model_folder, random_prompt
from benchmarks.report import interleave, print_table, ratio, seconds_of
from benchmarks.speed import DECODE, PREFILL, Measure
from headrace import LLM, SamplingParams
from headrace.api.tracing import MAX_TRACE_SECONDS
from headrace.core.costs import Cost, Extent
from headrace.core.state import Format
from headrace.feedback.outline import SAMPLED_ROW_OPS, ModelOutline
from headrace.feedback.trace.attribution import attribute_time
from headrace.feedback.trace.capture import Capture
from headrace.feedback.trace.session import ProfilerSession
from headrace.service.local import LocalService

MIN_SHOWN_SHARE = 0.01  # An op gets its own row if it takes at least this share of a phase's time.


def costs(outline: ModelOutline, step: Extent) -> Iterator[Cost]:
    """Yields the cost of every op call in one step."""
    for kind, call in outline.calls.items():
        yield from [call.formula.cost(1 if kind in SAMPLED_ROW_OPS else step.rows, [step])] * outline.counts[kind]


def traced(service: LocalService, work: Callable[[], object]) -> Capture:
    """Profiles the service while `work` runs."""
    session = ProfilerSession(service, MAX_TRACE_SECONDS)
    work()
    return Capture.model_validate_json(session.stop()[""])


def print_profile(capture: Capture, phase: str) -> None:
    accounts = attribute_time(capture)
    seconds = Counter[str]()
    roofline_seconds = Counter[str]()
    for account in accounts.ops:
        op = account.site.place.op
        name = f"{op}, {account.site.formula.format.name}" if op == "linear" else op
        if account.phase == phase:
            seconds[name] += account.seconds
            roofline_seconds[name] += account.least_seconds
    python_seconds = accounts.busy_seconds - sum(account.seconds for account in accounts.ops)
    total = seconds.total() + python_seconds
    shown = [(name, op_seconds) for name, op_seconds in seconds.most_common() if op_seconds >= MIN_SHOWN_SHARE * total]
    rows = [
        [name, f"{op_seconds / total:.1%}", f"{roofline_seconds[name] / op_seconds:.0%}"] for name, op_seconds in shown
    ]
    rest = ["Other ops", f"{(seconds.total() - sum(op_seconds for _, op_seconds in shown)) / total:.1%}", ""]
    print_table(
        [phase.title(), "Time", "Of its roofline"], [*rows, rest, ["Python", f"{python_seconds / total:.1%}", ""]]
    )


def compare(model: str, rounds: int) -> None:
    rng = random.Random(0)
    with LLM(model_folder(model), speculate="off", prefix_cache=False) as llm:
        service = llm._service
        outline = ModelOutline(service.loader)
        middle = Extent(DECODE.prompt + DECODE.decoded // 2, 1)
        token_bytes = sum(cost.memory_bytes for cost in costs(outline, middle))
        products = (cost for cost in costs(outline, Extent(0, PREFILL.prompt)) if cost.format is Format.INT8)
        token_operations = sum(cost.operations for cost in products) / PREFILL.prompt

        def seconds(measure: Measure, length: int) -> float:
            params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
            return seconds_of(partial(llm.generate, random_prompt(measure.prompt, rng), params))

        def rate(measure: Measure) -> float:
            return measure.rate({length: seconds(measure, length) for length in measure.reply_lengths})

        work = {
            "memory": lambda: traced(service, list).machine.memory_bytes_per_second,
            "decode": lambda: token_bytes * rate(DECODE),
            "peak": lambda: traced(service, list).machine.operations_per_second["int8"],
            "prefill": lambda: token_operations * rate(PREFILL),
        }
        rates = interleave(work, rounds)
        rows = []
        for name, per_token, achieved, limit in (
            ("Decode, bytes", token_bytes, rates["decode"], rates["memory"]),
            ("Prefill, INT8 operations", token_operations, rates["prefill"], rates["peak"]),
        ):
            best_rates = f"{max(achieved) / 1e9:,.1f}", f"{max(limit) / 1e9:,.1f}"
            rows.append([name, f"{per_token / 1e6:,.0f}", *best_rates, ratio(achieved, limit)])
        print_table([model, "Millions a token", "Billions a second, at best", "The machine's limit", "Share"], rows)
        print_profile(traced(service, partial(seconds, DECODE, DECODE.decoded)), "decode")
        print_profile(traced(service, partial(seconds, PREFILL, 1)), "prefill")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["mini", "slice"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for model in arguments.models:
        compare(model, arguments.rounds)


if __name__ == "__main__":
    main()
