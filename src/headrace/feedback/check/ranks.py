"""The ranks that the flags call for, as real processes, against one rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from headrace.core.plan import MAX_STEP_TOKENS, Scoring, Span, StepPlan
from headrace.core.state import Kind
from headrace.feedback.check import audit
from headrace.feedback.check.audit import Audit, Result
from headrace.feedback.check.precision import row_errors
from headrace.feedback.check.rehearsal import Stepwise
from headrace.feedback.check.states import name_of, state_after
from headrace.feedback.check.subject import SkippedError, Subject
from headrace.feedback.patching import replaced
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.service.loading import Loader
from headrace.service.starting import start
from headrace.worker.leader import Leader
from headrace.worker.rank import least_rows
from headrace.worker.runner import Runner

DECODED = 8  # tokens
OTHER_STEP_TOKENS = 91


@dataclass
class _Run:
    rows: dict[str, Tensor]  # each state at the end, the outputs, and the last tokens' log-probabilities
    audits: list[Result]
    is_repeatable: bool | None = None  # in other steps, where that is promised


def check_ranks(subject: Subject, report: Report) -> str:
    """First as it is served. Then in float32, where rounding can hide no fault."""
    if (ranks := subject.target.options.ranks) == 1:
        raise SkippedError("there is one rank; give --tensor-parallel-size or --context-parallel-size")
    errors = [_compare(subject, report, "as served")]
    try:
        if not report.alarms and subject.twin is not subject:
            errors.append(_compare(subject.twin, report, "in float32"))
    except SkippedError as reason:
        report.skipped["the ranks in float32"] = str(reason)
    return f"{ranks} ranks differ from one by {' and '.join(errors)}, over {len(subject.tokens):,} tokens"


def _compare(subject: Subject, report: Report, label: str) -> str:
    alone = Stepwise(subject, 1)
    alone.recorded = True
    wanted = _play(alone, subject.tokens, _steps(subject)) | _states(alone, subject)
    got, allowed = _on_ranks(subject, alone, is_audited=label == "as served"), subject.tolerance
    for result in got.audits:
        row: Row = dict(op=result.place.op, rank=result.place.rank, against=result.against, calls=result.calls)
        report.tables.setdefault("rank_ops", []).append(row | dict(error=result.error, tolerance=result.tolerance))
    # A wrong merge also makes later pieces' rows wrong.
    wrong = sorted(
        (each for each in got.audits if each.error > each.tolerance), key=lambda each: each.place.op != "merge_state"
    )
    for result in wrong[:1]:
        what = "The state merge of context parallelism" if result.place.op == "merge_state" else result.place.op
        limits = "It does not show which line is at fault."
        report.findings.append(
            _alarm(subject, f"{what} differs from {result.against}", result.place, result.evidence, limits)
        )

    # A flipped near-tie may move any one row, so the typical one counts.
    errors = {name: float(row_errors(got.rows[name], rows).median()) for name, rows in wanted.items() if len(rows)}
    order = sorted(errors, key=lambda name: name in ("output", "log-probabilities"))
    parts = [name for name in order if errors[name] > allowed]
    row = dict(split=f"on ranks, {label}", error=max(errors.values()), tolerance=allowed, wrong_parts=len(parts))
    report.tables.setdefault("splits", []).append(row)
    if parts and not wrong:
        evidence = (
            f"{parts[0]} is the first thing to differ {label}: by {errors[parts[0]]:.1e}, and {allowed:.1e} is allowed."
        )
        limits = "The fault lies before it: in a layer's share of the weights, in an exchange, or in the snapshot."
        report.findings.append(
            _alarm(subject, "Several ranks differ from one", Place(layer=parts[0]), evidence, limits)
        )
    if got.is_repeatable is False:
        evidence = f"The same text in steps of {OTHER_STEP_TOKENS} tokens gives other bits."
        title = "On these ranks, a text's outputs depend on its steps"
        report.findings.append(_alarm(subject, title, Place(), evidence, "It does not show which op."))
    return f"{max(errors.values()):.0e} {label}"


def _on_ranks(subject: Subject, alone: Stepwise, is_audited: bool) -> _Run:
    tokens, changes = subject.tokens, dict(max_model_len=len(subject.tokens), cache_dir=None)
    loaded = start(Loader(subject.loader.folder, subject.target.changed(changes).options))
    leader = cast(Leader, loaded.runner)
    team, layout, results = leader.team, leader.pool.layout, []
    try:
        used = layout.blocks_for(len(tokens))
        if loaded.blocks < used + layout.slot_blocks:
            raise SkippedError(f"--memory has no room for {len(tokens):,} tokens and a spare slot")
        if is_audited:
            team.ask(audit.begin, spare := tuple(range(used, used + layout.slot_blocks)), len(tokens))
            own = Audit(leader, spare, len(tokens))

            def scrutinise(step: range) -> None:
                team.ask(audit.scrutinise, is_on := step.start in (0, len(tokens) - 2))
                own.scrutinise(is_on)

            rows = _play(leader, tokens, _steps(subject), scrutinise)
            results = [*own.finish(), *(result for each in team.ask(audit.finish) for result in each)]
        else:
            rows = _play(leader, tokens, _steps(subject))
        _restore(leader, alone, tokens)
        run = _Run(rows | _states(alone, subject), results)
        if is_audited and leader.ops.same_tokens and leader.mesh.context.size == 1:
            length = min(len(tokens) - 1, 4 * MAX_STEP_TOKENS)
            steps = (range(at, min(at + OTHER_STEP_TOKENS, length)) for at in range(0, length, OTHER_STEP_TOKENS))
            run.is_repeatable = torch.equal(_play(leader, tokens, steps)["output"], rows["output"][:length])
        return run
    finally:
        team.close()


def _restore(leader: Leader, alone: Stepwise, tokens: list[int]) -> None:
    """The ranks' state goes to the one rank as a snapshot would."""

    def move(kind: Kind, source: Sequence[int], target: Sequence[int]) -> None:
        alone.blocks.write(kind, target, memoryview(bytearray().join(leader.blocks.read(kind, source))))

    alone.spoil()
    theirs, own = (_span(runner, tokens, range(0)) for runner in (leader, alone))
    move("state", theirs.slot, own.slot)
    for source, target in zip(theirs.pages, own.pages, strict=True):
        move("page", [source], [target])


