"""Chooses an instruction set with which several machines give the same bits, and estimates a CPU's INT8 peak."""

from collections.abc import Sequence

from headrace.core.errors import LoadError
from headrace.feedback.plan.machines.description import InstructionSet, OwnedMachine
from headrace.ops.native.ops import SAME_BITS_AS

# The default is a little under the least that docs/performance.md measures for a core with AVX-512 VNNI. The others are
# assumptions, from the width of each set's products.
DEFAULT_TOPS_PER_CORE = 0.4
TOPS_PER_CORE: dict[InstructionSet | None, float] = {
    "avx512_amx": 0.8,
    "avx2_vnni": 0.3,
    "neon_i8mm": 0.3,
    "avx512": 0.2,
    "avx2": 0.2,
    "neon": 0.2,
}


def common_instruction_set(machines: Sequence[OwnedMachine]) -> InstructionSet | None:
    """Returns the best set that they all have, or None if those that are known give the same bits as they are."""
    known = {machine.instruction_set for machine in machines if machine.instruction_set}
    if len({SAME_BITS_AS.get(name, name) for name in known}) <= 1:
        return None
    if any(name.startswith("neon") for name in known):
        raise LoadError("Arm and x86 machines give different bits, so they cannot be stages of one pipeline")
    if any(name.startswith("avx2") for name in known):
        return "avx2"
    return "avx512" if "avx512" in known else "avx512_vnni"


def peak_int8_tops(machine: OwnedMachine, threads: int, limit: InstructionSet | None) -> float:
    """Returns the peak of so many threads, with the machine's own instruction set or with the older one `limit`."""
    own_per_core = TOPS_PER_CORE.get(machine.instruction_set, DEFAULT_TOPS_PER_CORE)
    limited_per_core = TOPS_PER_CORE.get(limit or machine.instruction_set, DEFAULT_TOPS_PER_CORE)
    peak = machine.int8_tops or own_per_core * machine.cores
    return peak * min(1, threads / machine.cores) * limited_per_core / own_per_core
