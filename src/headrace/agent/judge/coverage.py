"""Proof that the changed code runs: a copy that counts its lines serves the workload once."""

import ast
import contextlib
import difflib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from headrace.agent.change import RejectedError
from headrace.agent.judge import line_tracer
from headrace.agent.sandbox.builds import LIBRARY, Build, Builder
from headrace.agent.sandbox.processes import Sandbox
from headrace.agent.sandbox.serving import SandboxedServer
from headrace.feedback.servers import ServerClient

Lines = set[tuple[str, int]]
COUNTING = "--coverage -fprofile-update=single"


def changed_lines(path: str, before: str, after: str) -> Lines:
    """Where lines were only taken out, those on either side stand for them."""
    if path.endswith(".py") and ast.dump(ast.parse(before)) == ast.dump(ast.parse(after)):
        return set()
    lines: Lines = set()
    matcher = difflib.SequenceMatcher(None, before.split("\n"), after.split("\n"), autojunk=False)
    for kind, _, _, first, end in matcher.get_opcodes():
        if kind != "equal":
            lines |= {(path, line) for line in (range(first + 1, end + 1) if end > first else (first, first + 1))}
    return lines


def verify_coverage(
    workshop: Builder, build: Build, changed: Lines, vocabulary: int, load: Callable[[ServerClient], object]
) -> list[str]:
    """Returns what a reviewer should know."""
    paths = sorted({path for path, _ in changed})
    scripts, sandbox = [path for path in paths if path.endswith(".py")], workshop.sandbox
    is_native = any(path.startswith("native/") for path in paths)
    if is_native and not shutil.which("gcov", path=sandbox.path):
        return ["unproven: without gcov, it is known only that the library differs"]
    with contextlib.ExitStack() as stack:
        copy = stack.enter_context(workshop.copy_of(build))
        tree = copy.tree
        assert tree
        shutil.copyfile(line_tracer.__file__, tree / "src" / "sitecustomize.py")
        if is_native:
            objects = stack.enter_context(workshop.compiled(tree, COUNTING))
            shutil.copyfile(objects / "libheadrace.so", tree / LIBRARY)
        more = {line_tracer.WATCHED: json.dumps([str(tree / path) for path in scripts]), "GCOV_PREFIX": "counts"}
        served = SandboxedServer(stack, sandbox, copy, vocabulary, more)
        with served.turn() as server:
            load(server)
        served.finish()
        counts = dict(_python_counts(tree, scripts, served.child.folder / line_tracer.NOTES))
        if is_native:
            for place, count in _native_counts(sandbox, tree, objects, served.child.folder / "counts"):
                counts[place] = counts.get(place, 0) + count
    return _rule(changed, counts)


def _rule(changed: Lines, counts: Mapping[tuple[str, int], int]) -> list[str]:
    """A constant has no line that runs, so it is enough that its file does."""
    ran = {place for place, count in counts.items() if count}
    if statements := changed & counts.keys():
        if not statements & ran:
            raise RejectedError(f"none of the {len(statements)} changed lines ran under the workload")
        idle = [f"{path}:{line}" for path, line in sorted(statements - ran)]
        return [f"unproven: {len(idle)} changed lines never ran, the first {idle[0]}"] if idle else []
    if not {path for path, _ in changed} & {path for path, _ in ran}:
        raise RejectedError("no changed file ran under the workload")
    return []


def _python_counts(tree: Path, paths: list[str], notes: Path) -> Iterator[tuple[tuple[str, int], int]]:
    """Of the statements in functions. The others run on import, which proves little; line 0 stands for that."""
    noted = set(notes.read_text(errors="replace").splitlines()) if notes.is_file() else set()
    for path in paths:
        yield (path, 0), any(each.startswith(f"{tree / path}:") for each in noted)
        for function in ast.walk(ast.parse((tree / path).read_text())):
            for statement in function.body if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) else ():
                for line in {getattr(node, "lineno", statement.lineno) for node in ast.walk(statement)}:
                    yield (path, line), f"{tree / path}:{line}" in noted


def _native_counts(sandbox: Sandbox, tree: Path, objects: Path, counts: Path) -> Iterator[tuple[tuple[str, int], int]]:
    script = 'cp -R "$1/." "$2$1/." . && find . -name "*.gcda" -exec gcov --json-format --stdout {} +'
    for line in sandbox.run(["sh", "-c", script, "sh", objects, counts]).splitlines():
        for file in json.loads(line)["files"]:
            if (path := Path(file["file"])).is_relative_to(tree):
                yield from (
                    ((str(path.relative_to(tree)), each["line_number"]), each["count"]) for each in file["lines"]
                )
