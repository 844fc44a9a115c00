"""Builds and drives emulator.cpp, which runs the kernels in another process: under QEMU, or under a sanitizer."""

import fcntl
import subprocess
from array import array
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from headrace.ops.native.ops import NativeOps
from headrace.ops.native.program import EagerExecution, encode, workspace_bytes

ROOT = Path(__file__).resolve().parents[2]


def build(name, compiler, cmake_options=(), flags=()):
    """Builds the native library with the project's own CMakeLists.txt, in build/tests/NAME, and returns its path."""
    folder = ROOT / "build" / "tests" / name
    folder.mkdir(parents=True, exist_ok=True)
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={' '.join(flags)}", *cmake_options]
    # Each test process asks for the same library. The first builds it, and the others find it up to date.
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "libheadrace.so"


def link(library, out, compiler, flags=()):
    """Compiles the emulator against a native library, and returns its path, which is `out`."""
    source = Path(__file__).with_name("emulator.cpp")
    rpath = f"-Wl,-rpath,{Path(library).parent}"
    subprocess.run([compiler, *flags, "-I", ROOT / "native", source, library, rpath, "-o", out], check=True)
    return out


class Pointer(int):
    """An offset into a numbered region of memory. The emulator turns it into an address in its own copy."""

    def __new__(cls, region, offset):
        pointer = super().__new__(cls, offset)
        pointer.region = region
        return pointer


class RemoteExecution(EagerExecution):
    """Sends each kernel call to the emulator with the memory that it points into, and copies that memory back."""

    def __init__(self, runtime, command):
        super().__init__(runtime)
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, name, arguments):
        storages = {}
        arguments = [torch.from_numpy(a.view(np.uint8)) if isinstance(a, np.ndarray) else a for a in arguments]

        def address(tensor):
            storage = tensor.untyped_storage()
            storages.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
            return Pointer(1 + list(storages).index(storage.data_ptr()), tensor.storage_offset() * tensor.itemsize)

        size = workspace_bytes([(name, arguments)])
        workspace = SimpleNamespace(data_ptr=lambda: Pointer(0, 0), shape=[size])
        words = encode(self.runtime, (name, arguments), address, workspace)
        for values in (words, [getattr(word, "region", -1) for word in words], [size, *map(len, storages.values())]):
            self.process.stdin.write(array("q", [len(values), *values]))
        for memory in storages.values():
            self.process.stdin.write(memory.data)
        self.process.stdin.flush()
        for memory in storages.values():
            assert self.process.stdout.readinto(memory.data) == len(memory), f"the emulator died in {name}"


class EmulatedOps(NativeOps):
    """The native ops, with their kernels run by an emulator that `command` starts."""

    def __init__(self, command, instruction_set, threads):
        super().__init__(threads, "portable")
        self._target = RemoteExecution(self.runtime, [*command, instruction_set, str(threads)])

    def allocate(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def close(self):
        self._target.process.communicate()
        assert self._target.process.returncode == 0
