"""Works out what `serve` would do on some machines: its flags, each stage's layers, and each stage's placement."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.cluster.resources import NodeSize, plan_stage_resources
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.core.stage import WHOLE_MODEL, PipelineStage
from headrace.core.state import StateLayout
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.machines.description import InstructionSet, OwnedMachine
from headrace.feedback.plan.machines.instruction_sets import common_instruction_set, peak_int8_tops
from headrace.feedback.plan.machines.sizing import ModelSizer
from headrace.pipeline.partition import StageCapacity
from headrace.service.memory_budget import DEFAULT_MEMORY_UTILIZATION, ENCODER_FRACTION, HostBudget, MemoryBudget
from headrace.service.placement import Placement, size_encoder_cache
from headrace.service.stage_sizes import agree_on_placements, check_num_stages, divide_layers
from headrace.service.stage_worker import PROBE_ROWS
from headrace.service.starting import staging_bytes
from headrace.weights.stores import CountingStore

CPU_MEMORY_UTILIZATION = 0.95  # The command gives the model this fraction of a CPU's free memory.


@dataclass(frozen=True)
class ProcessSizes:
    """The memory that processes hold apart from the model."""

    server_bytes: int  # Python, the libraries, the HTTP server and the tokenizer.
    stage_bytes: int  # Python and the libraries.
    ray_bytes: int = 500_000_000  # Ray's own processes on each node.


@dataclass(frozen=True)
class _Node:
    """What one machine gives the process that runs its layers."""

    machine: OwnedMachine
    threads: int
    free_bytes: int  # Of the CPU's memory.
    runtime_bytes: int
    cpu: DeviceProfile


@dataclass(frozen=True)
class PlacedStage:
    machine: OwnedMachine
    cpu: DeviceProfile
    layers: range
    placement: Placement
    layout: StateLayout
    memory_bytes: int  # Its --memory, or what that defaults to.
    host_memory_bytes: int | None  # Likewise its --host-memory. It is None unless the stage is on a GPU.


@dataclass(frozen=True)
class Arrangement:
    """One way to serve a model. `serve` runs on the first stage's machine."""

    options: Options
    stages: list[PlacedStage]
    instruction_set: InstructionSet | None  # What the machines must be limited to, so that they give the same bits.

    @property
    def is_on_gpu(self) -> bool:
        return self.options.device != "cpu"

    @property
    def is_streaming(self) -> bool:
        return any(stage.placement.num_expert_slots is not None for stage in self.stages)

    @property
    def uncached_fraction(self) -> float:
        """The fraction of all routed experts that is in no memory. The model must have some."""
        placements = [stage.placement for stage in self.stages]
        uncached = sum((1 - each.cached_fraction) * each.streamable_weights.routed_expert_bytes for each in placements)
        return uncached / sum(each.weights.routed_expert_bytes for each in placements)

    @property
    def max_model_len(self) -> int:
        return self.stages[0].placement.max_model_len


