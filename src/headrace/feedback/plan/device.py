"""What one rank runs on: a profile from a file, or a share of this machine. docs/planning.md has the format."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from headrace.core.costs import Machine
from headrace.core.files import read_toml, validate_file_contents
from headrace.core.options import MAX_RANKS, Options, Size
from headrace.core.system import available_memory, usable_threads
from headrace.feedback.dummy_inputs import Arena, cold_arena_bytes
from headrace.feedback.machine import measure_machine
from headrace.ops.backends import open_backend

Share = Annotated[float, Field(gt=0, le=1)]
Rate = Annotated[float, Field(ge=1e-3, le=1e6)]


class DeviceProfile(BaseModel):
    """Bandwidths are bytes a second, one way."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: Literal[1] = 1
    name: str = "the profile's device"
    memory: Size
    bandwidth: Size
    int8_tops: Rate
    bfloat16_tflops: Rate | None = None  # half of INT8's
    float32_tflops: Rate | None = None  # an eighth of INT8's
    per_node: Annotated[int, Field(ge=1, le=MAX_RANKS)] = 8  # a worker's ranks are on one node
    link_bandwidth: Size = 100_000_000_000  # to the node's other devices
    network_bandwidth: Size = 25_000_000_000  # from a worker to another
    link_microseconds: NonNegativeFloat = 10  # for any collective
    launch_microseconds: NonNegativeFloat = 3  # for any kernel
    compute_efficiency: Share = 0.6  # this and the next: of the peak, that kernels reach
    memory_efficiency: Share = 0.8
    price_per_hour: PositiveFloat | None = None

    @property
    def machine(self) -> Machine:
        """With the rates that kernels reach."""
        peaks = dict(int8=self.int8_tops, bfloat16=self.bfloat16_tflops or self.int8_tops / 2)
        peaks |= dict(float32=self.float32_tflops or self.int8_tops / 8)
        bandwidth = self.bandwidth * self.memory_efficiency
        return Machine(
            bandwidth, bandwidth, {name: 1e12 * self.compute_efficiency * peak for name, peak in peaks.items()}
        )

    @staticmethod
    def read(path: Path) -> "DeviceProfile":
        return validate_file_contents(DeviceProfile, read_toml(path), path)

    @staticmethod
    def here(options: Options) -> "DeviceProfile":
        """`--threads` of this machine's cores, with their share of its memory. Its ops are timed as they are needed."""
        ops, threads = open_backend(options, 0), options.threads or usable_threads()
        size = cold_arena_bytes() // 4096 * 4096
        rates = measure_machine(ops, [Arena(size).take(size).to(ops.device)])
        peaks = {name: peak / 1e12 for name, peak in rates.operations_per_second.items()}
        bandwidth, per_node = round(rates.memory_bytes_per_second), min(MAX_RANKS, max(1, usable_threads() // threads))
        return DeviceProfile(
            name=f"{threads} of this machine's {usable_threads()} cores",
            memory=options.memory or available_memory() // per_node,
            bandwidth=bandwidth,
            int8_tops=peaks["int8"],
            bfloat16_tflops=peaks["bfloat16"],
            float32_tflops=peaks["float32"],
            per_node=per_node,
            # Through shared memory, bytes are copied in and out; over loopback, they are also summed and staged.
            link_bandwidth=bandwidth // 4,
            network_bandwidth=bandwidth // 8,
        )
