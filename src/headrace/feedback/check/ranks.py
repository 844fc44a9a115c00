"""Several ranks against one: their outputs and state, and what each found in its own ops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from headrace.core.plan import MAX_NUM_BATCHED_TOKENS
from headrace.core.state import BlockKind
from headrace.feedback.check import audit
from headrace.feedback.check.audit import Audit, Result
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.group import play, span_of, started
from headrace.feedback.check.precision import row_errors
from headrace.feedback.check.replay import Stepwise
from headrace.feedback.check.states import all_states_after
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.worker.driver import DriverModelRunner
from headrace.worker.rank import least_rows
from headrace.worker.runner import ModelRunner

DECODED = 8  # tokens
OTHER_STEP_TOKENS = 91


@dataclass
class _Run:
    rows: dict[str, Tensor]  # each state at the end, the outputs, and the last tokens' log-probabilities
    audits: list[Result]
    is_repeatable: bool | None = None  # in other steps, where that is promised


def check_ranks(subject: CheckedModel, report: Report) -> str:
    """First as it is served. Then in float32, where rounding can hide no fault."""
    if (ranks := subject.target.options.ranks) == 1:
        raise SkippedError("there is one rank; give --tensor-parallel-size or --context-parallel-size")
    subjects = {"as served": subject}
    try:
        subjects |= {"in float32": subject.twin} if subject.twin is not subject else {}
    except SkippedError as reason:
        report.skipped["the ranks in float32"] = str(reason)
    runners = {label: Stepwise(each, 1) for label, each in subjects.items()}
    wanted = {label: _alone(each, runners[label]) for label, each in subjects.items()}
    # Ranks round other values than one rank does, so the two may lie on opposite sides of the exact answer.
    outputs = [rows["output"] for rows in wanted.values()]
    rounding, errors = 2 * float(row_errors(outputs[0], outputs[-1]).median()), list[str]()
    for label, each in subjects.items():
        if not errors or not report.alarms:
            got = _on_ranks(each, runners[label], is_audited=each is subject)
            allowed = max(each.tolerance, rounding * (each is subject))
            errors.append(f"{_judge(subject, got, wanted[label], allowed, label, report):.0e} {label}")
    return f"{ranks} ranks differ from one by {' and '.join(errors)}, over {len(subject.tokens):,} tokens"


def _alone(subject: CheckedModel, runner: Stepwise) -> dict[str, Tensor]:
    runner.recorded = True
    return play(runner, subject.tokens, _steps(subject)) | _states(runner, subject)


def _judge(
    subject: CheckedModel, got: _Run, wanted: dict[str, Tensor], allowed: float, label: str, report: Report
) -> float:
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
    return max(errors.values())


def _on_ranks(subject: CheckedModel, alone: Stepwise, is_audited: bool) -> _Run:
    with started(subject, len(tokens := subject.tokens)) as leader:
        rank_executor, layout, results = leader.rank_executor, leader.pool.layout, []
        used = layout.blocks_for(len(tokens))
        if len(leader.pool.memory) < used + layout.slot_blocks:
            raise SkippedError(f"--memory has no room for {len(tokens):,} tokens and a spare slot")
        if is_audited:
            rank_executor.call_followers(
                audit.begin, spare := tuple(range(used, used + layout.slot_blocks)), len(tokens)
            )
            own = Audit(leader, spare, len(tokens))

            def scrutinise(step: range) -> None:
                rank_executor.call_followers(audit.scrutinise, is_on := step.start in (0, len(tokens) - 2))
                own.scrutinise(is_on)

            rows = play(leader, tokens, _steps(subject), scrutinise)
            results = [
                *own.finish(),
                *(result for each in rank_executor.call_followers(audit.finish) for result in each),
            ]
        else:
            rows = play(leader, tokens, _steps(subject))
        _restore(leader, alone, tokens)
        run = _Run(rows | _states(alone, subject), results)
        if is_audited and leader.ops.same_tokens and leader.mesh.context.size == 1:
            length = min(len(tokens) - 1, 4 * MAX_NUM_BATCHED_TOKENS)
            steps = (range(at, min(at + OTHER_STEP_TOKENS, length)) for at in range(0, length, OTHER_STEP_TOKENS))
            run.is_repeatable = torch.equal(play(leader, tokens, steps)["output"], rows["output"][:length])
        return run


def _restore(leader: DriverModelRunner, alone: Stepwise, tokens: list[int]) -> None:
    """The ranks' state goes to the one rank as a snapshot would."""

    def move(kind: BlockKind, source: Sequence[int], target: Sequence[int]) -> None:
        alone.blocks.write(kind, target, memoryview(bytearray().join(leader.blocks.read(kind, source))))

    alone.spoil()
    theirs, own = (span_of(runner, tokens, range(0)) for runner in (leader, alone))
    move("state", theirs.slot, own.slot)
    for source, target in zip(theirs.pages, own.pages, strict=True):
        move("page", [source], [target])


def _steps(subject: CheckedModel) -> Iterator[range]:
    """Full steps, and at each end the shortest that is divided: there, most of the state must survive the merge."""
    short, end = least_rows(subject.target.options.context_parallel_size) + 1, len(subject.tokens) - 1
    prompt = end - DECODED
    edges = {0, *range(short, prompt - short, MAX_NUM_BATCHED_TOKENS), max(0, prompt - short), *range(prompt, end + 1)}
    return (range(*pair) for pair in pairwise(sorted(edges)))


def _states(alone: ModelRunner, subject: CheckedModel) -> dict[str, Tensor]:
    end = span_of(alone, subject.tokens, range(len(subject.tokens) - 1, len(subject.tokens) - 1))
    return all_states_after(alone.pool, end)


def _alarm(subject: CheckedModel, title: str, place: Place, evidence: str, limits: str) -> Finding:
    command = subject.target.command("check", "--only", "ranks")
    return Finding(
        severity="alarm", kind="ranks", title=title, place=place, evidence=evidence, limits=limits, next=command
    )
