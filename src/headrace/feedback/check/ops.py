"""Every op call of a few hard steps, against the reference on the very same inputs. No error carries over."""

import io
import logging
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from headrace.core.errors import LoadError
from headrace.core.multimodal import ImageInput
from headrace.core.plan import MAX_NUM_BATCHED_TOKENS, SamplingMetadata, SnapshotSave, Span, StepPlan
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check import reproducer
from headrace.feedback.check.case import OpCase, outcome_of
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.replay import Stepwise
from headrace.feedback.check.verdict import REFERENCE, Verdict, judge
from headrace.feedback.report import Finding, Report, Row
from headrace.feedback.target import Target
from headrace.models.multimodal import VisionTower
from headrace.ops.backends import open_backend
from headrace.ops.reference import Ops

log = logging.getLogger(__name__)

FIRST_ROWS, LAST_ROWS = 37, 140  # neither fills its last tile, and the second spans two blocks of keys
# The back end runs every row. Where rows are independent, the reference needs only a sample of them.
MOST_ROWS, MOST_ROWS_FOR_LARGE_EXPERTS, LARGE_EXPERTS_BYTES = 48, 4, 16 << 20
_LISTS_ITS_ROWS = ("take_rows", "sample", "log_probabilities")


@dataclass
class _Record:
    worst: Verdict
    shapes: set[str]
    calls: int = 0
    wrong: int = 0
    near_ties: int = 0

    def row(self, op: str) -> Row:
        counts = dict(calls=self.calls, shapes=len(self.shapes), wrong=self.wrong, near_ties=self.near_ties)
        return {"op": op, **counts, "error": self.worst.error, "tolerance": self.worst.tolerance}


def check_ops(subject: CheckedModel, report: Report, only: str | None, folder: Path) -> str:
    if type(subject.ops) is Ops and subject.ops.device == REFERENCE.device:
        raise SkippedError("this back end is the reference")
    records: dict[str, _Record] = {}
    faults: dict[str, Finding] = {}
    with_state = True

    def shadow(call: OpCall, run: Callable[..., Any]) -> Any:
        if only not in (None, call.op) or call.op == "copy_blocks" or (call.states and not with_state):
            return run(*call.arguments.values())
        place = call.place
        result, case, verdict = run_and_judge(call, run)
        record = records.setdefault(call.op, _Record(verdict, set()))
        record.worst = max(record.worst, verdict, key=lambda each: each.excess)
        record.shapes.add(str(place.shape))
        record.calls, record.near_ties = record.calls + 1, record.near_ties + verdict.near_ties
        record.wrong += verdict.wrong_rows > 0
        if verdict.wrong_rows and call.op not in faults:
            faults[call.op] = _fault(case, verdict, subject.target).model_copy(update={"place": place})
            _keep(case, verdict, subject, faults[call.op], report, folder)
        return result

    runner = Stepwise(subject, sequences=3)
    # A made-up picture, in whole numbers so that they can be its places too.
    shape, seeded = (3, subject.loader.architecture.config.image_embedding_size), torch.Generator().manual_seed(0)
    runner.embeddings[b""] = torch.randint(-4, 5, shape, generator=seeded).float()
    for step, scrutiny in _steps(subject.tokens, runner):
        with_state = scrutiny == "all"
        if scrutiny == "none":
            step()
        else:
            with intercept(subject.ops, shadow):
                step()
    if tower := subject.model.vision_tower:
        with_state = True
        with intercept(subject.ops, shadow):
            _encode_a_image(subject, tower)
    if only and not records:
        raise LoadError(
            f"this model runs no op {only!r}; it has {', '.join(sorted({c.call.op for c in subject.calls}))}"
        )

    for op, fault in faults.items():
        fault.evidence += f" {records[op].wrong} of its {records[op].calls} calls are wrong, and this is the first."
    report.findings += faults.values()
    report.tables["op_errors"] = [record.row(op) for op, record in records.items()]
    calls, ties = sum(r.calls for r in records.values()), sum(r.near_ties for r in records.values())
    return f"{calls:,} calls of {len(records)} ops, {len(faults)} ops wrong, {ties} near-ties flipped"


def check_case(target: Target, report: Report) -> str:
    case = reproducer.load(Path(target.name))
    verdict = judge(case, case.run(open_backend(target.options)))
    if verdict.wrong_rows:
        report.findings.append(_fault(case, verdict, target))
    return f"{case.call.op} is off by {verdict.error:.1e}, and {verdict.tolerance:.1e} is allowed"