def arrange(
    sizer: ModelSizer,
    options: Options,
    machines: Sequence[OwnedMachine],
    processes: ProcessSizes,
    sets_memory: bool = True,
) -> Arrangement:
    """Gives each machine one stage. It raises LoadError, as `serve` would, if the model does not fit.

    Without `sets_memory`, a --memory or --host-memory that the user has not given is left to its default.
    """
    options = options.model_copy(update=dict(pipeline_parallel_size=len(machines)))
    num_layers = sizer.config.num_hidden_layers
    instruction_set = common_instruction_set(machines) if options.device == "cpu" else None
    if len(machines) == 1:
        (machine,) = machines
        threads = options.threads or machine.cores
        nodes = [_Node(machine, threads, machine.free_bytes, processes.server_bytes, cpu_profile(machine, threads))]
    else:
        nodes = _pipeline_nodes(sizer, options, machines, processes, instruction_set)
    if sets_memory:
        options = _with_memory_flags(options, nodes)
    budgets = [_budgets(sizer, options, node) for node in nodes]

    stages = [WHOLE_MODEL]
    if len(nodes) > 1:
        stages = _divide(sizer, options, nodes, [budget for budget, _ in budgets])
    stage_options = [options.model_copy(update=dict(threads=node.threads)) for node in nodes]
    stage_sizers = [sizer.stage_sizer(*pair) for pair in zip(stage_options, stages, strict=True)]

    def propose(num_tokens: int | None) -> list[Placement]:
        changes = dict(max_num_batched_tokens=num_tokens or options.max_num_batched_tokens)
        placements = []
        for index, node in enumerate(nodes):
            try:
                placements.append(
                    stage_sizers[index].place(stage_options[index].model_copy(update=changes), *budgets[index])
                )
            except LoadError as error:
                raise LoadError(f"on {node.machine.name}, {error}" if len(nodes) > 1 else str(error)) from error
        return placements

    if len(nodes) == 1:
        placements = propose(None)
    else:
        max_image_tokens, _ = _size_driver(sizer, options, nodes[0].machine)
        placements = agree_on_placements(propose, max_image_tokens)
    if not any(placement.host for placement in placements):
        options = options.model_copy(update=dict(host_memory=sizer.options.host_memory))

    placed = [
        PlacedStage(
            machine=node.machine,
            cpu=node.cpu,
            layers=stages[index].layers(num_layers),
            placement=placements[index],
            layout=stage_sizers[index].layout,
            memory_bytes=budget.total,
            host_memory_bytes=host_budget.total if host_budget else None,
        )
        for index, (node, (budget, host_budget)) in enumerate(zip(nodes, budgets, strict=True))
    ]
    return Arrangement(options, placed, instruction_set)


def gpu_profile(machine: OwnedMachine) -> DeviceProfile:
    assert machine.gpu
    gpu = machine.gpu
    return DeviceProfile(memory=gpu.memory, bandwidth=gpu.bandwidth, int8_tops=gpu.peak_int8_tops, per_node=1)


def cpu_profile(machine: OwnedMachine, threads: int, limit: InstructionSet | None = None) -> DeviceProfile:
    profile = DeviceProfile(memory=machine.memory, bandwidth=machine.memory_bandwidth, int8_tops=1, per_node=1)
    return profile.model_copy(update=dict(int8_tops=peak_int8_tops(machine, threads, limit)))


def _pipeline_nodes(
    sizer: ModelSizer,
    options: Options,
    machines: Sequence[OwnedMachine],
    processes: ProcessSizes,
    instruction_set: InstructionSet | None,
) -> list[_Node]:
    """Returns the machines in the order of their stages. The one with the most memory also runs the driver."""
    head = max(machines, key=lambda machine: machine.free_bytes)
    # Ray's names for its nodes are random. These keep machines of equal memory in the file's order.
    by_name = {f"{index:02}": machine for index, machine in enumerate(machines)}
    sizes = {}
    for name, machine in by_name.items():
        free_bytes = machine.free_bytes - processes.ray_bytes - (processes.server_bytes if machine is head else 0)
        sizes[name] = NodeSize(machine.cores, machine.cores, max(0, free_bytes), gpus=1 if machine.gpu else 0)
    head_name = next(name for name, machine in by_name.items() if machine is head)
    _, driver_bytes = _size_driver(sizer, options, head)
    nodes = []
    for name, resources in plan_stage_resources(sizes, options, head_name, driver_bytes):
        cpu = cpu_profile(by_name[name], resources.threads, instruction_set)
        nodes.append(_Node(by_name[name], resources.threads, resources.memory_bytes, processes.stage_bytes, cpu))
    return nodes


