"""What a run leaves for people, all of it derived from the record: settings, patches, skeletons and a report."""

import hashlib
import math
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from headrace.agent.change import Edit, ProposedChange
from headrace.agent.objective import Objective
from headrace.agent.record import AttemptEntry, RunRecord, VerdictEntry
from headrace.agent.skeletons import Evidence, Skeleton
from headrace.core.errors import LoadError
from headrace.core.system import usable_threads
from headrace.feedback.page import render
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.feedback.target import Target
from headrace.feedback.units import direction
from headrace.ops.native.library import instruction_sets

CONFIG, PATCHES, PAGE = "serve.toml", "patches", "report.html"


def publish(
    record: RunRecord, objective: Objective, target: Target, folder: Path, caveats: Mapping[str, str]
) -> Report:
    best, accepted = target.with_settings(record.best.settings), record.accepted()
    flags = best.options.model_dump(mode="json", exclude_defaults=True, exclude={"cache_dir_size"})
    _write(folder / CONFIG, tomli_w.dumps({"version": 1, "model": target.absolute_name} | flags))
    report = Report(command="optimize", target=str(target), skipped=dict(caveats))
    report.setup = dict(goal=objective.goal, metric=objective.metric, best=str(best))
    report.setup |= dict(seconds=record.seconds, tokens=record.tokens or None)
    report.setup["gain"] = math.prod(verdict.gain or 1 for _, verdict in accepted)
    report.files["settings for serve --config"] = str(folder / CONFIG)
    for attempt, verdict in accepted:
        command = ["headrace", "serve", "--config", str(folder / CONFIG)]
        if verdict.patch:
            preface = [attempt.hypothesis, verdict.reason, *(f"Review for {note}" for note in verdict.review)]
            # Quoted, so that nothing in a hypothesis can read as part of the patch.
            quoted = "".join(f"> {line}\n" for text in preface for line in text.splitlines())
            _write(
                patch := folder / PATCHES / f"{attempt.number:04}-{_slug(attempt)}.patch", f"{quoted}\n{verdict.patch}"
            )
            command, report.files["patches to review, in order"] = ["git", "apply", str(patch)], str(folder / PATCHES)
        report.findings.append(
            Finding(
                severity="note",
                kind="change",
                title=attempt.hypothesis,
                place=Place(op=attempt.op, source=", ".join(sorted({e.path for e in attempt.change.edits})) or None),
                evidence=f"{verdict.reason}.",
                limits=" ".join(
                    ["It holds for this workload on this machine.", *(f"Review for {n}." for n in verdict.review)]
                ),
                next=shlex.join(command),
            )
        )
    if objective.goal == "repair" and not accepted:
        report.findings += record.findings(record.best) or []
    report.tables["attempts"] = _attempts(record, objective)
    _write(folder / PAGE, render([report]))
    report.files["a page"] = str(folder / PAGE)
    return report


def _attempts(record: RunRecord, objective: Objective) -> list[Row]:
    """The machine drifts, so the trajectory is the first measurement times the ratios that were accepted since."""
    column, rows = objective.column, []
    best = next((float(v.before[column] or 0) for _, v in record.judged() if column in v.before), None)
    for attempt, verdict in record.judged():
        gain = verdict.gain and verdict.gain ** direction(column)
        own = best * gain if best and gain else None
        best = own if verdict.accepted else best
        row: Row = dict(attempt=attempt.number, seconds=verdict.seconds, hypothesis=attempt.hypothesis)
        row |= dict(accepted=verdict.accepted, stage=verdict.stage, gain=verdict.gain, reason=verdict.reason)
        rows.append(row | {column: own, f"best_{column}": best})
    return rows


def write_skeletons(record: RunRecord, objective: Objective, target: Target, folder: Path) -> list[Path]:
    """One for each accepted gain. Returns the new files: one that is there may have been edited, and is left alone."""
    written = []
    for attempt, verdict in record.accepted():
        digest = hashlib.sha256(attempt.change.model_dump_json().encode()).hexdigest()[:6]
        if verdict.gain and not (path := folder / f"{_slug(attempt)}-{digest}.toml").exists():
            skeleton = _learned(attempt, verdict, objective, target)
            fields = skeleton.model_dump(mode="json", exclude_defaults=True, exclude_none=True)
            _write(path, tomli_w.dumps({"version": 1} | fields, multiline_strings=True))
            written.append(path)
    return written


def _learned(attempt: AttemptEntry, verdict: VerdictEntry, objective: Objective, target: Target) -> Skeleton:
    assert verdict.gain and verdict.interval
    change, before = attempt.change, target.with_settings(attempt.parent.settings).options
    undone = {name: getattr(before, name) or usable_threads() * (name == "threads") for name in change.settings}
    return Skeleton(
        title=attempt.hypothesis.partition("\n")[0][:120],
        when=attempt.hypothesis,
        transformation=verdict.patch or ", ".join(f"{name} = {value}" for name, value in change.settings.items()),
        limits=" ".join(
            ["It was measured on one workload and machine.", *(f"Review for {n}." for n in verdict.review)]
        ),
        ops=[attempt.op] if attempt.op else [],
        settings={} if change.edits else change.settings,
        ablation=ProposedChange(
            settings=undone, edits=[Edit(path=e.path, old=e.new, new=e.old) for e in change.edits[::-1]]
        ),
        evidence=Evidence(
            model=str(target.with_settings(attempt.parent.settings)),
            machine=f"{instruction_sets()[0]}, {usable_threads()} cores",
            metric=objective.metric,
            workload=objective.workload,
            gain=(verdict.gain, *verdict.interval),
        ),
    )


def _slug(attempt: AttemptEntry) -> str:
    return "-".join(re.findall("[a-z0-9]+", (attempt.skeleton or attempt.hypothesis).lower())[:6])[:60] or "change"


def _write(path: Path, text: str) -> None:
    """Whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (part := path.with_name(f".{path.name}")).write_text(text, encoding="utf-8")
        part.replace(path)
    except OSError as error:
        raise LoadError(f"cannot write {path}: {error.strerror}") from error
