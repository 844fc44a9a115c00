"""What a model may do in a run, whether `optimize` drives it or it comes by MCP. It reads the docstrings below."""

import json
from typing import Annotated, Literal

from pydantic import Field

from headrace.agent.change import Edit, ProposedChange, RejectedError, Value, apply_edits
from headrace.agent.objective import PROTECTED
from headrace.agent.optimization import OptimizationRun
from headrace.agent.sandbox.builds import Build
from headrace.agent.sandbox.repository import MOST_FILE_BYTES, Repository, source_path
from headrace.agent.skeletons import retrieve
from headrace.feedback.report import Finding

INSTRUCTIONS = """\
You are improving Headrace, an inference server in Python with C++ kernels. The objective is the operator's.
Work in rounds: read the findings, state a hypothesis, make one change to the draft, and submit it. A judge that you \
cannot edit checks it, times it against the best state, and keeps or reverts it. Try the cheap instruments on the \
draft first. A request's bits must not depend on its batch, so keep each sum in one fixed order.
Call status first. When you have no hypothesis left, answer without calling a tool."""

NAMES = ("status", "trace", "check", "bench", "skeleton", "search", "read", "edit", "set", "discard", "submit")
MOST_LINES, MOST_MATCHES, MOST_EDITS, SHOWN_FINDINGS, SHOWN_ATTEMPTS = 300, 40, 200, 5, 12
Op = Annotated[str, Field(pattern=r"^[a-z_]{1,40}$")]
Text = Annotated[str, Field(max_length=MOST_FILE_BYTES)]


