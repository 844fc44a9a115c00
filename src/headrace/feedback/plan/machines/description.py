"""The file that describes someone's machines and their network. docs/planning.md has the format."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from headrace.core.files import read_toml, validate_file_contents
from headrace.core.sizes import parse_size
from headrace.feedback.plan.device import MAX_CORES, TeraOps

MAX_MACHINES = 16
# The kernel and the system's services take this much of a machine's memory, and this fraction of it besides.
SYSTEM_BYTES = 1_000_000_000
SYSTEM_FRACTION = 0.03
GPU_DRIVER_BYTES = 700_000_000  # A CUDA context takes this much of a GPU's memory.
GPU_OPERATIONS_PER_BYTE = 250  # A recent GPU's INT8 peak is about this many times its bandwidth.

InstructionSet = Literal["avx512_amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "neon_i8mm", "neon"]

_QUANTITY = re.compile(r"(?P<number>[0-9]{1,6}(?:\.[0-9]{1,6})?) *(?P<prefix>[kKmMgGtT])(?P<binary>[iI]?)(?P<unit>.*)")
_BITS = re.compile(r"(?i:bits?)|bps|bE")
_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def _parse_memory(value: Any, is_as_sold: bool) -> int:
    """Memory is sold in binary units under decimal names: a module of "32GB" has 32 GiB."""
    match = _QUANTITY.fullmatch(value.strip()) if isinstance(value, str) else None
    if not match or match["unit"] not in ("", "B", "b"):
        raise ValueError(f'give a size with its unit, such as "96GB", not {value!r}')
    return parse_size(match["number"] + match["prefix"] + ("i" if is_as_sold else match["binary"]))


def _parse_bandwidth(value: Any, example: str, may_be_bits: bool) -> int:
    """Returns bytes a second. Networks are sold in bits, so a unit that could mean either is refused."""
    match = _QUANTITY.fullmatch(value.strip()) if isinstance(value, str) else None
    if match:
        unit = re.sub(r" */ *s(ec)?$", "", match["unit"])
        count = parse_size(match["number"] + match["prefix"] + match["binary"])
        if unit in ("B", "Bps"):
            return count
        if may_be_bits and (_BITS.fullmatch(unit) or (unit == "b" and match["prefix"].isupper())):
            return count // 8
    raise ValueError(f"give a bandwidth with its unit, such as {example}, not {value!r}")


_Positive = Annotated[int, Field(gt=0)]
InstalledMemory = Annotated[_Positive, BeforeValidator(partial(_parse_memory, is_as_sold=True))]
FreeMemory = Annotated[_Positive, BeforeValidator(partial(_parse_memory, is_as_sold=False))]
Bandwidth = Annotated[_Positive, BeforeValidator(partial(_parse_bandwidth, example='"80GB/s"', may_be_bits=False))]
LinkBandwidth = Annotated[
    _Positive, BeforeValidator(partial(_parse_bandwidth, example='"10Gbit/s" or "7GB/s"', may_be_bits=True))
]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)


class _WithMemory(_Section):
    memory: InstalledMemory
    free_memory: FreeMemory | None = None

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        if self.free_memory and self.free_memory > self.memory:
            raise ValueError("free_memory is more than memory")
        return self


class Gpu(_WithMemory):
    bandwidth: Bandwidth = 500_000_000_000
    int8_tops: TeraOps | None = None
    link_bandwidth: LinkBandwidth = 12_000_000_000  # Of copies from ordinary memory, over PCIe.

    @property
    def free_bytes(self) -> int:
        return self.free_memory or self.memory - min(GPU_DRIVER_BYTES, self.memory // 4)

    @property
    def peak_int8_tops(self) -> float:
        return self.int8_tops or GPU_OPERATIONS_PER_BYTE * self.bandwidth / 1e12


class OwnedMachine(_WithMemory):
    name: Annotated[str, Field(min_length=1, max_length=64, pattern=r"^[^\x00-\x1f\x7f]+$")] = "this machine"
    address: str | None = None  # Where the other machines reach it, if not at its name.
    cores: Annotated[int, Field(ge=1, le=MAX_CORES)] = 8
    instruction_set: InstructionSet | None = None
    int8_tops: TeraOps | None = None
    memory_bandwidth: Bandwidth = 60_000_000_000
    disk_bandwidth: LinkBandwidth = 3_000_000_000
    gpu: Gpu | None = None

    @property
    def host(self) -> str:
        return self.address or self.name

    @property
    def free_bytes(self) -> int:
        system_bytes = min(SYSTEM_BYTES, self.memory // 4) + int(SYSTEM_FRACTION * self.memory)
        return self.free_memory or self.memory - system_bytes

    @property
    def hardware(self) -> str:
        """It is equal for machines that differ only in their names and addresses."""
        return self.model_dump_json(exclude={"name", "address"})


class Network(_Section):
    bandwidth: LinkBandwidth = 125_000_000
    latency_milliseconds: Annotated[float, Field(ge=0, le=10_000)] = 0.3  # One way.


class MachinesFile(_Section):
    version: Literal[1] = 1
    network: Network = Network()
    machines: Annotated[list[OwnedMachine], Field(min_length=1, max_length=MAX_MACHINES)]

    @staticmethod
    def read(path: Path) -> "MachinesFile":
        return validate_file_contents(MachinesFile, read_toml(path), path)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.machines) == 1:
            return self
        names = [machine.name for machine in self.machines]
        for machine in self.machines:
            if "name" not in machine.model_fields_set:
                raise ValueError("with several machines, each needs a name")
            if names.count(machine.name) > 1:
                raise ValueError(f"several machines have the name {machine.name!r}")
            if not _HOST.fullmatch(machine.host):
                raise ValueError(
                    f"the other machines cannot reach {machine.host!r}; give it an address that is a host name or an "
                    "IPv4 address, without a port"
                )
        return self
