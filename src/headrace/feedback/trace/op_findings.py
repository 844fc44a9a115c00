"""Compares the ops of a trace with the roofline: a finding for each kernel, and the tables of time by op."""

from collections import defaultdict
from collections.abc import Iterator

from headrace.core.costs import Machine
from headrace.feedback import units
from headrace.feedback.calls import DISK_OPS
from headrace.feedback.places import in_any_layer
from headrace.feedback.report import Finding, Place, Row
from headrace.feedback.target import Target
from headrace.feedback.trace.attribution import COMPUTE, TUNED_SHARE, OpTotals, TimeAttribution
from headrace.feedback.trace.capture import Capture

# An op that is far from its roofline is an alarm if fixing it could save more than this fraction of the busy time.
OP_ALARM_SHARE = 0.1
FAR_FROM_ROOFLINE = 0.02  # An op is far from its roofline if it reaches less than this fraction of its speed.
LONG_CALL_SECONDS = 50e-6  # A shorter call is mostly the cost of waking its threads, which the roofline leaves out.
# On the native back end, these ops share the microkernels of each number format, so one change speeds up all three.
PRODUCT_OPS = ("linear", "swiglu", "experts")
PRODUCT_SOURCE = "native/kernels/product.h"  # This chooses among those microkernels.
GGUF_PRODUCT_SOURCE = "native/kernels/gguf_product.h"  # This does the same for all of a GGUF file's types.
NUM_NAMED_PRODUCTS = 3
MIN_QUIET_CORE_SHARE = 0.95  # If the engine had a core for less of the time than this, a finding says so.

LIMITS = (
    "The gain supposes that arithmetic and traffic overlap wholly, and that starting threads is free. "
    "It does not say why the op falls short."
)
GGUF_LIMITS = " The roofline leaves out decoding a GGUF file's blocks and applying their scales, so less is to be won."
DISK_LIMITS = "This op waits for the disk and for Python, which the roofline leaves out. A faster disk may shorten it."


def op_findings(attribution: TimeAttribution, capture: Capture, target: Target) -> Iterator[tuple[OpTotals, Finding]]:
    """Yields each finding after the totals that it describes. The products of one format and phase make one finding."""
    products = defaultdict[tuple[bool, str, str], list[OpTotals]](list)
    for totals in attribution.ops:
        # An alarm keeps its own finding, because a shared microkernel cannot be why one product is so slow.
        if capture.is_native and totals.site.place.op in PRODUCT_OPS and not _is_alarm(totals, attribution):
            products[totals.site.is_gguf, totals.format_name, totals.phase].append(totals)
        else:
            yield totals, _op_finding(totals, attribution, capture, target)
    for members in products.values():
        if len(members) == 1:
            yield members[0], _op_finding(members[0], attribution, capture, target)
        else:
            yield OpTotals.sum(members), _products_finding(members, attribution, capture, target)


def _is_alarm(totals: OpTotals, attribution: TimeAttribution) -> bool:
    if totals.site.place.op in DISK_OPS:
        return False
    is_far = totals.roofline_share < FAR_FROM_ROOFLINE and totals.seconds > LONG_CALL_SECONDS * totals.calls
    return is_far and totals.winnable_seconds > OP_ALARM_SHARE * attribution.busy_seconds


def _op_finding(totals: OpTotals, attribution: TimeAttribution, capture: Capture, target: Target) -> Finding:
    place = totals.site.place
    evidence = _evidence(totals, capture)
    if totals.site.num_kernels > 1:
        evidence += f" Each call launches {totals.site.num_kernels} kernels."
    shape = f"{totals.rows / totals.calls:.0f} rows of {place.shape or 'any'}"
    return Finding(
        severity="alarm" if _is_alarm(totals, attribution) else "note",
        kind="op",
        title=_title(_name(totals), totals, attribution),
        place=place.model_copy(update={"layer": _layer(totals) or None, "shape": shape}),
        evidence=evidence,
        limits=_limits(totals),
        next=_next_command(totals, target),
    )


def _products_finding(
    members: list[OpTotals], attribution: TimeAttribution, capture: Capture, target: Target
) -> Finding:
    """Describes several products together. Its place and its next command are those of the one with the most to win."""
    totals = OpTotals.sum(members)
    named = [
        f"{_name_with_types(member)} ({units.seconds(member.seconds)}, at {member.roofline_share:.0%})"
        for member in members[:NUM_NAMED_PRODUCTS]
    ]
    number_format = "INT8" if totals.format_name == "int8" else totals.format_name
    source = PRODUCT_SOURCE
    if totals.site.is_gguf:
        number_format = "GGUF" if totals.format_name == "int8" else f"{number_format} GGUF"
        source = GGUF_PRODUCT_SOURCE
    return Finding(
        severity="note",
        kind="op",
        title=_title(f"The {number_format} products", totals, attribution),
        place=Place(op=totals.site.place.op, layer=_layer(totals) or None, source=source),
        evidence=f"{_evidence(totals, capture)} They share their microkernels. The most is in {', '.join(named)}.",
        limits=_limits(totals),
        next=_next_command(totals, target),
    )


def _layer(totals: OpTotals) -> str:
    return in_any_layer(totals.site.place.layer or "")


