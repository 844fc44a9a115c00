"""From a state to commands that run it: a worktree, its own build of the kernels, and a Python that imports those."""

import compileall
import contextlib
import shutil
import site
import sys
import sysconfig
import venv
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError

from headrace.agent.change import RejectedError, RunState
from headrace.agent.sandbox.processes import Sandbox
from headrace.agent.sandbox.repository import Repository
from headrace.core.errors import LoadError
from headrace.feedback.report import ALARM_STATUS, Report
from headrace.feedback.target import Target
from headrace.ops.native.library import instruction_sets

LIBRARY = "src/headrace/ops/native/libheadrace.so"
KEPT_TREES = 3


@dataclass(frozen=True)
class Build:
    target: Target
    python: str
    tree: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def command(self, name: str, *more: object) -> list[str]:
        return [self.python, "-P", "-m", "headrace", *self.target.arguments(name, *more)]


class Builder:
    def __init__(self, folder: Path, target: Target, sandbox: Sandbox, repository: Repository | None) -> None:
        """`folder` is for what can be made again."""
        self.target, self.sandbox, self.repository = target, sandbox, repository
        self._folder, self._trees = folder, dict[str, Path]()
        shutil.rmtree(folder / "trees", ignore_errors=True)
        for name in ("trees", "libraries"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        if repository:
            repository.forget_worktrees()
        self._python = _private_python(folder / "python") if repository else sys.executable

    def build(self, state: RunState) -> Build:
        try:
            target = self.target.with_settings(state.settings)
        except LoadError as error:
            raise RejectedError(str(error)) from error
        if not state.commit:
            return Build(target, sys.executable)
        # Last in the order is last used.
        self._trees[state.commit] = tree = self._trees.pop(state.commit, None) or self._new_tree(state.commit)
        for commit in list(self._trees)[:-KEPT_TREES]:
            shutil.rmtree(self._trees.pop(commit))
        return Build(target, self._python, tree, {"PYTHONPATH": str(tree / "src")})

    def _new_tree(self, commit: str) -> Path:
        assert self.repository
        shutil.rmtree(tree := self._folder / "trees" / commit[:12], ignore_errors=True)
        self.repository.add_worktree(commit, tree)
        library = self._folder / "libraries" / f"{self.repository.native_digest(commit)}-{instruction_sets()[0]}.so"
        if not library.exists():
            with self.compiled(tree) as folder:
                Path(shutil.copyfile(folder / "libheadrace.so", library.with_suffix(".part"))).replace(library)
        shutil.copyfile(library, tree / LIBRARY)
        compileall.compile_dir(tree / "src", quiet=2)  # or each start would, since a child cannot write there
        return tree

    @contextlib.contextmanager
    def compiled(self, tree: Path, flags: str = "") -> Iterator[Path]:
        """A build folder, with the kernels of this CPU alone."""
        options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", f"-DONLY={instruction_sets()[0]}"]
        script = 'cmake -B . "$@" >&2 && cmake --build . > log || { grep -A3 -m4 "error" log >&2; exit 1; }'
        command = ["sh", "-c", script, "sh", "--log-level=ERROR", "-S", tree, *options, f"-DCMAKE_CXX_FLAGS={flags}"]
        with self.sandbox.finished(command) as child:
            yield child.folder

    @contextlib.contextmanager
    def copy_of(self, build: Build) -> Iterator[Build]:
        """One that may be tampered with."""
        assert build.tree
        tree = shutil.copytree(build.tree, self._folder / "trees" / "copy")
        try:
            yield replace(build, tree=tree, environment={"PYTHONPATH": str(tree / "src")})
        finally:
            shutil.rmtree(tree)

    def instrument(self, build: Build, name: str, flags: Sequence[object] = ()) -> Report:
        return self.report_of(build.command(name, *flags, "--json"), build)

    def report_of(self, command: Sequence[object], build: Build) -> Report:
        try:
            return Report.model_validate_json(self.sandbox.run(command, build.environment, ALARM_STATUS))
        except ValidationError as error:
            raise RejectedError("the instrument printed something other than its report") from error


def _private_python(folder: Path) -> str:
    """It sees the same packages, without their .pth files: an editable install's would bring in the checkout."""
    venv.create(folder, clear=True, symlinks=True)
    packages = [path for path in (*site.getsitepackages(), site.getusersitepackages()) if path in sys.path]
    own = sysconfig.get_path("purelib", "venv", dict(base=str(folder)))
    Path(own, "packages.pth").write_text("\n".join(packages))
    return str(folder / "bin" / "python")