def _steps(subject: Subject) -> Iterator[range]:
    """Full steps, and at each end the shortest that is divided: there, most of the state must survive the merge."""
    short, end = least_rows(subject.target.options.context_parallel_size) + 1, len(subject.tokens) - 1
    prompt = end - DECODED
    edges = {0, *range(short, prompt - short, MAX_STEP_TOKENS), max(0, prompt - short), *range(prompt, end + 1)}
    return (range(*pair) for pair in pairwise(sorted(edges)))


def _span(runner: Runner, tokens: list[int], step: range) -> Span:
    layout, own = runner.pool.layout, tuple(tokens[step.start : step.stop])
    slot, pages = tuple(range(layout.slot_blocks)), range(layout.slot_blocks, layout.blocks_for(len(tokens) - 1))
    scoring = Scoring(0, (tokens[step.stop],), 0) if len(step) == 1 else None
    return Span(step.start, own, slot, tuple(pages), scoring=scoring)


def _play(
    runner: Runner, tokens: list[int], steps: Iterator[range], before: Callable[[range], None] = lambda step: None
) -> dict[str, Tensor]:
    outputs, scores, advance = [], [], runner.advance

    def keep(plan: StepPlan) -> Tensor:
        outputs.append((hidden := advance(plan)).to("cpu", copy=True))
        return hidden

    with replaced(runner, "advance", keep):
        for step in steps:
            before(step)
            scores += [each.logprob for each in runner.run(StepPlan((_span(runner, tokens, step),)))[0].scored]
    return {"output": torch.cat(outputs), "log-probabilities": torch.tensor([scores])}


def _states(alone: Runner, subject: Subject) -> dict[str, Tensor]:
    end = _span(alone, subject.tokens, range(len(subject.tokens) - 1, len(subject.tokens) - 1))
    states = {name_of(spec): state_after(alone.pool, spec, end) for spec in subject.layout.specs}
    return {name: rows for name, rows in states.items() if rows is not None}


def _alarm(subject: Subject, title: str, place: Place, evidence: str, limits: str) -> Finding:
    command = subject.target.command("check", "--only", "ranks")
    return Finding(
        severity="alarm", kind="ranks", title=title, place=place, evidence=evidence, limits=limits, next=command
    )
