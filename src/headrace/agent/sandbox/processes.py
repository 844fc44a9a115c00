"""Child processes for code that nobody has reviewed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from headrace.agent.change import RejectedError
from headrace.agent.sandbox import launcher
from headrace.core.system import available_memory

# Of the operator's environment, only these are passed on.
KEPT = ("PATH", "LANG", "LC_ALL", "CXX", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
HIDDEN = ("/run", "/tmp")  # with the home folder: where keys lie, and the sockets of agents and daemons
MOST_READ_BYTES = 64 << 20
LAST_WORDS = 1500  # characters


@dataclass(frozen=True)
class SandboxedProcess:
    folder: Path  # its home, and all that it can write
    process: "subprocess.Popen[bytes]"
    output: Path
    errors: Path

    def said(self, stream: Path) -> str:
        with stream.open("rb") as file:
            file.seek(max(0, stream.stat().st_size - MOST_READ_BYTES))
            return file.read().decode(errors="replace")

    @property
    def last_words(self) -> str:
        return self.said(self.errors).strip()[-LAST_WORDS:].removeprefix("error: ") or "it said nothing"

    @property
    def family(self) -> list[psutil.Process]:
        """The command first."""
        try:
            return psutil.Process(self.process.pid).children(recursive=True)
        except psutil.Error:
            return []

    def send(self, number: signal.Signals, to_all: bool = True) -> None:
        for process in self.family[: None if to_all else 1]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def end(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Whatever goes wrong because it was ended for being late is put down to that."""
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self.end()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if late.is_set():
                raise RejectedError(f"it took more than {seconds:.0f} s, and was stopped")


class Sandbox:
    def __init__(self, scratch: Path, readable: Sequence[Path], environment: Mapping[str, str]) -> None:
        self._scratch = scratch
        self.patience: Callable[[], float] = lambda: 60  # the seconds that a child may now take
        self._environment = {name: environment[name] for name in KEPT if name in environment}
        self.path = os.pathsep.join([sysconfig.get_path("scripts"), environment.get("PATH", os.defpath)])
        self._hidden = sorted({*HIDDEN, str(Path.home().resolve())} - {"/"})
        needed = [*readable, *map(Path, (sys.prefix, sys.base_prefix, *sys.path, *self.path.split(os.pathsep)))]
        places = {str(form) for path in needed if path.exists() for form in (path.absolute(), path.resolve())}
        self._readable = [path for path in places if any(path.startswith(f"{each}/") for each in self._hidden)]
        self.memory = available_memory() * 9 // 10
        self.is_isolated, self.why_not = True, ""
        try:
            self.run(["true"])
        except RejectedError as error:
            self.is_isolated, self.why_not = False, str(error).rpartition("\n")[2]

    @contextlib.contextmanager
    def start(
        self, command: Sequence[object], environment: Mapping[str, str] = {}, handles: Sequence[int] = ()
    ) -> Iterator[SandboxedProcess]:
        """It ends with the block, or with this process, however that ends."""
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as place:
            (home := Path(place, "home")).mkdir()
            terms = launcher.SandboxConfig(
                command=list(map(str, command)),
                memory=self.memory,
                isolated=self.is_isolated,
                hidden=self._hidden,
                readable=self._readable,
                writable=str(home),
            )
            own = dict(PATH=self.path, HOME=str(home), TMPDIR=str(home), HF_HUB_OFFLINE="1")
            own["OMP_WAIT_POLICY"] = "PASSIVE"  # servers load side by side, and spinning makes that four times slower
            output, errors = Path(place, "output"), Path(place, "errors")
            with output.open("wb") as out, errors.open("wb") as err:
                # A candidate's search path is for the command alone.
                terms["command"][:0] = ["env", *(f"{name}={value}" for name, value in environment.items())]
                process = subprocess.Popen(
                    [sys.executable, "-P", launcher.__file__, json.dumps(terms)],
                    stdin=subprocess.PIPE,
                    stdout=out,
                    stderr=err,
                    env=self._environment | own | {"PYTHONPATH": str(Path(psutil.__file__).parents[1])},
                    pass_fds=handles,
                    start_new_session=True,
                )
            with process:
                yield SandboxedProcess(home, process, output, errors)

    def run(self, command: Sequence[object], environment: Mapping[str, str] = {}, allowed: int = 0) -> str:
        """Returns its output. `allowed` is an exit status that is as good as 0."""
        with self.finished(command, environment, allowed) as child:
            return child.said(child.output)

    @contextlib.contextmanager
    def finished(
        self, command: Sequence[object], environment: Mapping[str, str] = {}, allowed: int = 0
    ) -> Iterator[SandboxedProcess]:
        seconds = self.patience()
        with self.start(command, environment) as child:
            with child.within(seconds):
                status = child.process.wait()
            if status not in (0, allowed):
                raise RejectedError(child.last_words)
            yield child
