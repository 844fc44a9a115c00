import functools
import platform
import shutil
import subprocess

import pytest

from headrace.core.options import Options
from headrace.core.state import Format
from headrace.ops.backends import open_backend
from headrace.ops.native.library import instruction_sets
from headrace.ops.native.ops import NativeOps
from tests.ops import emulator
from tests.support import give_up

ARM_COMPILER = "aarch64-linux-gnu-g++"
THREADS = 3  # It is odd, so that no work divides evenly.
# Some instruction sets differ from another only in their INT8 products, and are emulated only for these modules.
INT8_PRODUCT_TESTS = ("test_matrices", "test_integer_sums")
ARM_CPUS = {"neon": "neoverse-n1", "neon_i8mm": "max"}


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    available = instruction_sets()
    backends = [*available, "triton"]
    if platform.machine() == "x86_64":
        backends.append("qemu-neon")
        if metafunc.module.__name__.endswith(INT8_PRODUCT_TESTS):
            backends += ["qemu-neon_i8mm", "amx-model"]
    if metafunc.config.getoption("--sanitize"):
        backends += [f"address,undefined on {name}" for name in available]
    else:
        backends.append(f"address on {available[0]}")
    # Threads behave the same on every instruction set, so one is always enough for the thread sanitizer.
    backends.append(f"thread on {available[0]}")
    metafunc.parametrize("backend", backends, indirect=True, scope="session")


def pytest_collection_modifyitems(config, items):
    """Leaves out the cases of slow back ends that add only a combination of things that other cases cover."""

    def is_wanted(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        backend = str(params.get("backend"))
        if backend.startswith("thread on") and not config.getoption("--sanitize"):
            # Work is divided alike in every format.
            return params.get("format", params.get("storage", Format.INT8)) is Format.INT8
        marker = item.get_closest_marker("emulated_formats")
        if marker and backend.startswith(("qemu-", "triton")) and not config.getoption("--thorough"):
            return params["format"] in marker.args
        return True

    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session")
def need(request):
    def check(*programs):
        missing = [program for program in programs if not shutil.which(program)]
        if missing:
            give_up(request.config, " and ".join(missing))

    return check


@pytest.fixture(scope="session")
def arm_emulator(need, tmp_path_factory):
    """A function from the name of an Arm CPU to the command that runs the emulator on it under QEMU."""
    need("qemu-aarch64", ARM_COMPILER, "cmake")
    # NEON is compiled as users get it. The other two have little code that it or x86's portable build lacks.
    options = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DUNOPTIMIZED=neon_i8mm;portable"]
    library = emulator.build("aarch64", ARM_COMPILER, options)
    program = emulator.link(library, tmp_path_factory.mktemp("aarch64") / "emulator", ARM_COMPILER)
    return lambda cpu: ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, program]


@pytest.fixture(scope="session")
def sanitized_emulator(request, need, tmp_path_factory):
    """A function that builds one instruction set's kernels with some sanitizers, and returns the emulator's command."""
    need("c++", "cmake")

    @functools.cache
    def build(sanitizers, instruction_set):
        flags = ["-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        program = tmp_path_factory.mktemp("sanitized") / "emulator"
        trial = subprocess.run(["c++", *flags, "-x", "c++", "-", "-o", program], input=b"int main() {}", check=False)
        if trial.returncode:
            give_up(request.config, f"the compiler's library for -fsanitize={sanitizers}")
        name = f"{sanitizers.replace(',', '-')}-{instruction_set}"
        # With the address sanitizer, -Og compiles four times as fast as -O1. With -O0, attention would take minutes.
        level = "-Og" if "address" in sanitizers else "-O1"
        library = emulator.build(
            name, "c++", [f"-DONLY={instruction_set}", f"-DCMAKE_CXX_FLAGS_RELEASE={level}"], flags
        )
        # Stopping at the first data race fails the test that caused it.
        return ["env", "TSAN_OPTIONS=halt_on_error=1", emulator.link(library, program, "c++", flags)]

    return build


@pytest.fixture(scope="session")
def amx_emulator(need, tmp_path_factory):
    """The command and instruction set of a VNNI build that also has the AMX kernel, on a software model of AMX."""
    need("c++", "cmake")
    instruction_set = next((name for name in instruction_sets() if name.endswith("_vnni")), None)
    if not instruction_set:
        pytest.skip("the AMX kernel leaves small products to VNNI, which this CPU lacks")
    flags = ["-include", str(emulator.ROOT / "tests" / "ops" / "amx_model.h")]
    options = [f"-DONLY={instruction_set}", f"-DUNOPTIMIZED={instruction_set}"]
    library = emulator.build(f"amx-model-{instruction_set}", "c++", options, flags)
    return [emulator.link(library, tmp_path_factory.mktemp("amx") / "emulator", "c++")], instruction_set


@pytest.fixture(scope="session")
def backend(request):
    """The ops of one back end: native kernels for one instruction set, perhaps emulated or sanitized, or Triton's."""
    if request.param in instruction_sets():
        yield NativeOps(THREADS, request.param)
        return
    if request.param == "triton":
        pytest.importorskip("triton")
        yield open_backend(Options(backend="triton"))
        return
    if request.param.startswith("qemu-"):
        instruction_set = request.param.removeprefix("qemu-")
        command = request.getfixturevalue("arm_emulator")(ARM_CPUS[instruction_set])
    elif request.param == "amx-model":
        command, instruction_set = request.getfixturevalue("amx_emulator")
    else:
        sanitizers, instruction_set = request.param.split(" on ")
        command = request.getfixturevalue("sanitized_emulator")(sanitizers, instruction_set)
    ops = emulator.EmulatedOps(command, instruction_set, THREADS)
    yield ops
    ops.close()
