"""The tools that an LLM can call in a run, whether `optimize --endpoint` drives it or it connects over MCP.

The docstring of each public method of AgentTools is sent to the LLM as that tool's description.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from headrace.agent.change import Edit, ProposedChange, RejectedError, SettingValue, apply_edits
from headrace.agent.judge.op_benchmark import OpTimes, can_time_ops
from headrace.agent.objective import PROTECTED_PATHS, WorkloadName
from headrace.agent.optimization import OptimizationRun
from headrace.agent.record import ALL_OPS
from headrace.agent.results import describe_verdict
from headrace.agent.sandbox.builds import Build
from headrace.agent.sandbox.disassembly import disassemble, find_functions
from headrace.agent.sandbox.repository import MAX_FILE_BYTES, Repository, normalize_source_path
from headrace.agent.skeletons import retrieve
from headrace.feedback import units
from headrace.feedback.bench.comparison import CONFIDENCE, A, B
from headrace.feedback.report import Finding, Report, Row
from headrace.feedback.summary import TERMINAL_COLUMNS

INSTRUCTIONS = """\
You are improving Headrace, an inference server in Python with C++ kernels. The objective is the operator's.
Work in rounds: read the findings, state a hypothesis, make one change to the draft, and submit it. A judge that you \
cannot edit checks it, times it against the best state, and keeps or reverts it. Try the cheap instruments on the \
draft first: check an op, and compare it with the best state's. Gains too small to pass alone can be restored and \
submitted together. A request's bits must not depend on its batch, so keep each sum in one fixed order.
Call status first. When you have no hypothesis left, answer without calling a tool."""

TOOL_NAMES = (
    *("status", "trace", "check", "bench", "compare", "disassemble", "skeleton"),
    *("search", "read", "diff", "edit", "set", "restore", "discard", "submit"),
)
TRACE_TABLES = ("pipeline", "peaks", "op_totals")
MAX_EDITS = 1000
# These limit how much of the LLM's context one tool result can take.
MAX_LINES_SHOWN = 300
MAX_CHARACTERS_SHOWN = 18_000
MAX_MATCHES_SHOWN = 40
MAX_ROWS_SHOWN = 30
MAX_SHAPES_SHOWN = 12
MAX_FINDINGS_SHOWN = 5
MAX_ATTEMPTS_SHOWN = 12

OpName = Annotated[str, Field(pattern=r"^[a-z_]{1,40}$")]
SearchText = Annotated[str, Field(pattern=r"^[^\x00\n]{1,200}$")]
LineNumber = Annotated[int, Field(ge=1)]
SourceText = Annotated[str, Field(max_length=MAX_FILE_BYTES)]


class AgentTools:
    """The tools work on a pending change to the best state, which their descriptions call the draft."""

    def __init__(self, run: OptimizationRun) -> None:
        self._run = run
        self._pending = ProposedChange()

    def status(self) -> str:
        """Shows the objective, the best state with its findings, the latest attempts, the draft and the budget."""
        run = self._run
        findings = [] if run.is_repaired else run.observe()
        attempts = []
        for attempt, verdict in list(run.record.judged())[-MAX_ATTEMPTS_SHOWN:]:
            outcome = "accepted" if verdict.accepted else "rejected"
            attempts.append(f"{attempt.number}. {attempt.hypothesis[:200]} -> {outcome}: {verdict.reason[:500]}")
        pending_settings = [f"{name} = {value}" for name, value in self._pending.settings.items()]
        sections = {
            "Objective": json.dumps(run.objective.terms),
            "Never to be changed": ", ".join(PROTECTED_PATHS),
            "Best state": run.target.with_settings(run.record.best.settings).options.model_dump_json(),
            "Its findings": self._describe_findings(findings),
            "Attempts": "\n".join(attempts),
            "Small gains, to restore together": ", ".join(str(each.number) for each, _ in run.record.small_gains()),
            "Draft": ", ".join([*pending_settings, *self._edited_files()]),
            "Minutes left": f"{run.seconds_left / 60:.0f}",
        }
        return "\n\n".join(f"{name}:\n{text or 'none'}" for name, text in sections.items())

    def trace(self) -> str:
        """Profiles the draft under each workload: the largest gains first, the machine's peaks, and the time by op."""
        run = self._run
        traces = run.trace(self._build_draft())
        sections = [self._describe_findings(run.merge_findings(traces))]
        for name, report in traces.items():
            for table in TRACE_TABLES:
                if report.tables.get(table):
                    title = run.objective.measures[name].qualify(units.TITLES[table])
                    sections.append(f"{title}:\n{_describe_table(report.tables[table], TERMINAL_COLUMNS[table])}")
        return "\n\n".join(sections)

    def check(
        self,
        op: OpName | None = None,
        stage: Literal["ops", "weights", "oracle", "splits", "ranks", "pipeline", "scratch"] | None = None,
    ) -> str:
        """Checks that the draft is correct. One op takes seconds; with no argument, every stage runs."""
        flags = []
        if op:
            flags = ["--only", "ops"] if op == ALL_OPS else ["--op", op]
        elif stage:
            flags = ["--only", stage]
        return self._describe_report(self._run.judge.check(self._build_draft(), *flags))

    def bench(self, op: OpName, workload: WorkloadName | None = None) -> str:
        """Times one of the draft's ops against the machine's roofline, at the first or the named workload's shapes.

        Its times drift from call to call, so use compare to see what a change gains.
        """
        objective = self._run.objective
        if workload and workload not in objective.workloads:
            raise RejectedError(f"the objective's named workloads are: {', '.join(objective.workloads) or 'none'}")
        measure = objective.measures[workload] if workload else objective.first_measure
        report = self._run.builder.run_instrument(self._build_draft(), "bench", ["--op", op, *measure.flags])
        return self._describe_report(report)

    def compare(self, op: OpName) -> str:
        """Times an op in the draft and in the best state by turns, at every workload's shapes, as the judge does.

        Gives the draft's speed-up with its interval, in all and for each shape. The op `all` means every op.
        """
        run = self._run
        self._pending_source()  # This raises if the run has no source.
        baseline = run.builder.build(run.record.best)
        if not can_time_ops(baseline):
            raise RejectedError("an earlier release began this run, and its source cannot time ops; start a new run")
        lines = [f"The draft's speed over the best state's, with a {CONFIDENCE:.0%} interval. Inputs are dummy values."]
        for name, times in run.judge.time_op(baseline, self._build_draft(), op).items():
            lines.append(run.objective.measures[name].qualify(f"{op}: {_describe_times(times.total)}"))
            shapes = [f"  {shape}: {_describe_times(each)}" for shape, each in times.by_shape.items()]
            lines += _first_few(shapes, MAX_SHAPES_SHOWN)
        return "\n".join(lines)

    def disassemble(self, function: SearchText, first_line: LineNumber = 1) -> str:
        """Shows up to 300 instructions of a function in the draft's compiled kernels, given a part of its name.

        If several match, it lists them: give more of the name, or an address. An inlined function is in its callers.
        """
        self._pending_source()  # This raises if the run has no source.
        found = find_functions(disassemble(self._run.builder.sandbox, self._build_draft()), function)
        if not found:
            raise RejectedError(f"no function's name contains {function!r}; if it is inlined, name one that calls it")
        headings = [f"{each.address}, {len(each.instructions)} instructions: {each.name[:300]}" for each in found]
        if len(found) > 1:
            return "\n".join(_first_few(headings, MAX_MATCHES_SHOWN))
        return f"{headings[0]}\n{_page(found[0].instructions, first_line)}"

    def skeleton(self, name: str | None = None) -> str:
        """Shows a known optimisation: when it applies, how it works, its limits and evidence. No name lists all."""
        library = self._run.library
        if name is not None and name in library:
            return library[name].model_dump_json(exclude_defaults=True, exclude={"ablation"}, indent=1)
        return "\n".join(f"{key}: {skeleton.title}" for key, skeleton in library.items())

    def search(self, text: SearchText) -> str:
        """Lists the lines of the draft's source that contain this exact text."""
        repository, commit = self._pending_source()
        matches = [line[:240] for line in repository.search(commit, text)]
        return "\n".join(_first_few(matches, MAX_MATCHES_SHOWN)) or "nothing"

    def read(self, path: str, first_line: LineNumber = 1) -> str:
        """Shows up to 300 lines of a file of the draft, or lists a folder, such as native or src/headrace/ops."""
        repository, commit = self._pending_source()
        path = normalize_source_path(path)
        lines = repository.read(commit, path).splitlines()
        if lines:
            return _page(lines, first_line)
        names = [name for name in repository.files(commit) if name.startswith(f"{path}/")]
        if not names:
            raise RejectedError(f"there is no file or folder {path}")
        return "\n".join(names)

    def diff(self, first_line: LineNumber = 1) -> str:
        """Shows up to 300 lines of how the draft differs from the best state: its settings, and a unified diff."""
        lines = [f"{name} = {value}" for name, value in self._pending.settings.items()]
        if self._pending.edits:
            repository, commit = self._pending_source()
            lines += repository.diff(f"{commit}^", commit).splitlines()
        return _page(lines, first_line) if lines else "The draft does not differ from the best state."

    def edit(self, path: str, old: SourceText, new: SourceText) -> str:
        """Replaces text that occurs exactly once in a file of the draft. An empty `old` makes a new file."""
        edit = Edit(path=normalize_source_path(path), old=old, new=new)
        reason = self._run.objective.changes.reason_to_refuse(edit.path)
        if reason:
            raise RejectedError(reason)
        self._extend_draft(ProposedChange(edits=[edit]))
        return "Done."

    def set(self, name: str, value: SettingValue) -> str:
        """Changes one of the draft's serving settings. The objective lists those that may be changed."""
        allowed = self._run.objective.changes.settings
        if name not in allowed:
            raise RejectedError(f"the objective allows only {', '.join(allowed)}")
        settings = self._pending.settings | {name: value}
        options = self._run.target.with_settings(self._run.record.best.settings | settings).options
        settings[name] = getattr(options, name)  # Keep the validated value, such as 2 for "2".
        self._pending = ProposedChange(settings=settings, edits=self._pending.edits)
        return "Done."

    def restore(self, attempt: Annotated[int, Field(ge=1)]) -> str:
        """Adds the edits and settings of a rejected attempt to the draft, given its number. Several can be combined."""
        record = self._run.record
        entry = record.attempt(attempt)
        if entry is None:
            raise RejectedError(f"there is no attempt {attempt}; there have been {record.next_number - 1}")
        if any(accepted is entry for accepted, _ in record.accepted()):
            raise RejectedError(f"attempt {attempt} was accepted, so it is part of the best state")
        if self._pending.includes(entry.change):
            raise RejectedError(f"the draft has attempt {attempt} already")
        try:
            self._extend_draft(entry.change)
        except RejectedError as error:
            raise RejectedError(f"attempt {attempt} does not fit the draft, which is unchanged: {error}") from error
        return "Done."

    def discard(self) -> str:
        """Empties the draft."""
        self._pending = ProposedChange()
        return "Done."

    def submit(self, hypothesis: Annotated[str, Field(min_length=1, max_length=2000)], op: OpName | None = None) -> str:
        """Hands the draft to the judge, which may take minutes, and empties it.

        Name the op if it is about one, or `all` if it is about several kernels, and the verdict gives its own gain.
        """
        change = self._pending
        if not change:
            raise RejectedError("the draft is empty")
        self.discard()
        run = self._run
        verdict = run.attempt(hypothesis, change, op)
        text = describe_verdict(op, verdict, run.objective)
        if verdict.accepted:
            return text
        advice = "It gains a little, so try it with another change. " if verdict.has_small_gain else ""
        return f"{text}\n{advice}To get it back, restore attempt {verdict.number}."

    def _extend_draft(self, change: ProposedChange) -> None:
        extended = self._pending.followed_by(change)
        if len(extended.edits) > MAX_EDITS:
            raise RejectedError(f"a draft has at most {MAX_EDITS} edits")
        edited_paths = {edit.path for edit in change.edits}
        # This raises if a new edit does not apply.
        apply_edits([edit for edit in extended.edits if edit.path in edited_paths], self._run.read)
        self._pending = extended

    def _edited_files(self) -> dict[str, str]:
        return apply_edits(self._pending.edits, self._run.read)

    def _pending_source(self) -> tuple[Repository, str]:
        """Return the repository, and a commit that holds the best state with the pending edits applied."""
        repository = self._run.repository
        commit = self._run.record.best.commit
        if not repository or not commit:
            raise RejectedError("this run changes settings only")
        if self._pending.edits:
            commit = repository.commit(commit, self._edited_files(), "A draft")
        return repository, commit

    def _build_draft(self) -> Build:
        run = self._run
        state, _ = run.judge.apply_change(run.record.best, self._pending, "A draft")
        return run.builder.build(state)

    def _describe_report(self, report: Report) -> str:
        stages = [f"{row['stage']}: {row['result']}" for row in report.tables.get("stages", [])]
        return "\n".join([f"Alarms: {len(report.alarms)}", *stages, self._describe_findings(report.findings)]).strip()

    def _describe_findings(self, findings: list[Finding]) -> str:
        lines = []
        for number, finding in enumerate(findings[:MAX_FINDINGS_SHOWN], 1):
            lines += [
                f"{number}. [{finding.severity}] {finding.title}",
                f"   Where: {finding.place}",
                f"   Evidence: {finding.evidence}",
                f"   Limits: {finding.limits}",
                f"   Skeletons: {', '.join(retrieve(self._run.library, finding)) or 'none'}",
            ]
        return "\n".join(lines)


