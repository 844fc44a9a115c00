"""The shared library, through ctypes, which lets go of the GIL for every call."""

import ctypes
import weakref
from collections.abc import Callable
from importlib import resources
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import LoadError

PATH = str(resources.files("headrace.ops.native") / "libheadrace.so")
THREAD_SCRATCH_BYTES = 2 << 20  # as in native/pool.h
# The columns of a kernel's record, as in native/library.h. From THREADS on, there is one for each thread.
START, END, WORK, THREADS = range(4)
KernelRecords = NDArray[np.int64]


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(PATH)
    except OSError as error:
        raise LoadError(f"the native kernels did not load ({error}); reinstall, or use --backend torch") from error
    text, pointer, number, size = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (library.headrace_instruction_set, text, [number]),
        (library.headrace_kernel, text, [number, ctypes.POINTER(size)]),
        (library.headrace_open, pointer, [text, number]),
        (library.headrace_close, None, [pointer]),
        (library.headrace_run, None, [pointer, pointer, size, pointer]),
        (library.headrace_sleep, size, [size]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return library


def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return [name.decode() for name in takewhile(bool, map(_load().headrace_instruction_set, count()))]


def native_sleep() -> Callable[[int], int]:
    """Sleeps for some nanoseconds, and returns the time at which it woke: before it had to wait for the GIL."""
    return _load().headrace_sleep


class Runtime:
    """A thread pool, and one instruction set's kernels."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._library, self._threads = _load(), threads
        self.listener: Callable[[KernelRecords], None] | None = None  # if there is one, kernels are timed for it
        self._handle = self._library.headrace_open(instruction_set.encode(), threads)
        if not self._handle:
            raise LoadError(f"cannot start {threads} threads of {instruction_set} kernels on this machine")
        # Not at exit: another thread may still be inside a step then.
        weakref.finalize(self, self._library.headrace_close, self._handle).atexit = False

        self.kernels: dict[str, tuple[int, int]] = {}  # opcode, and words of arguments
        words = ctypes.c_int64()
        while name := self._library.headrace_kernel(len(self.kernels), words):
            self.kernels[name.decode()] = len(self.kernels), words.value

    def run(self, address: int, words: int, kernels: int) -> None:
        if not self.listener:
            self._library.headrace_run(self._handle, address, words, None)
            return
        records = np.zeros((kernels, THREADS + self._threads), np.int64)
        self._library.headrace_run(self._handle, address, words, records.ctypes.data)
        self.listener(records)