def _steps(tokens: list[int], runner: Stepwise) -> Iterator[tuple[Callable[[], object], str]]:
    """Each step, and which of its ops to check: all, the stateless ones or none."""
    layout, length = runner.pool.layout, len(tokens) - 12
    size = layout.blocks_for(len(tokens))
    long, short, spare = (tuple(range(index * size, (index + 1) * size)) for index in range(3))

    def span(blocks: tuple[int, ...], start: int, count: int, draws: int = 0, shift: int = 0, **more: Any) -> Span:
        own = tuple(tokens[start + shift : start + shift + count])
        drawn = (
            SamplingMetadata(7, start + n, 0.8 * (n % 2), 40, 0.9, 0.01, offsets=((1, 2.0),), logprobs=3)
            for n in range(draws)
        )
        return Span(start, own, blocks[: layout.slot_blocks], blocks[layout.slot_blocks :], tuple(drawn), **more)

    def step(*spans: Span, drafting: bool = False) -> Callable[[], object]:
        return lambda: runner.run(StepPlan(spans, drafting))

    save = (SnapshotSave(21, spare[: layout.snapshot_blocks]),)
    yield (
        step(span(long, 0, FIRST_ROWS, draws=1, saves=save), span(short, 0, 5, draws=2, shift=99, images=((1, b""),))),
        "all",
    )
    for start in range(FIRST_ROWS, length - LAST_ROWS, MAX_NUM_BATCHED_TOKENS):
        count = min(MAX_NUM_BATCHED_TOKENS, length - LAST_ROWS - start)
        yield step(span(long, start, count)), "stateless" if start == FIRST_ROWS else "none"
    yield step(span(long, length - LAST_ROWS, LAST_ROWS)), "all"
    # A token that waits in the rings; drafts, of which the last two are wrong; and the step that takes them back.
    yield step(span(long, length, 1, draws=1, unsettled=1)), "all"
    if runner.can_draft:
        yield step(span(long, length + 1, 1, draws=1), drafting=True), "all"
    drafts = span(long, length + 1, 4, pending=1, unsettled=3)
    yield step(replace(drafts, tokens=(*drafts.tokens[:2], *tokens[7:9]))), "none"
    yield step(span(long, length + 3, 4, pending=1, unsettled=2), span(short, 5, 1, shift=99)), "all"
    yield (lambda: runner.blocks.settle(long[: layout.slot_blocks], length + 7, 2)), "all"


def _encode_a_image(subject: CheckedModel, tower: VisionTower) -> None:
    """Of noise, and as small as the model takes one."""
    sight, file = subject.loader.architecture.multimodal_processor(subject.loader.folder.path), io.BytesIO()
    Image.frombytes("RGB", (90, 60), random.Random(0).randbytes(90 * 60 * 3)).save(file, "PNG")
    parts = sight.expand_placeholder("image", file.getvalue()) if sight else ()
    for image in islice((part for part in parts if isinstance(part, ImageInput)), 1):
        deque(tower(image), 0)


def run_and_judge(call: OpCall, run: Callable[..., Any]) -> tuple[Any, OpCase, Verdict]:
    """The call's result, and a verdict on a sample of its rows. The case is cut first: an op may change its inputs."""
    case = OpCase.of(call, rows := _sample_of(call))
    result = run(*call.arguments.values())
    return result, case, judge(case, {part: x[rows] if rows else x for part, x in outcome_of(call, result).items()})


def _sample_of(call: OpCall) -> list[int] | None:
    is_large = call.op == "experts" and call.arguments["down"].shape.bytes > LARGE_EXPERTS_BYTES
    most = MOST_ROWS_FOR_LARGE_EXPERTS if is_large else MOST_ROWS
    if "batch" in call.arguments or call.op in _LISTS_ITS_ROWS or call.rows <= most:
        return None
    return torch.linspace(0, call.rows - 1, most).long().tolist()


def _fault(case: OpCase, verdict: Verdict, target: Target) -> Finding:
    return Finding(
        severity="alarm",
        kind="op",
        title=f"{case.call.op} differs from its reference",
        place=case.bind(REFERENCE).place,
        evidence=str(verdict),
        limits="It does not show which line of the kernel is at fault, nor that the reference is the right one.",
        next=target.command("check", *(() if target.name.endswith(reproducer.SUFFIX) else ("--op", case.call.op))),
    )


def _keep(
    case: OpCase, verdict: Verdict, subject: CheckedModel, finding: Finding, report: Report, folder: Path
) -> None:
    """Saves the smallest part of the case that still fails alone."""
    whole = case.bind(REFERENCE)
    whole = replace(whole, arguments=whole.arguments | case.call.matrices)
    if batch := whole.arguments.get("batch"):
        parts = [range(rows.start, rows.stop) for _, rows in batch]
    else:
        parts = [] if case.call.op in _LISTS_ITS_ROWS else [range(verdict.row, verdict.row + 1)]
    candidates = [*(OpCase.of(whole, rows) for rows in sorted(parts, key=len)), case]
    failing = next((each for each in candidates if judge(each, each.run(subject.ops)).wrong_rows), None)
    if not failing:
        finding.limits = "Alone, the call comes out right, so the fault depends on other rows or on earlier calls."
        return
    path = folder / f"{case.call.op}{reproducer.SUFFIX}"
    try:
        reproducer.save(failing, path)
    except OSError as error:
        log.warning("Cannot save a reproducer at %s: %s", path, error)
        return
    report.files[f"a reproducer of {case.call.op}"] = str(path)
    finding.next = replace(subject.target, name=str(path)).command("check")
