"""Tries the sensible ways to serve a model on someone's machines, and ranks them by the time that a request takes."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import partial

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.feedback.plan.machines.arrangement import Arrangement, ProcessSizes, arrange
from headrace.feedback.plan.machines.description import MachinesFile, OwnedMachine
from headrace.feedback.plan.machines.sizing import ModelSizer
from headrace.feedback.plan.machines.speeds import PlannedRequest, SpeedEstimator, Speeds
from headrace.feedback.plan.timings import MeasuredOps
from headrace.weights.folder import ModelFolder

log = logging.getLogger(__name__)

# A choice must be this many times as fast to be worth each further machine, w4a8's errors, or the loss of MTP drafts.
MIN_GAIN = 1.1
MIN_W4A8_GAIN_OVER_RESIDENT = 2.0  # This applies to w4a8 instead if some choice holds all of w8a8 in memory.
NEARLY_FITS_FRACTION = 0.2  # If less of the experts is uncached, the model is also tried without its MTP layer.
GGUF_ON_GPU = "a GPU has no fast kernel for a GGUF file's types; give --quantization none, or the original checkpoint"


@dataclass(frozen=True)
class Choice:
    arrangement: Arrangement
    speeds: Speeds
    weight_format: str  # The value of --quantization, or "GGUF" if a GGUF file's weights stay as they are stored.
    drops_mtp_layer: bool


@dataclass
class SearchResult:
    choices: list[Choice] = field(default_factory=list)  # The best is first.
    refusals: dict[str, str] = field(default_factory=dict)  # Why each of the others cannot run, by its description.
    last_refusal: str = ""  # The description of the likeliest of those, with the most machines and the least weights.


def describe_machines(machines: Sequence[OwnedMachine], is_on_gpu: bool) -> str:
    names = " + ".join(machine.name for machine in machines)
    return f"{names} (GPU)" if is_on_gpu else names


def search(
    folder: ModelFolder,
    options: Options,
    fixed_options: Set[str],
    owned: MachinesFile,
    request: PlannedRequest,
    processes: ProcessSizes,
    seconds_of: Callable[[Speeds], float],
    local_ops: MeasuredOps | None = None,
) -> SearchResult:
    """The options named in `fixed_options` are not varied. `seconds_of` gives the time that is to be least.

    With `local_ops`, the only machine is this one. Its free memory changes from minute to minute, so the choices
    leave --memory to `serve`.
    """
    arrange_on = partial(arrange, processes=processes, sets_memory=local_ops is None)
    devices = _device_options(options, fixed_options, owned)
    num_stages = options.pipeline_parallel_size if "pipeline_parallel_size" in fixed_options else None
    quantizations = [options.quantization]
    if "quantization" not in fixed_options and options.quantization != "w4a8" and not folder.gguf:
        quantizations.append("w4a8")

    result = SearchResult()
    for quantization in quantizations:
        with_format = options.model_copy(update=dict(quantization=quantization))
        sizer = ModelSizer(folder, with_format)
        sizer_without_mtp = ModelSizer(folder, with_format.model_copy(update=dict(speculate="lookup")))
        weight_format = "GGUF" if folder.gguf and quantization != "none" else quantization

        for changes in devices:
            is_on_gpu = "device" in changes
            for machines in _machine_groups(owned.machines, is_on_gpu, num_stages):
                description = f"{describe_machines(machines, is_on_gpu)} with {weight_format} weights"
                log.info("Trying %s", description)
                try:
                    if is_on_gpu and weight_format == "GGUF":
                        raise LoadError(GGUF_ON_GPU)
                    arrangement = arrange_on(sizer, with_format.model_copy(update=changes), machines)
                    _require_context(arrangement, request)
                except LoadError as error:
                    result.refusals[description] = str(error)
                    if changes is devices[0]:
                        result.last_refusal = description
                    continue
                found = [(sizer, arrangement)]
                if "speculate" not in fixed_options and _nearly_fits(arrangement, sizer):
                    with contextlib.suppress(LoadError):
                        lighter_options = sizer_without_mtp.options.model_copy(update=changes)
                        lighter = arrange_on(sizer_without_mtp, lighter_options, machines)
                        _require_context(lighter, request)
                        if not lighter.is_streaming:
                            found.append((sizer_without_mtp, lighter))
                for its_sizer, each in found:
                    speeds = SpeedEstimator(its_sizer.outline, each, owned.network, local_ops).estimate(request)
                    result.choices.append(Choice(each, speeds, weight_format, its_sizer is sizer_without_mtp))

    _rank(result.choices, options, seconds_of)
    return result


def _nearly_fits(arrangement: Arrangement, sizer: ModelSizer) -> bool:
    """Returns whether leaving out the MTP layer might bring every expert into memory."""
    has_mtp_layer = sizer.outline.model.draft is not None
    return has_mtp_layer and arrangement.is_streaming and arrangement.uncached_fraction < NEARLY_FITS_FRACTION


def _rank(choices: list[Choice], options: Options, seconds_of: Callable[[Speeds], float]) -> None:
    as_asked = [each for each in choices if each.arrangement.options.quantization == options.quantization]
    is_resident_as_asked = any(not each.arrangement.is_streaming for each in as_asked)

    def weighted_seconds(choice: Choice) -> float:
        seconds = seconds_of(choice.speeds) * MIN_GAIN ** (len(choice.arrangement.stages) - 1)
        if choice.drops_mtp_layer:
            seconds *= MIN_GAIN
        if choice.arrangement.options.quantization != options.quantization:
            seconds *= MIN_W4A8_GAIN_OVER_RESIDENT if is_resident_as_asked else MIN_GAIN
        return seconds

    choices.sort(key=weighted_seconds)


def _device_options(options: Options, fixed_options: Set[str], owned: MachinesFile) -> list[dict[str, str]]:
    """Returns the changes to the options for the CPU and for a GPU, unless the flags or the machines rule one out."""
    is_cuda = options.device.partition(":")[0] == "cuda"
    if not is_cuda and options.device != "cpu":
        raise LoadError(f"--machines plans for --device cpu and cuda, not {options.device}")
    if options.backend not in ("auto", "native", "torch", "triton"):
        raise LoadError(f"--machines knows nothing of the speed of the back end {options.backend}")
    needs_gpu = is_cuda or options.backend in ("torch", "triton") or options.host_memory is not None
    needs_cpu = options.backend == "native" or ("device" in fixed_options and not is_cuda)
    if needs_cpu and needs_gpu:
        raise LoadError(
            "--machines plans for the native back end on a CPU, and for triton, torch and --host-memory on a GPU"
        )
    num_gpus = sum(1 for machine in owned.machines if machine.gpu)
    if needs_gpu and num_gpus < options.pipeline_parallel_size:
        raise LoadError(
            f"these flags need a GPU in {options.pipeline_parallel_size} of the machines, and {num_gpus} have one"
        )
    on_gpu = dict(
        device=options.device if is_cuda else "cuda",
        backend="triton" if options.backend == "auto" else options.backend,
    )
    if needs_gpu:
        return [on_gpu]
    return [{}] if needs_cpu else [{}, on_gpu]


def _machine_groups(
    machines: Sequence[OwnedMachine], is_on_gpu: bool, num_stages: int | None
) -> Iterator[list[OwnedMachine]]:
    """Yields each machine alone, and then for each number of stages the largest machines and the fastest ones.

    A group is left out if an earlier one has the same hardware.
    """
    if is_on_gpu:
        machines = [machine for machine in machines if machine.gpu]
    # Arm and x86 machines cannot be stages of one pipeline, so each kind is also tried by itself.
    on_arm = [machine for machine in machines if (machine.instruction_set or "").startswith("neon")]
    on_x86 = [machine for machine in machines if machine not in on_arm]
    pools = [machines] if is_on_gpu else [machines, on_x86, on_arm]

    def size_and_speed(machine: OwnedMachine) -> tuple[int, int]:
        if is_on_gpu and machine.gpu:
            return machine.gpu.memory, machine.gpu.bandwidth
        return machine.free_bytes, machine.memory_bandwidth

    groups = [[machine] for machine in machines]
    for count in range(2, len(machines) + 1):
        for pool in pools:
            largest = sorted(pool, key=size_and_speed, reverse=True)
            fastest = sorted(pool, key=lambda machine: size_and_speed(machine)[::-1], reverse=True)
            groups += [[machine for machine in pool if machine in order[:count]] for order in (largest, fastest)]
    seen: set[tuple[str, ...]] = {()}
    for group in groups:
        hardware = tuple(sorted(machine.hardware for machine in group))
        if hardware not in seen and num_stages in (None, len(group)):
            seen.add(hardware)
            yield group


def _require_context(arrangement: Arrangement, request: PlannedRequest) -> None:
    length = request.prompt_tokens + request.output_tokens
    if arrangement.max_model_len < length:
        raise LoadError(
            f"there is memory for a context of only {arrangement.max_model_len:,} tokens, and the request has "
            f"{length:,}; --input-len and --output-len change the request"
        )
