"""A change to the settings or the code, and the state that changes lead to."""

from collections.abc import Callable, Sequence

from pydantic import BaseModel, ConfigDict

from headrace.core.errors import HeadraceError

Value = bool | int | str
Settings = dict[str, Value]


class RejectedError(HeadraceError):
    """The change is wrong, or no better. The run goes on."""


class BudgetExhaustedError(HeadraceError):
    """The objective's budget is spent."""


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Edit(FrozenModel):
    """`old` must stand in the file exactly once. If it is empty, the file must be empty or new."""

    path: str
    old: str
    new: str

    def applied(self, text: str) -> str:
        if not self.old and text:
            raise RejectedError(f"{self.path} exists, so give the text to replace")
        if (count := text.count(self.old)) != 1:
            raise RejectedError(f"the text to replace stands in {self.path} {count} times, and must stand there once")
        return text.replace(self.old, self.new)


class ProposedChange(FrozenModel):
    settings: Settings = {}
    edits: list[Edit] = []

    def __bool__(self) -> bool:
        return bool(self.settings or self.edits)


class RunState(FrozenModel):
    settings: Settings = {}  # over the command's own flags
    commit: str | None = None  # in the run's own repository; None is the installed code


def apply_edits(edits: Sequence[Edit], read: Callable[[str], str]) -> dict[str, str]:
    """The new text of each file."""
    texts: dict[str, str] = {}
    for edit in edits:
        texts[edit.path] = edit.applied(texts[edit.path] if edit.path in texts else read(edit.path))
    return texts