def _describe_times(times: OpTimes) -> str:
    comparison = times.comparison
    outcome = {"B is better": "faster", "B is worse": "slower"}.get(comparison.verdict, comparison.verdict)
    return (
        f"{comparison.ratio}, {outcome}; {units.seconds(times.median(A))} of the workload becomes "
        f"{units.seconds(times.median(B))}; control {comparison.control.mean:.3f}"
    )


def _describe_table(rows: list[Row], columns: Sequence[str] | None) -> str:
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    lines = [[units.heading(column) for column in columns]]
    lines += [[units.cell(column, row.get(column)) for column in columns] for row in rows]
    return "\n".join(_first_few([" | ".join(cells) for cells in lines], MAX_ROWS_SHOWN))


def _first_few(lines: list[str], limit: int) -> list[str]:
    return lines if len(lines) <= limit else [*lines[:limit], f"and {len(lines) - limit} more"]


def _page(lines: list[str], first_line: int) -> str:
    """Return as many lines as one result may hold, from the line with this number on, and say where the rest begin."""
    if first_line > len(lines):
        raise RejectedError(f"there are only {len(lines)} lines")
    shown: list[str] = []
    num_characters = 0
    for line in lines[first_line - 1 :][:MAX_LINES_SHOWN]:
        num_characters += len(line) + 1
        if shown and num_characters > MAX_CHARACTERS_SHOWN:
            break
        shown.append(line[:MAX_CHARACTERS_SHOWN])
    next_line = first_line + len(shown)
    if next_line <= len(lines):
        shown.append(f"[{len(lines) - next_line + 1} more lines, from line {next_line}]")
    return "\n".join(shown)