def _name(totals: OpTotals) -> str:
    layer = _layer(totals)
    return f"{totals.site.place.op} of {layer}" if layer else str(totals.site.place.op)


def _name_with_types(totals: OpTotals) -> str:
    """One place in a GGUF model has other types in other layers, which only its shape tells apart."""
    return f"{_name(totals)} at {totals.site.place.shape}" if totals.site.is_gguf else _name(totals)


def _limits(totals: OpTotals) -> str:
    if totals.site.place.op in DISK_OPS:
        return DISK_LIMITS
    return LIMITS + GGUF_LIMITS if totals.site.is_gguf else LIMITS


def _title(name: str, totals: OpTotals, attribution: TimeAttribution) -> str:
    if not totals.gain_seconds:
        return f"{name} in {totals.phase}: little to win, and at most {units.seconds(totals.winnable_seconds)}"
    share = totals.gain_seconds / attribution.busy_seconds
    return f"{name} in {totals.phase}: about {units.seconds(totals.gain_seconds)} to win, {share:.0%} of the busy time"


def _evidence(totals: OpTotals, capture: Capture) -> str:
    limit = totals.limit
    if limit == COMPUTE:
        peak = capture.machine.operations_per_second[totals.format_name]
        limit += f", whose peak is {units.number(peak / 1e9)} Gop/s"
    evidence = (
        f"{totals.calls:,} calls took {units.seconds(totals.seconds)}, "
        f"at {totals.operations / totals.seconds / 1e9:.1f} Gop/s and "
        f"{totals.traffic_bytes / totals.seconds / 1e9:.1f} GB/s. "
        f"Limited by {limit}, they need {units.seconds(totals.least_seconds)}, "
        f"so they run at {totals.roofline_share:.0%} of the roofline."
    )
    if capture.is_native and capture.core_share < MIN_QUIET_CORE_SHARE:
        evidence += f" The machine was busy, and gave the engine a core for only {capture.core_share:.0%} of the time."
    if totals.gain_seconds and totals.least_seconds and totals.site.place.op not in DISK_OPS:
        evidence += (
            f" A tuned kernel should reach about {totals.least_seconds / totals.tuned_seconds:.0%}, "
            f"which is {units.number(totals.seconds / totals.tuned_seconds)} times as fast."
        )
    return f"{evidence} Threads were idle for {totals.idle_seconds / totals.seconds:.0%} of the time."


def _next_command(totals: OpTotals, target: Target) -> str:
    op = totals.site.place.op
    if totals.phase not in ("prefill", "decode") or op in ("take_rows", "log_probabilities", *DISK_OPS):
        return target.command("trace")  # `bench --op` cannot time these.
    model = target.served_model if target.is_url else target.single_process
    if model is None:
        return target.command("trace")
    layer = _layer(totals)
    return model.command("bench", "--op", f"{op}:{layer}" if layer else op)


def op_tables(attribution: TimeAttribution, machine: Machine) -> dict[str, list[Row]]:
    """Returns the machine's peaks, the time of each op in all layers together, and its time at each place in them."""
    by_op = defaultdict[tuple[str | None, str, str], list[OpTotals]](list)
    for totals in attribution.ops:
        by_op[totals.site.place.op, totals.format_name, totals.phase].append(totals)
    sums = sorted(map(OpTotals.sum, by_op.values()), key=lambda totals: -totals.seconds)
    return {
        "peaks": list(_peak_rows(machine)),
        "op_totals": [_op_total_row(totals, attribution.busy_seconds) for totals in sums],
        "ops": [_op_row(totals) for totals in attribution.ops],
    }


def _peak_rows(machine: Machine) -> Iterator[Row]:
    for name, peak in machine.operations_per_second.items():
        tuned_share = TUNED_SHARE * machine.usable_share(name)
        yield dict(limit=name, operations_per_second=peak, bytes_per_second=None, tuned_share=tuned_share)
    for name, peak in (("memory", machine.memory_bytes_per_second), ("cache", machine.cache_bytes_per_second)):
        yield dict(limit=name, operations_per_second=None, bytes_per_second=peak, tuned_share=TUNED_SHARE)


def _op_total_row(totals: OpTotals, busy_seconds: float) -> Row:
    return dict(
        op=totals.site.place.op,
        format=totals.format_name,
        phase=totals.phase,
        calls=totals.calls,
        seconds=totals.seconds,
        share=totals.seconds / busy_seconds,
        operations_per_second=totals.operations / totals.seconds,
        bytes_per_second=totals.traffic_bytes / totals.seconds,
        limit=totals.limit,
        roofline_share=totals.roofline_share,
        gain_seconds=totals.gain_seconds,
        winnable_seconds=totals.winnable_seconds,
    )


def _op_row(totals: OpTotals) -> Row:
    place = totals.site.place
    return dict(
        op=place.op,
        layer=_layer(totals),
        shape=place.shape,
        phase=totals.phase,
        calls=totals.calls,
        seconds=totals.seconds,
        gain_seconds=totals.gain_seconds,
        winnable_seconds=totals.winnable_seconds,
        roofline_share=totals.roofline_share,
        limit=totals.limit,
        idle_share=totals.idle_seconds / totals.seconds,
        format=totals.format_name,
        operations_per_second=totals.operations / totals.seconds,
        bytes_per_second=totals.traffic_bytes / totals.seconds,
    )
