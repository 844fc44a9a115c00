"""The tools that an LLM can call in a run, whether `optimize --endpoint` drives it or it connects over MCP.

The docstring of each public method of AgentTools is sent to the LLM as that tool's description.
"""

import json
from typing import Annotated, Literal

from pydantic import Field

from headrace.agent.change import Edit, ProposedChange, RejectedError, SettingValue, apply_edits
from headrace.agent.objective import PROTECTED_PATHS
from headrace.agent.optimization import OptimizationRun
from headrace.agent.sandbox.repository import MAX_FILE_BYTES, Repository, normalize_source_path
from headrace.agent.skeletons import retrieve
from headrace.feedback.report import Finding

INSTRUCTIONS = """\
You are improving Headrace, an inference server in Python with C++ kernels. The objective is the operator's.
Work in rounds: read the findings, state a hypothesis, make one change to the draft, and submit it. A judge that you \
cannot edit checks it, times it against the best state, and keeps or reverts it. Try the cheap instruments on the \
draft first. A request's bits must not depend on its batch, so keep each sum in one fixed order.
Call status first. When you have no hypothesis left, answer without calling a tool."""

TOOL_NAMES = ("status", "trace", "check", "bench", "skeleton", "search", "read", "edit", "set", "discard", "submit")
MAX_EDITS = 200
# These limit how much of the LLM's context one tool result can take.
MAX_LINES_SHOWN = 300
MAX_MATCHES_SHOWN = 40
MAX_FINDINGS_SHOWN = 5
MAX_ATTEMPTS_SHOWN = 12

OpName = Annotated[str, Field(pattern=r"^[a-z_]{1,40}$")]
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
            attempts.append(f"{attempt.number}. {attempt.hypothesis[:200]} -> {outcome}: {verdict.reason[:300]}")
        pending_settings = [f"{name} = {value}" for name, value in self._pending.settings.items()]
        sections = {
            "Objective": json.dumps(run.objective.terms),
            "Never to be changed": ", ".join(PROTECTED_PATHS),
            "Best state": run.target.with_settings(run.record.best.settings).options.model_dump_json(),
            "Its findings": self._describe_findings(findings),
            "Attempts": "\n".join(attempts),
            "Draft": ", ".join([*pending_settings, *self._edited_files()]),
            "Minutes left": f"{run.seconds_left / 60:.0f}",
        }
        return "\n\n".join(f"{name}:\n{text or 'none'}" for name, text in sections.items())

    def trace(self) -> str:
        """Profiles the draft under the objective's workload, and lists the largest possible gains first."""
        if not self._pending and self._run.objective.goal == "speed":
            return self._describe_findings(self._run.observe())
        return self._run_instrument("trace", *self._run.workload_flags)

    def check(
        self,
        op: OpName | None = None,
        stage: Literal["ops", "weights", "oracle", "splits", "ranks", "scratch"] | None = None,
    ) -> str:
        """Checks that the draft is correct. One op takes seconds; with no argument, every stage runs."""
        if op:
            return self._run_instrument("check", "--op", op)
        if stage:
            return self._run_instrument("check", "--only", stage)
        return self._run_instrument("check")

    def bench(self, op: OpName) -> str:
        """Times one of the draft's ops alone, at the workload's shapes, against the machine's roofline."""
        return self._run_instrument("bench", "--op", op, *self._run.workload_flags)

    def skeleton(self, name: str | None = None) -> str:
        """Shows a known optimisation: when it applies, how it works, its limits and evidence. No name lists all."""
        library = self._run.library
        if name is not None and name in library:
            return library[name].model_dump_json(exclude_defaults=True, exclude={"ablation"}, indent=1)
        return "\n".join(f"{key}: {skeleton.title}" for key, skeleton in library.items())

    def search(self, text: Annotated[str, Field(pattern=r"^[^\x00\n]{1,200}$")]) -> str:
        """Lists the lines of the draft's source that contain this exact text."""
        repository, commit = self._pending_source()
        matches = repository.search(commit, text)
        shown = [line[:240] for line in matches[:MAX_MATCHES_SHOWN]]
        if len(matches) > MAX_MATCHES_SHOWN:
            shown.append(f"and {len(matches) - MAX_MATCHES_SHOWN} more")
        return "\n".join(shown) or "nothing"

    def read(self, path: str, first_line: Annotated[int, Field(ge=1)] = 1) -> str:
        """Shows up to 300 lines of a file of the draft, or lists a folder, such as native or src/headrace/ops."""
        repository, commit = self._pending_source()
        path = normalize_source_path(path)
        lines = repository.read(commit, path).splitlines()
        if lines:
            end = first_line - 1 + MAX_LINES_SHOWN
            shown = lines[first_line - 1 : end]
            if len(lines) > end:
                shown.append(f"[{len(lines) - end} more lines]")
            return "\n".join(shown)
        names = [name for name in repository.files(commit) if name.startswith(f"{path}/")]
        if not names:
            raise RejectedError(f"there is no file or folder {path}")
        return "\n".join(names)

    def edit(self, path: str, old: SourceText, new: SourceText) -> str:
        """Replaces text that occurs exactly once in a file of the draft. An empty `old` makes a new file."""
        edit = Edit(path=normalize_source_path(path), old=old, new=new)
        reason = self._run.objective.changes.reason_to_refuse(edit.path)
        if reason:
            raise RejectedError(reason)
        if len(self._pending.edits) >= MAX_EDITS:
            raise RejectedError(f"a draft has at most {MAX_EDITS} edits")
        edits = [*self._pending.edits, edit]
        apply_edits(edits, self._run.read)  # This raises if the new edit does not apply.
        self._pending = ProposedChange(settings=self._pending.settings, edits=edits)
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

    def discard(self) -> str:
        """Empties the draft."""
        self._pending = ProposedChange()
        return "Done."

    def submit(self, hypothesis: Annotated[str, Field(min_length=1, max_length=2000)], op: OpName | None = None) -> str:
        """Hands the draft to the judge, which may take minutes, and empties it. Name the op if it is about one."""
        change = self._pending
        if not change:
            raise RejectedError("the draft is empty")
        self.discard()
        verdict = self._run.attempt(hypothesis, change, op)
        if verdict.accepted:
            return f"Accepted: {verdict.reason}. It is now the best state."
        return f"Rejected at {verdict.stage}, and reverted: {verdict.reason}"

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

    def _run_instrument(self, name: str, *flags: str) -> str:
        run = self._run
        state, _ = run.judge.apply_change(run.record.best, self._pending, "A draft")
        report = run.builder.run_instrument(run.builder.build(state), name, flags)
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
