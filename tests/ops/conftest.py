import platform
import shutil

import pytest

from headrace.core.options import Options
from headrace.ops.backends import open_backend
from headrace.ops.native.library import instruction_sets
from headrace.ops.native.ops import NativeOps
from tests.ops import emulator

ARM_COMPILER = "aarch64-linux-gnu-g++"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        targets = [*instruction_sets(), "triton"] + (["qemu-neon"] if platform.machine() == "x86_64" else [])
        if metafunc.config.getoption("--sanitize"):  # threads do the same on every instruction set
            targets += [f"address,undefined on {name}" for name in instruction_sets()]
            targets.append(f"thread on {instruction_sets()[0]}")
        metafunc.parametrize("backend", targets, indirect=True, scope="session")


@pytest.fixture(scope="session")
def need(request):
    def check(*programs):
        if missing := [program for program in programs if not shutil.which(program)]:
            give_up = pytest.fail if request.config.getoption("--require-emulators") else pytest.skip
            give_up(f"needs {' and '.join(missing)}: see docs/development.md")

    return check


@pytest.fixture(scope="session")
def arm_emulator(need):
    need("qemu-aarch64", ARM_COMPILER, "cmake")
    program = emulator.build("aarch64", ARM_COMPILER, ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"])
    return lambda cpu: ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, program]


@pytest.fixture(scope="session")
def backend(request):
    """One instruction set's kernels, on an odd number of threads so that no work divides evenly; or Triton's."""
    if request.param in instruction_sets():
        yield NativeOps(3, request.param)
        return
    if request.param == "triton":
        pytest.importorskip("triton")
        yield open_backend(Options(backend="triton"))
        return
    if request.param == "qemu-neon":
        ops = emulator.EmulatedOps(request.getfixturevalue("arm_emulator")("neoverse-n1"), "neon", 3)
    else:
        sanitizers, instruction_set = request.param.split(" on ")
        flags = ["-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        program = emulator.build(sanitizers.replace(",", "-"), "c++", flags=flags)
        ops = emulator.EmulatedOps([program], instruction_set, 3)
    yield ops
    ops.close()
