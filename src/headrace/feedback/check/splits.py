"""Each way in which serving divides a sequence's work, against that sequence prefilled whole and alone."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.core.errors import EngineError
from headrace.core.state import REPLAY_BUFFER_TOKENS, PerToken
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check.case import outputs_of
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.precision import row_errors
from headrace.feedback.check.replay import Part, Rehearsal
from headrace.feedback.patching import replaced
from headrace.feedback.report import Finding, Place, Report
from headrace.ops.native.library import Runtime
from headrace.ops.native.ops import NativeOps
from headrace.scheduler.scheduler import SchedulerConfig

DECODED = 30  # tokens: several turns of the rings and of the indexer's pool
RESUMED = 59  # tokens before the end at which a cached request stops: inside a page and inside a pool
Play = Callable[[Rehearsal], None]


@dataclass(frozen=True)
class Split:
    name: str
    play: Play
    happened: Callable[[Rehearsal], bool] = lambda rehearsal: True


def splits_of(subject: CheckedModel) -> Iterator[Split]:
    """The whole, and then the splits that these options can lead to."""
    options, end = subject.target.options, len(subject.tokens)
    whole, decoded = Part(0, end - 1, end), Part(0, end - DECODED, end)
    stop = end - RESUMED | 1
    opening = Part(0, stop - 7, stop + 1)

    def plain(*parts: Part, drafts: bool = False, **limits: int) -> Play:
        return lambda r: r.perform(r.start(SchedulerConfig(**{"replay_tokens": 0} | limits), drafts=drafts), *parts)

    def from_memory(rehearsal: Rehearsal) -> None:
        engine = rehearsal.start(SchedulerConfig(replay_tokens=REPLAY_BUFFER_TOKENS), reuse=True)
        for part in (opening, whole):
            rehearsal.perform(engine, part)

    def from_disk(rehearsal: Rehearsal) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for part in (opening, whole):
                rehearsal.perform(rehearsal.start(SchedulerConfig(), reuse=True, disk=Path(folder)), part)

    yield Split("whole", plain(whole))
    yield Split("in chunks", plain(whole, max_num_batched_tokens=91))
    yield Split("decoded", plain(decoded))
    yield Split("in a crowd", plain(decoded, Part(1, 9, 40), Part(2, 70, 90)))
    if subject.layout.rings:
        yield Split("replayed", plain(decoded, replay_tokens=REPLAY_BUFFER_TOKENS))
    if options.speculate != "off":
        yield Split("drafted", plain(decoded, drafts=True), lambda r: 0 < r.rejected < r.drafts)
    if options.prefix_cache:
        yield Split("cached", from_memory, lambda r: r.cached >= stop)
        yield Split("from disk", from_disk, lambda r: r.cached >= stop)
    if isinstance(ops := subject.ops, NativeOps):

        def on_other_threads(rehearsal: Rehearsal) -> None:
            with replaced(ops.runtime, "run", Runtime(ops.instruction_set, ops.threads + 1).run):
                plain(decoded)(rehearsal)

        yield Split(f"on {ops.threads + 1} threads", on_other_threads)


def check_splits(subject: CheckedModel, report: Report) -> str:
    whole, *splits = splits_of(subject)
    wanted, allowed = _rehearse(subject, whole), 0.0 if subject.ops.same_tokens else subject.tolerance
    if not wanted.outputs[0].isfinite().all():
        report.findings.append(_not_finite(subject, whole))
        return "the model's output is not finite"
    rows = report.tables["splits"] = []
    for split in splits:
        got = _rehearse(subject, split)
        if not split.happened(got):
            raise EngineError(f"the engine did not run the text {split.name} when it was set up to")
        errors = {name: row_errors(got.state[name], state) for name, state in wanted.state.items()}
        errors["output"] = row_errors(got.outputs[0], wanted.outputs[0])
        # Without the promise of the same bits, a flipped near-tie may move any one row, so the typical one counts.
        figures = {name: float(e.median() if allowed else e.max()) for name, e in errors.items() if len(e)}
        wrong = [name for name, figure in figures.items() if figure > allowed]
        rows.append(dict(split=split.name, error=max(figures.values()), tolerance=allowed, wrong_parts=len(wrong)))
        if wrong:
            report.findings.append(_fault(subject, whole, split, wrong[0], errors[wrong[0]], allowed))
    same = "bit for bit" if not allowed else f"within {allowed:.0e}"
    return f"{sum(not row['wrong_parts'] for row in rows)} of {len(rows)} equal the whole {same}, outputs and state"


def _cast(subject: CheckedModel) -> Rehearsal:
    return Rehearsal(subject, [subject.tokens, subject.tokens[100:200], subject.tokens[::-1][:100]])


def _rehearse(subject: CheckedModel, split: Split) -> Rehearsal:
    split.play(rehearsal := _cast(subject))
    return rehearsal


def _by_op(subject: CheckedModel, split: Split, digest: Callable[[Tensor], Tensor]) -> Tensor:
    """A number for what each call of the forward pass gave at each position of the first text: [calls, positions]."""
    rehearsal, count = _cast(subject), len(subject.calls)
    digests = torch.zeros(count, len(subject.tokens), dtype=torch.int64)
    index, forward = count, rehearsal.forward

    def begin(batch: Any, drafting: bool) -> Tensor:
        nonlocal index
        index = count if drafting else 0
        return forward(batch, drafting)

    def note(call: OpCall, run: Callable[..., Any]) -> Any:
        nonlocal index
        result = run(*call.arguments.values())
        if index < count and (outputs := outputs_of(call, result)):
            own = torch.stack([digest(rows) for rows in outputs.values()]).sum(0)
            for (owner, span), rows in zip(
                rehearsal.work, own.split([len(s.tokens) for _, s in rehearsal.work]), strict=True
            ):
                if owner.request.seed == 0:
                    digests[index, span.start : span.end] = rows
        index += 1
        return result

    rehearsal.recorded = False
    with replaced(rehearsal, "forward", begin), intercept(subject.ops, note):
        split.play(rehearsal)
    return digests


def _bits(rows: Tensor) -> Tensor:
    """Sums of integers are exact, so this cannot itself depend on the batch."""
    return (rows.contiguous().view(torch.int32).long() * torch.arange(1, rows.shape[1] + 1)).sum(1)


def _first(subject: CheckedModel, marked: Tensor) -> tuple[OpCall, int] | None:
    """The earliest call of the pass with a marked position, which no other can have caused; and that position."""
    places = marked.nonzero()
    return (subject.calls[int(places[0, 0])].call, int(places[0, 1])) if len(places) else None


def _fault(subject: CheckedModel, whole: Split, split: Split, part: str, errors: Tensor, allowed: float) -> Finding:
    wrong = (errors > allowed).nonzero()[:, 0]
    spec = next((spec for spec in subject.layout.specs if spec.name == part), None)
    step = spec.tokens_per_entry if isinstance(spec, PerToken) else 1 if spec is None else 0
    evidence = (
        f"{part} is the first thing to differ: in {len(wrong)} of {len(errors)} rows, by up to {errors.max():.1e}"
    )
    evidence += f", from position {int(wrong[0]) * step}." if step else "."
    calls = [each.call for each in subject.calls]
    user = next(
        (call for call in calls if any(part in (s.name, s.name.removesuffix(".ring")) for s in call.states)), None
    )
    place = Place(layer=part, source=user.source) if user else Place()
    if not allowed and (first := _first(subject, _by_op(subject, whole, _bits) != _by_op(subject, split, _bits))):
        call, position = first
        evidence += f" The first op to give other bits is {call.op} in {call.layer}, at position {position}."
        order = [id(each) for each in calls]
        if not user or order.index(id(call)) <= order.index(id(user)):
            place = Place(op=call.op, layer=call.layer, shape=call.shape, source=call.source)
    return Finding(
        severity="alarm",
        kind="split",
        title=f"A text that is run {split.name} differs from the same text run whole",
        place=place,
        evidence=evidence,
        limits="It does not show which run is right, nor whether an op or what moves its state is at fault.",
        next=subject.target.command("check", "--only", "splits"),
    )


def _not_finite(subject: CheckedModel, whole: Split) -> Finding:
    first = _first(subject, _by_op(subject, whole, lambda rows: (~rows.isfinite()).sum(1)))
    call, position = first or (subject.calls[-1].call, 0)
    return Finding(
        severity="alarm",
        kind="not finite",
        title=f"{call.op} gives values that are not finite",
        place=Place(op=call.op, layer=call.layer, shape=call.shape, source=call.source),
        evidence=f"It is the first op of the pass to do so, from position {position}.",
        limits="It may have been given them by a weight, or by state that nothing wrote.",
        next=subject.target.command("check", "--op", call.op),
    )
