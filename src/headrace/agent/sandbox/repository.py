"""A run's own git repository. It begins as a copy of the user's checkout, which is only ever read."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import headrace
from headrace.agent.change import RejectedError
from headrace.core.errors import LoadError

SOURCES = ("CMakeLists.txt", "native", "src/headrace")
LEFT_OUT = ("__pycache__", "*.so", ".*")
MOST_FILE_BYTES = 1 << 20
# The user's own configuration could name hooks, filters and signing keys.
_ENVIRONMENT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"} | {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "headrace optimize"), ("EMAIL", ""))
}


def find_checkout() -> Path | None:
    """The one that this package is installed from, as an editable install is."""
    root = Path(headrace.__file__).resolve().parents[2]
    return root if all((root / name).exists() for name in SOURCES) else None


def source_path(path: str) -> str:
    """As git spells it."""
    pure = PurePosixPath(path)
    if not path.isprintable() or len(path) > 200 or any(part.startswith((".", ":")) for part in pure.parts):
        raise RejectedError(f"{path[:200]!r} is not a path in the source")
    if not any(pure.is_relative_to(name) for name in SOURCES):
        raise RejectedError(f"{path} is not in the source, which is {', '.join(SOURCES)}")
    return str(pure)


class Repository:
    def __init__(self, folder: Path, git: str) -> None:
        self._folder, self._program = folder, git

    def begin(self, checkout: Path) -> str:
        """With the files as they are now, committed or not."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        self._git("init", "--bare", "--template=")
        self._git("--work-tree", checkout, "add", "--force", "--", *SOURCES, *_exclusions(), at=checkout)
        return self._commit("The checkout")

    def commit(self, parent: str, texts: Mapping[str, str], message: str) -> str:
        (self._folder / "index.lock").unlink(missing_ok=True)  # of a run that was killed
        self._git("read-tree", parent)
        for path, text in texts.items():
            blob = self._git("hash-object", "-w", "--stdin", given=text).strip()
            try:
                self._git("update-index", "--add", "--cacheinfo", "100644", blob, path)
            except LoadError as error:
                raise RejectedError(f"{path} cannot be a file") from error
        return self._commit(message, "-p", parent)

    def _commit(self, message: str, *parents: str) -> str:
        tree = self._git("write-tree").strip()
        commit = self._git("commit-tree", tree, *parents, given=message.replace("\0", "")).strip()
        self._git("update-ref", f"refs/heads/{commit[:12]}-", commit)
        return commit

    def add_worktree(self, commit: str, folder: Path) -> None:
        self._git("worktree", "add", "--detach", "--force", "--force", folder, commit)

    def forget_worktrees(self) -> None:
        shutil.rmtree(self._folder / "worktrees", ignore_errors=True)

    def files(self, commit: str) -> list[str]:
        return self._git("ls-tree", "-r", "-z", "--name-only", commit).split("\0")[:-1]

    def read(self, commit: str, path: str) -> str:
        """Empty if there is no such file."""
        return self._git("cat-file", "blob", f"{commit}:{path}", may_fail=True)

    def search(self, commit: str, text: str) -> list[str]:
        found = self._git("grep", "-n", "-I", "--fixed-strings", "-e", text, commit, may_fail=True)
        return [line.removeprefix(f"{commit}:") for line in found.splitlines()]

    def patch(self, before: str, after: str) -> str:
        return self._git("diff", before, after)

    def native_digest(self, commit: str) -> str:
        """Of all that the library is built from."""
        return "".join(
            line[:12] for line in self._git("rev-parse", f"{commit}:native", f"{commit}:{SOURCES[0]}").split()
        )

    def _git(self, *arguments: object, given: str = "", at: Path | None = None, may_fail: bool = False) -> str:
        command = [self._program, "--git-dir", self._folder, "-c", "core.fsync=committed", *arguments]
        done = subprocess.run(
            list(map(str, command)), input=given.encode(), capture_output=True, env=_ENVIRONMENT, cwd=at or self._folder
        )
        if done.returncode and not may_fail:
            raise LoadError(f"git failed in {self._folder}: {done.stderr.decode(errors='replace').strip()}")
        return "" if done.returncode else done.stdout.decode(errors="replace")


def _exclusions() -> list[str]:
    return [f":(exclude,glob)**/{name}{rest}" for name in LEFT_OUT for rest in ("", "/**")]
