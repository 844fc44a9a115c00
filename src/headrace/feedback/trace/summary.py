"""The sentences with which a `trace` opens: the server's speed in tokens a second, and the flags worth changing."""

from collections.abc import Iterable, Mapping

from headrace.feedback import units
from headrace.feedback.report import Report, Row
from headrace.feedback.trace.attribution import phase_of
from headrace.feedback.trace.capture import Capture
from headrace.feedback.trace.flag_advice import Observed, suggest_flags
from headrace.feedback.trace.op_findings import MIN_QUIET_CORE_SHARE


def add_summary(report: Report, captures: Mapping[str, Capture], counters: Mapping[str, float], seconds: float) -> None:
    """`counters` has how much each sample of the server's /metrics grew in these seconds."""
    if "attribution" not in report.tables:
        report.summary = ["The server was idle, so there is no speed to report."]
        return
    speed = _speed_row(captures.values(), counters, seconds)
    report.tables["speed"] = [speed]
    report.summary = [_describe_speed(speed)]
    core_share = float(report.setup["core_share"] or 1)
    if core_share < MIN_QUIET_CORE_SHARE:
        report.summary.append(f"The engine waited for a core for {1 - core_share:.0%} of the time, which slowed it.")

    served = captures[str(report.setup.get("worker", ""))].served
    if not served:
        return
    is_one_process = "" in captures and served.options.world_size == 1
    observed = Observed(served, report.tables, counters, int(speed["streams"] or 0), is_one_process)
    suggestions = dict(suggest_flags(observed))
    report.tables["flags"] = [dict(flag=flag, reason=reason) for flag, reason in suggestions.items()]
    report.summary += [f"Try {flag}: {reason}" for flag, reason in suggestions.items()]
    if not suggestions:
        report.summary.append("No flag looks worth changing for this load.")
    if report.findings and not report.alarms:
        report.summary.append("The rest is for those who work on Headrace's own code.")


def _speed_row(captures: Iterable[Capture], counters: Mapping[str, float], seconds: float) -> Row:
    prefill_tokens = 0
    prefill_seconds = 0.0
    num_streams = 0
    for capture in captures:
        passes = capture.stages[-1].passes if capture.stages else capture.passes
        prefill_tokens += sum(each.prompt_rows for each in passes if phase_of(each) == "prefill")
        prefill_seconds += _prefill_seconds(capture)
        num_streams = max([num_streams, *(len(each.extents) for each in passes)])
    between_tokens = counters.get("vllm:inter_token_latency_seconds_sum")
    return dict(
        prefill_tokens_per_second=prefill_tokens / prefill_seconds if prefill_seconds else None,
        one_stream_per_second=counters["vllm:inter_token_latency_seconds_count"] / between_tokens
        if between_tokens
        else None,
        all_streams_per_second=counters.get("vllm:generation_tokens_total", 0) / seconds,
        streams=num_streams,
    )


def _prefill_seconds(capture: Capture) -> float:
    """Returns the time in which a worker ran a pass with prompt tokens, in any of its pipeline stages."""
    periods = [(each.start, each.end) for each in capture.passes if phase_of(each) == "prefill"]
    for stage in capture.stages:
        offset = stage.clock_offset
        periods += [(each.start - offset, each.end - offset) for each in stage.passes if phase_of(each) == "prefill"]
    total = 0
    counted_until = 0
    for start, end in sorted(periods):
        total += max(0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return total / 1e9


def _describe_speed(speed: Row) -> str:
    def rate(column: str) -> str:
        return units.cell(column, speed[column])

    parts = []
    if speed["prefill_tokens_per_second"]:
        parts.append(f"{rate('prefill_tokens_per_second')} in prefill")
    if speed["one_stream_per_second"]:
        parts.append(f"{rate('one_stream_per_second')} in decode for each stream")
    text = f"Tokens a second: {', and '.join(parts)}. " if parts else ""
    streams = f", with up to {speed['streams']} requests in a step" if speed["streams"] != 1 else ""
    return f"{text}Over the whole trace it generated {rate('all_streams_per_second')} a second{streams}."