class Tools:
    """The draft is a change to the best state that has yet to be submitted."""

    def __init__(self, lab: OptimizationRun) -> None:
        self.lab, self._draft = lab, ProposedChange()

    def status(self) -> str:
        """The objective, the best state with its findings, the latest attempts, the draft and the budget."""
        lab, record = self.lab, self.lab.record
        findings = [] if lab.is_mended else lab.observe()
        parts = {
            "Objective": json.dumps(lab.objective.terms),
            "Never to be changed": ", ".join(PROTECTED),
            "Best state": lab.target.with_settings(record.best.settings).options.model_dump_json(),
            "Its findings": self._describe(findings),
            "Attempts": "\n".join(
                f"{a.number}. {a.hypothesis[:200]} -> {'accepted' if v.accepted else 'rejected'}: {v.reason[:300]}"
                for a, v in list(record.judged())[-SHOWN_ATTEMPTS:]
            ),
            "Draft": ", ".join([*(f"{k} = {v}" for k, v in self._draft.settings.items()), *self._texts()]),
            "Minutes left": f"{lab.seconds_left / 60:.0f}",
        }
        return "\n\n".join(f"{name}:\n{text or 'none'}" for name, text in parts.items())

    def trace(self) -> str:
        """Where the draft's time goes under the objective's workload, the largest possible gain first."""
        if not self._draft and self.lab.objective.goal == "speed":
            return self._describe(self.lab.observe())
        return self._instrument("trace", *self.lab.workload_flags)

    def check(
        self,
        op: Op | None = None,
        stage: Literal["ops", "weights", "oracle", "splits", "ranks", "scratch"] | None = None,
    ) -> str:
        """Whether the draft is right. One op takes seconds; with no argument, every stage runs."""
        return self._instrument("check", *(["--op", op] if op else ["--only", stage] if stage else []))

    def bench(self, op: Op) -> str:
        """Times one of the draft's ops alone, at the workload's shapes, against the machine's roofline."""
        return self._instrument("bench", "--op", op, *self.lab.workload_flags)

    def skeleton(self, name: str | None = None) -> str:
        """A known optimisation: when it applies, how it is made, its limits and evidence. Without a name, lists all."""
        if found := self.lab.library.get(name or ""):
            return found.model_dump_json(exclude_defaults=True, exclude={"ablation"}, indent=1)
        return "\n".join(f"{key}: {each.title}" for key, each in self.lab.library.items())

    def search(self, text: Annotated[str, Field(pattern=r"^[^\x00\n]{1,200}$")]) -> str:
        """The lines of the draft's source that hold this exact text."""
        repository, commit = self._source()
        lines = repository.search(commit, text)
        more = [f"and {len(lines) - MOST_MATCHES} more"] * (len(lines) > MOST_MATCHES)
        return "\n".join([line[:240] for line in lines[:MOST_MATCHES]] + more) or "nothing"

    def read(self, path: str, first_line: Annotated[int, Field(ge=1)] = 1) -> str:
        """Up to 300 lines of a file of the draft, or the files in a folder, such as native or src/headrace/ops."""
        (repository, commit), path = self._source(), source_path(path)
        if lines := repository.read(commit, path).splitlines():
            end = first_line - 1 + MOST_LINES
            return "\n".join(lines[first_line - 1 : end] + [f"[{len(lines) - end} more lines]"] * (len(lines) > end))
        if names := [name for name in repository.files(commit) if name.startswith(f"{path}/")]:
            return "\n".join(names)
        raise RejectedError(f"there is no file or folder {path}")

    def edit(self, path: str, old: Text, new: Text) -> str:
        """Replaces text that stands exactly once in a file of the draft. An empty `old` makes a new file."""
        edit = Edit(path=source_path(path), old=old, new=new)
        if refusal := self.lab.objective.changes.refusal(edit.path):
            raise RejectedError(refusal)
        if len(self._draft.edits) >= MOST_EDITS:
            raise RejectedError(f"a draft has at most {MOST_EDITS} edits")
        apply_edits(edits := [*self._draft.edits, edit], self.lab.read)
        self._draft = ProposedChange(settings=self._draft.settings, edits=edits)
        return "Done."

    def set(self, name: str, value: Value) -> str:
        """Changes one of the draft's serving settings. The objective lists those that may be changed."""
        if name not in self.lab.objective.changes.settings:
            raise RejectedError(f"the objective allows only {', '.join(self.lab.objective.changes.settings)}")
        settings = self._draft.settings | {name: value}
        options = self.lab.target.with_settings(self.lab.record.best.settings | settings).options
        self._draft = ProposedChange(settings=settings | {name: getattr(options, name)}, edits=self._draft.edits)
        return "Done."

    def discard(self) -> str:
        """Empties the draft."""
        self._draft = ProposedChange()
        return "Done."

    def submit(self, hypothesis: Annotated[str, Field(min_length=1, max_length=2000)], op: Op | None = None) -> str:
        """Hands the draft to the judge, which may take minutes, and empties it. Name the op if it is about one."""
        if not (change := self._draft):
            raise RejectedError("the draft is empty")
        self.discard()
        verdict = self.lab.attempt(hypothesis, change, op)
        if verdict.accepted:
            return f"Accepted: {verdict.reason}. It is now the best state."
        return f"Rejected at {verdict.stage}, and reverted: {verdict.reason}"

    def _texts(self) -> dict[str, str]:
        return apply_edits(self._draft.edits, self.lab.read)

    def _source(self) -> tuple[Repository, str]:
        repository, commit = self.lab.repository, self.lab.record.best.commit
        if not repository or not commit:
            raise RejectedError("this run changes settings only")
        return repository, repository.commit(commit, self._texts(), "A draft") if self._draft.edits else commit

    def _build(self) -> Build:
        return self.lab.workshop.build(self.lab.judge.state_after(self.lab.record.best, self._draft, "A draft")[0])

    def _instrument(self, name: str, *flags: str) -> str:
        report = self.lab.workshop.instrument(self._build(), name, flags)
        stages = [f"{row['stage']}: {row['result']}" for row in report.tables.get("stages", [])]
        return "\n".join([f"Alarms: {len(report.alarms)}", *stages, self._describe(report.findings)]).strip()

    def _describe(self, findings: list[Finding]) -> str:
        return "\n".join(
            f"{number}. [{each.severity}] {each.title}\n   Where: {each.place}\n   Evidence: {each.evidence}\n"
            f"   Limits: {each.limits}\n   Skeletons: {', '.join(retrieve(self.lab.library, each)) or 'none'}"
            for number, each in enumerate(findings[:SHOWN_FINDINGS], 1)
        )
