"""The shared library, through ctypes, which lets go of the GIL for every call."""

import ctypes
import weakref
from importlib import resources
from itertools import count, takewhile
from typing import Any

from headrace.core.errors import LoadError

THREAD_SCRATCH_BYTES = 2 << 20  # as in native/pool.h


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(resources.files("headrace.ops.native") / "libheadrace.so"))
    except OSError as error:
        raise LoadError(f"the native kernels did not load ({error}); reinstall, or use --backend torch") from error
    text, pointer, number, size = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (library.headrace_instruction_set, text, [number]),
        (library.headrace_kernel, text, [number, ctypes.POINTER(size)]),
        (library.headrace_open, pointer, [text, number]),
        (library.headrace_close, None, [pointer]),
        (library.headrace_run, None, [pointer, pointer, size]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return library


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return [name.decode() for name in takewhile(bool, map(_load().headrace_instruction_set, count()))]


class Runtime:
    """A thread pool, and one instruction set's kernels."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._library = _load()
        self._handle = self._library.headrace_open(instruction_set.encode(), threads)
        if not self._handle:
            raise LoadError(f"cannot start {threads} threads of {instruction_set} kernels on this machine")
        # Not at exit: another thread may still be inside a step then.
        weakref.finalize(self, self._library.headrace_close, self._handle).atexit = False

        self.kernels: dict[str, tuple[int, int]] = {}  # opcode, and words of arguments
        words = ctypes.c_int64()
        while name := self._library.headrace_kernel(len(self.kernels), words):
            self.kernels[name.decode()] = len(self.kernels), words.value

    def run(self, address: int, words: int) -> None:
        self._library.headrace_run(self._handle, address, words)
