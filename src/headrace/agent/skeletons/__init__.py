"""The skeleton library: optimisations that are known to work, each a TOML file. docs/agent.md has the format."""

import re
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from headrace.agent.change import Edit, FrozenModel, ProposedChange, RejectedError, Settings
from headrace.core.files import read_toml, validate_file_contents
from headrace.core.system import usable_threads
from headrace.feedback.bench.scenario import Metric
from headrace.feedback.bench.workload import Workload
from headrace.feedback.report import Finding
from headrace.ops.native.library import instruction_sets

Read = Callable[[str], str]  # a file of the source


class Parameter(FrozenModel):
    """A constant, written `NAME = value`, on which no result depends."""

    path: str  # {isa} stands for this CPU's family of instructions
    values: Annotated[list[int], Field(min_length=1, max_length=64)]  # in order
    ablated: int

    @property
    def file(self) -> str:
        return self.path.replace("{isa}", instruction_sets()[0].partition("_")[0])


class Evidence(FrozenModel):
    model: str
    machine: str
    metric: Metric = "throughput"
    workload: Workload
    gain: tuple[float, float, float]  # with it over without it, and the ends of a 99% interval


class Skeleton(FrozenModel):
    version: Literal[1] = 1
    title: str
    when: str
    transformation: str
    limits: str
    # Findings of these kinds retrieve it, if they are about one of these ops. No ops is any.
    kinds: list[str] = ["op"]
    ops: list[str] = []
    settings: Settings = {}  # that put it to use; "all" threads are this machine's
    parameters: dict[Annotated[str, Field(pattern=r"^\w+$")], Parameter] = {}
    ablation: ProposedChange = ProposedChange()  # that takes it out, along with the parameters' own
    evidence: Evidence

    def fits(self, finding: Finding) -> bool:
        return finding.kind in self.kinds and (not self.ops or finding.place.op in self.ops)

    @property
    def own_settings(self) -> Settings:
        return {name: usable_threads() if value == "all" else value for name, value in self.settings.items()}

    def values_in(self, read: Read) -> dict[str, int]:
        return {name: int(_definition(name, each.file, read)[1]) for name, each in self.parameters.items()}

    def edits_for(self, values: Mapping[str, int], read: Read) -> list[Edit]:
        found = {name: _definition(name, self.parameters[name].file, read) for name in values}
        return [
            Edit(path=self.parameters[name].file, old=old[0], new=f"{name} = {values[name]}{old[2]}")
            for name, old in found.items()
            if int(old[1]) != values[name]
        ]

    def untuning(self, read: Read) -> list[Edit]:
        return self.edits_for({name: each.ablated for name, each in self.parameters.items()}, read)

    def removal(self, read: Read) -> ProposedChange:
        return ProposedChange(settings=self.ablation.settings, edits=[*self.untuning(read), *self.ablation.edits])


def _definition(name: str, path: str, read: Read) -> re.Match[str]:
    if not (found := re.search(rf"\b{name} = (\d+)(\D)", read(path))):
        raise RejectedError(f"{path} does not define {name}")
    return found


def read_library(learned: Path | None = None) -> dict[str, Skeleton]:
    """By name: the shipped ones, then those in the folder."""
    library = {}
    for folder in filter(None, (Path(str(resources.files(__name__))), learned)):
        for path in sorted(folder.glob("[!.]*.toml")):
            library[path.stem] = validate_file_contents(Skeleton, read_toml(path), path)
    return library


def retrieve(library: Mapping[str, Skeleton], finding: Finding) -> list[str]:
    """Those about the fewest ops first, since they say the most about this one."""
    names = [name for name, skeleton in library.items() if skeleton.fits(finding)]
    return sorted(names, key=lambda name: len(library[name].ops) or 100)
