"""The skeleton library. A skeleton is a TOML file that describes one optimisation that is known to work.

It says when the optimisation applies, how to tune it and how to remove it. docs/agent.md has the format.
"""

import math
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from headrace.agent.change import Edit, FrozenModel, ProposedChange, ReadSource, RejectedError, Settings
from headrace.core.files import read_toml, validate_file_contents
from headrace.core.system import usable_threads
from headrace.feedback.bench.scenario import Metric
from headrace.feedback.bench.workload import Workload
from headrace.feedback.report import Finding
from headrace.ops.native.library import instruction_sets


class TuningParameter(FrozenModel):
    """A constant in the source, written `NAME = value`, that affects speed but no result."""

    path: str  # The file that defines it. "{isa}" stands for this CPU's instruction-set family, such as avx2.
    values: Annotated[list[int], Field(min_length=1, max_length=64)]  # The values to search, in order.
    ablated: int  # The value that switches the optimisation off.

    @property
    def resolved_path(self) -> str:
        isa_family = instruction_sets()[0].partition("_")[0]
        return self.path.replace("{isa}", isa_family)


class Evidence(FrozenModel):
    """The benchmark that showed what a skeleton gains."""

    model: str
    machine: str
    metric: Metric = "throughput"
    workload: Workload
    # How many times better the metric is with the optimisation than without, then the ends of a 99% interval.
    gain: tuple[float, float, float]


class Skeleton(FrozenModel):
    version: Literal[1] = 1
    title: str
    when: str
    transformation: str
    limits: str
    # A finding retrieves this skeleton if it has one of these kinds and is about one of these ops.
    kinds: list[str] = ["op"]
    ops: list[str] = []  # An empty list matches every op.
    settings: Settings = {}  # The settings that enable it. `threads = "all"` means all of this machine's cores.
    parameters: dict[Annotated[str, Field(pattern=r"^\w+$")], TuningParameter] = {}
    ablation: ProposedChange = ProposedChange()  # This change, with the parameters' ablated values, removes it.
    evidence: Evidence

    def matches(self, finding: Finding) -> bool:
        return finding.kind in self.kinds and (not self.ops or finding.place.op in self.ops)

    @property
    def resolved_settings(self) -> Settings:
        return {name: usable_threads() if value == "all" else value for name, value in self.settings.items()}

    def current_values(self, read: ReadSource) -> dict[str, int]:
        """Return the value that each parameter has in the source."""
        return {name: int(self._find_definition(name, read)["value"]) for name in self.parameters}

    def edits_for(self, values: Mapping[str, int], read: ReadSource) -> list[Edit]:
        """Return the edits that give the parameters these values."""
        edits = []
        for name, value in values.items():
            definition = self._find_definition(name, read)
            if int(definition["value"]) != value:
                new = f"{name} = {value}{definition['after']}"
                edits.append(Edit(path=self.parameters[name].resolved_path, old=definition[0], new=new))
        return edits

    def untuning_edits(self, read: ReadSource) -> list[Edit]:
        """Return the edits that give every parameter its ablated value."""
        return self.edits_for({name: parameter.ablated for name, parameter in self.parameters.items()}, read)

    def ablation_change(self, read: ReadSource) -> ProposedChange:
        """Return the whole change that removes this optimisation."""
        return ProposedChange(settings=self.ablation.settings, edits=[*self.untuning_edits(read), *self.ablation.edits])

    def _find_definition(self, name: str, read: ReadSource) -> re.Match[str]:
        # The character after the number is matched too, so that an edit of `X = 1` cannot also match `X = 16`.
        path = self.parameters[name].resolved_path
        definition = re.search(rf"\b{name} = (?P<value>\d+)(?P<after>\D)", read(path))
        if not definition:
            raise RejectedError(f"{path} does not define {name}")
        return definition


def read_library(learned_folder: Path | None = None) -> dict[str, Skeleton]:
    """Return the skeletons by name: the shipped ones, and then those in the folder, which override them."""
    folders = [Path(str(resources.files(__name__)))]
    if learned_folder:
        folders.append(learned_folder)
    library = {}
    for folder in folders:
        for path in sorted(folder.glob("[!.]*.toml")):
            library[path.stem] = validate_file_contents(Skeleton, read_toml(path), path)
    return library


def retrieve(library: Mapping[str, Skeleton], finding: Finding) -> list[str]:
    """Return the names of the skeletons that match a finding. The most specific, with the fewest ops, come first."""
    names = [name for name, skeleton in library.items() if skeleton.matches(finding)]
    return sorted(names, key=lambda name: len(library[name].ops) or math.inf)