def _size_driver(sizer: ModelSizer, options: Options, head: OwnedMachine) -> tuple[int, int]:
    """Returns the tokens of the driver's encoder cache, and the bytes that the driver takes beside its process's."""
    loader = sizer.driver_loader(options.threads or head.cores)
    config = loader.architecture.config
    share_bytes = min(head.free_bytes, options.memory or head.free_bytes // options.pipeline_parallel_size)
    budget = MemoryBudget(
        options.model_copy(update=dict(memory=None)), config.max_position_embeddings, share_bytes, 0, False
    )
    counter = CountingStore(loader.weight_store())
    tower = loader.build_vision_tower(counter)
    processor = loader.architecture.multimodal_processor(loader.folder.path) if tower else None
    allowance = int(ENCODER_FRACTION * budget.remaining_after(counter.bytes))
    image_tokens, image_bytes = size_encoder_cache(tower, processor, config.image_embedding_size, allowance)
    return image_tokens, counter.bytes + image_bytes + staging_bytes(options, budget, sizer.outline.layout)


def _with_memory_flags(options: Options, nodes: Sequence[_Node]) -> Options:
    """Adds the --memory and --host-memory that the user has not given."""
    cpu_bytes = _one_figure([node.free_bytes for node in nodes], CPU_MEMORY_UTILIZATION)
    if options.device == "cpu":
        return options.model_copy(update=dict(memory=options.memory or cpu_bytes))
    gpus = [node.machine.gpu for node in nodes if node.machine.gpu]
    gpu_bytes = _one_figure([gpu.free_bytes for gpu in gpus], DEFAULT_MEMORY_UTILIZATION)
    changes = dict(memory=options.memory or gpu_bytes, host_memory=options.host_memory or cpu_bytes)
    return options.model_copy(update=changes)


def _one_figure(free_bytes: Sequence[int], utilization: float) -> int | None:
    """A flag applies to every stage alike. So this returns None if the machines have more together without it."""
    if utilization * min(free_bytes) * len(free_bytes) < DEFAULT_MEMORY_UTILIZATION * sum(free_bytes) - 1:
        return None
    figure = int(utilization * min(free_bytes))
    unit = next((unit for unit in (10**9, 10**8, 10**6) if figure >= 50 * unit), 10**5)
    return figure // unit * unit or None


def _budgets(sizer: ModelSizer, options: Options, node: _Node) -> tuple[MemoryBudget, HostBudget | None]:
    context_length = sizer.config.max_position_embeddings
    name = node.machine.name
    if options.device == "cpu":
        _require_free("--memory", options.memory, node.free_bytes, name)
        return MemoryBudget(options, context_length, node.free_bytes, node.runtime_bytes, False), None
    assert node.machine.gpu
    _require_free("--memory", options.memory, node.machine.gpu.free_bytes, f"the GPU of {name}")
    _require_free("--host-memory", options.host_memory, node.free_bytes, name)
    # --host-memory has the default of a CPU's --memory.
    as_on_cpu = options.model_copy(update=dict(memory=options.host_memory))
    host_bytes = MemoryBudget(as_on_cpu, context_length, node.free_bytes, node.runtime_bytes, False).total
    host_budget = HostBudget(host_bytes, node.runtime_bytes, node.threads, is_given=options.host_memory is not None)
    return MemoryBudget(options, context_length, node.machine.gpu.free_bytes, 0, False), host_budget


def _require_free(flag: str, asked_bytes: int | None, free_bytes: int, where: str) -> None:
    if asked_bytes and asked_bytes > free_bytes:
        free = format_size(max(0, free_bytes))
        raise LoadError(f"{flag} is {format_size(asked_bytes)}, but only {free} is free on {where}")


def _divide(
    sizer: ModelSizer, options: Options, nodes: Sequence[_Node], budgets: Sequence[MemoryBudget]
) -> list[PipelineStage]:
    loader = sizer.driver_loader(nodes[0].threads)
    check_num_stages(loader, len(nodes))
    capacities = []
    for node, budget in zip(nodes, budgets, strict=True):
        profile = node.cpu if options.device == "cpu" else gpu_profile(node.machine)
        capacities.append(StageCapacity(budget.remaining_after(0), _probe_speed(profile)))
    return divide_layers(loader, capacities)


def _probe_speed(profile: DeviceProfile) -> float:
    """Returns the weights a second that start-up's timed product would reach at the device's roofline."""
    machine = profile.machine
    return min(machine.memory_bytes_per_second, machine.operations_per_second["int8"] / (2 * PROBE_ROWS))
