"""Loads the native kernels' shared library through ctypes, which releases the GIL for every call."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from importlib import resources
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import LoadError
from headrace.core.topology import ThreadGroup, group_threads

PATH = str(resources.files("headrace.ops.native") / "libheadrace.so")
MAX_ISA_VARIABLE = "HEADRACE_MAX_CPU_ISA"  # This environment variable names the fastest instruction set to use.
THREAD_SCRATCH_BYTES = 2 << 20  # This must equal the scratch size of each thread in the native thread pool.

# The timings of one native call, with a row for each kernel: [kernels, THREADS + number of threads].
KernelRecords = NDArray[np.int64]
# Its columns, as in native/library.h: the start and end in nanoseconds, the work that the kernel reported, and how long
# it waited for the disk. From THREADS on, there is a column with the busy time of each thread.
START, END, WORK, WAIT, THREADS = range(5)
KernelListener = Callable[[KernelRecords], None]

# What a simulated pool logs in one native call: [entries, 2]. Each entry is an event and its value, as in
# native/task_log.h: a kernel's opcode, a single-thread section's nanoseconds, a job's size, or a task's nanoseconds.
TaskLog = NDArray[np.int64]
KERNEL, SERIAL, FORK, TASK = range(4)


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(PATH)
    except OSError as error:
        raise LoadError(f"the native kernels did not load ({error}); reinstall, or use --backend torch") from error
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (library.headrace_instruction_set, ctypes.c_char_p, [ctypes.c_int]),
        (library.headrace_kernel, ctypes.c_char_p, [ctypes.c_int, ctypes.POINTER(ctypes.c_int64)]),
        (library.headrace_open, ctypes.c_void_p, [ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p]),
        (library.headrace_close, None, [ctypes.c_void_p]),
        (library.headrace_pin, ctypes.c_bool, [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_int]),
        (library.headrace_task_log, ctypes.POINTER(ctypes.c_int64), [ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64)]),
        (library.headrace_run, ctypes.c_bool, [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p]),
        (library.headrace_set_interrupt_flag, None, [ctypes.c_void_p, ctypes.c_void_p]),
        (library.headrace_read_rows, ctypes.c_int, [*[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2, ctypes.c_void_p]),
        (library.headrace_sleep, ctypes.c_int64, [ctypes.c_int64]),
    ]
    for function, result_type, argument_types in signatures:
        function.restype = result_type
        function.argtypes = argument_types
    return library


def instruction_sets() -> list[str]:
    """Returns the instruction sets that have kernels, that this CPU supports and that are allowed, fastest first."""
    listed = map(_load().headrace_instruction_set, count())  # Past the last one, the library returns a null pointer.
    names: list[str] = [name.decode() for name in takewhile(bool, listed)]
    fastest = os.environ.get(MAX_ISA_VARIABLE) or names[0]
    if fastest not in names:
        raise LoadError(f"{MAX_ISA_VARIABLE} is {fastest!r}, but this CPU can run only {', '.join(names)}")
    return names[names.index(fastest) :]


def native_sleep() -> Callable[[int], int]:
    """Returns a function that sleeps for some nanoseconds and returns the monotonic time at which it woke.

    That time is read before the thread asks for the GIL again, so the caller can tell how long it then waited.
    """
    return _load().headrace_sleep


def native_row_reader() -> Callable[[int, int, int, int, int], int]:
    """Returns `headrace_read_rows` of native/library.h. It takes addresses for its arrays."""
    return _load().headrace_read_rows


class Runtime:
    """A native thread pool, with the kernels of one instruction set."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._library = _load()
        self._instruction_set = instruction_set
        self._threads = threads
        self._listener: KernelListener | None = None
        self._interrupt_flag: NDArray[np.uint8] | None = None
        self.pending_error: BaseException | None = None  # What a kernel's call into Python raised in the current run.
        self._task_logs: list[TaskLog] | None = None
        self.thread_groups = group_threads(threads)
        self._handle = self._open(threads, self.thread_groups)
        finalizer = weakref.finalize(self, self._library.headrace_close, self._handle)
        finalizer.atexit = False  # When the interpreter exits, another thread may still be inside a step.

        # For each kernel's name, its opcode and the number of 64-bit words that its arguments take.
        self.kernels: dict[str, tuple[int, int]] = {}
        num_words = ctypes.c_int64()
        for opcode in count():
            name = self._library.headrace_kernel(opcode, num_words)
            if not name:
                break
            self.kernels[name.decode()] = opcode, num_words.value

    def run(self, address: int, num_words: int, num_kernels: int) -> None:
        """Runs the program at `address`: `num_kernels` calls, each an opcode followed by its arguments."""
        records = np.zeros((num_kernels, THREADS + self._threads), np.int64) if self._listener else None
        records_address = None if records is None else records.ctypes.data
        if not self._library.headrace_run(self._handle, address, num_words, records_address):
            # Only a signal handler's exception can strike a callback before it is ready to catch one.
            error = self.pending_error or KeyboardInterrupt()
            self.pending_error = None
            raise error
        if self._listener and records is not None:
            self._listener(records)
        if self._task_logs is not None:
            size = ctypes.c_int64()
            entries = self._library.headrace_task_log(self._handle, size)
            self._task_logs.append(np.ctypeslib.as_array(entries, (size.value // 2, 2)).copy())

    def set_interrupt_flag(self, flag: NDArray[np.uint8]) -> None:
        """While the array's first byte is not zero, programs skip every kernel but the collectives."""
        self._interrupt_flag = flag  # This keeps it alive.
        self._library.headrace_set_interrupt_flag(self._handle, flag.ctypes.data)

    @contextlib.contextmanager
    def listening(self, listener: KernelListener) -> Iterator[None]:
        """A hook for instruments: inside the `with` block, kernels are timed, and `listener` gets each run's times."""
        previous = self._listener
        self._listener = listener
        try:
            yield
        finally:
            self._listener = previous

    @contextlib.contextmanager
    def using_threads(self, threads: int) -> Iterator[None]:
        """A hook for instruments: inside the `with` block, programs run on a new thread pool of this size."""
        with self._using_pool(threads, group_threads(threads), None):
            yield

    @contextlib.contextmanager
    def simulating(self) -> Iterator[list[TaskLog]]:
        """A hook for instruments: inside the `with` block, work is divided as usual, but the caller runs every task.

        Each run adds its log to the list that this yields.
        """
        logs: list[TaskLog] = []
        with self._using_pool(self._threads, None, logs):
            yield logs

    @contextlib.contextmanager
    def _using_pool(self, threads: int, groups: list[ThreadGroup] | None, logs: list[TaskLog] | None) -> Iterator[None]:
        usual = self._handle, self._threads, self._task_logs
        self._handle = self._open(threads, groups)
        self._threads = threads
        self._task_logs = logs
        try:
            yield
        finally:
            self._library.headrace_close(self._handle)
            self._handle, self._threads, self._task_logs = usual

    def _open(self, threads: int, groups: list[ThreadGroup] | None) -> int:
        """Starts a thread pool. Without `groups`, it is a simulated one."""
        members = [(index, group) for index, group in enumerate(groups or []) for _ in range(group.threads)]
        places = np.array([(index, group.node) for index, group in members], np.int32)
        handle: int | None = self._library.headrace_open(
            self._instruction_set.encode(), threads, places.ctypes.data if groups else None
        )
        if not handle:
            raise LoadError(f"cannot start {threads} threads of {self._instruction_set} kernels on this machine")
        # Thread 0 is whichever calls `run`, and is never pinned. A thread that the system refuses to pin still works.
        for thread, (_, group) in enumerate(members):
            if thread and group.cpus:
                cpus = np.array(sorted(group.cpus), np.int32)
                self._library.headrace_pin(handle, thread, cpus.ctypes.data, len(cpus))
        return handle
