"""One rank's memory: --memory, for its weights, scratch memory and block pool, and beside a GPU, --host-memory."""

from dataclasses import dataclass, replace

import torch

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.plan import DEFAULT_MAX_NUM_SEQS
from headrace.core.sizes import format_size
from headrace.core.state import StateLayout
from headrace.core.system import available_memory, resident_memory

DEFAULT_MEMORY_UTILIZATION = 0.9  # Without --memory, a rank takes at most this fraction of the free memory.
ENCODER_FRACTION = 0.25  # The most that images may take of what the weights and one request leave.
KV_TRANSFER_FRACTION = 1 / 64  # This much is kept for KV state that waits to be sent, and as much for what arrives.
BLOCK_BOOKKEEPING_BYTES = 1024  # Each block also costs a node of the radix tree, and entries in lists.


@dataclass(frozen=True)
class MemoryContext:
    """The circumstances of a model's process that decide how much memory it may use."""

    owns_process: bool = False  # If set, the memory that the process already holds counts against --memory.
    share_bytes: int | None = None  # Without --memory, each rank's share of a machine that also runs other workers.
    transfers_kv: bool = False  # Whether it exchanges KV state with other workers, which needs buffers.


@dataclass(frozen=True)
class HostBudget:
    """What the CPU offers one rank whose model runs on another device."""

    total: int
    runtime_bytes: int  # The part of `total` that Python and the libraries already hold.
    threads: int
    is_given: bool = False  # Whether `total` comes from --host-memory.

    @staticmethod
    def for_machine(options: Options, memory_context: MemoryContext) -> "HostBudget":
        """Makes a budget from the memory that is free now."""
        runtime_bytes, free_bytes, available_bytes = _host_memory(options, memory_context)
        if options.host_memory and options.host_memory > free_bytes:
            asked = format_size(options.host_memory)
            raise LoadError(f"--host-memory is {asked}, but only {format_size(free_bytes)} is free{_per_rank(options)}")
        total = options.host_memory or _default_total(available_bytes, runtime_bytes)
        return HostBudget(total, runtime_bytes, options.threads or 1, is_given=options.host_memory is not None)

    def remaining_after(self, num_bytes: int) -> int:
        return self.total - self.runtime_bytes - num_bytes


class MemoryBudget:
    """One rank's memory, `total`, and the calculations that size its block pool.

    `context_length` is the model's own limit. `available_bytes` is what the rank may use if there is no --memory. It
    includes `runtime_bytes`, which Python and the libraries already hold.
    """

    def __init__(
        self, options: Options, context_length: int, available_bytes: int, runtime_bytes: int, transfers_kv: bool
    ) -> None:
        if options.max_model_len and options.max_model_len > context_length:
            raise LoadError(
                f"--max-model-len {options.max_model_len:,} is more than the model's {context_length:,} tokens"
            )
        self._options = options
        self._runtime_bytes = runtime_bytes
        self.max_model_len = options.max_model_len or context_length
        self.total = options.memory or _default_total(available_bytes, runtime_bytes)
        self.staged_bytes = int(KV_TRANSFER_FRACTION * self.total) if transfers_kv else 0

    @staticmethod
    def for_device(
        device: torch.device, options: Options, context_length: int, memory_context: MemoryContext
    ) -> "MemoryBudget":
        """Makes a budget from the memory that is free on the device now."""
        if device.type == "cpu":
            if options.host_memory:  # The CPU stands in for a device, so the process counts against the host's figure.
                memory_context = replace(memory_context, owns_process=False)
            runtime_bytes, free_bytes, available_bytes = _host_memory(options, memory_context)
        else:
            runtime_bytes = 0
            free_bytes = _free_device_memory(device, options)
            available_bytes = free_bytes
        budget = MemoryBudget(options, context_length, available_bytes, runtime_bytes, memory_context.transfers_kv)
        if budget.total > free_bytes:
            asked = format_size(budget.total)
            raise LoadError(f"--memory is {asked}, but only {format_size(free_bytes)} is free{_per_rank(options)}")
        return budget

    def remaining_after(self, num_bytes: int) -> int:
        return self.total - self._runtime_bytes - num_bytes

    def size_block_pool(
        self, weight_bytes: int, scratch_bytes: int, layout: StateLayout, takes_all: bool = False
    ) -> tuple[int, int]:
        """Returns the number of blocks in the pool, and the longest sequence that they allow.

        It raises LoadError if not even one request fits: one of --max-model-len tokens, or a short one without that.
        With `takes_all`, the pool gets all that is left, even if there is no --memory.
        """
        spare_bytes = self.remaining_after(weight_bytes + scratch_bytes)
        num_blocks = spare_bytes // (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
        blocks_per_context = layout.blocks_for(self.max_model_len)
        if self._options.memory is None and not takes_all:
            # The prefix cache fills whatever it gets, so leave half to the machine, unless one full context needs more.
            num_blocks = min(num_blocks, max(num_blocks // 2, blocks_per_context))
        # A low --max-num-seqs must not shrink the prefix cache.
        num_blocks = min(num_blocks, max(self._options.max_num_seqs, DEFAULT_MAX_NUM_SEQS) * blocks_per_context)

        required_length = self._options.max_model_len
        if num_blocks < layout.blocks_for(required_length or 1):
            request_bytes = self._required_state_bytes(layout)
            request = f"a request of {required_length:,} tokens" if required_length else "one short request"
            source = "this machine has room for" if self._options.memory is None else "--memory gives"
            raise LoadError(
                f"the model does not fit: it needs at least {format_size(self.total - spare_bytes + request_bytes)} "
                f"({self.describe_fixed(weight_bytes, scratch_bytes)}, {format_size(request_bytes)} for {request}), "
                f"and {source} {format_size(self.total)}{_per_rank(self._options)}"
            )
        return num_blocks, min(self.max_model_len, layout.tokens_in(num_blocks))

    def spare_beside_full_context(self, weight_bytes: int, layout: StateLayout) -> int:
        context_bytes = layout.blocks_for(self.max_model_len) * (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
        return self.remaining_after(weight_bytes + context_bytes)

    def spare_beside_one_request(self, num_bytes: int, layout: StateLayout) -> int:
        """Returns what is left after `num_bytes` and the one request that must fit. It is negative if they do not."""
        return self.remaining_after(num_bytes + self._required_state_bytes(layout))

    def encoder_allowance(self, weight_bytes: int, scratch_bytes: int, layout: StateLayout) -> int:
        """Returns the most bytes that the encoder cache and the vision tower's scratch memory may take together."""
        return int(ENCODER_FRACTION * self.spare_beside_one_request(weight_bytes + scratch_bytes, layout))

    def describe_fixed(self, weight_bytes: int, scratch_bytes: int, expert_cache_bytes: int = 0) -> str:
        """Lists all but the block pool."""
        sizes = {
            "weights": weight_bytes,
            "cached experts": expert_cache_bytes,
            "scratch": scratch_bytes,
            "Python and libraries": self._runtime_bytes,
        }
        return ", ".join(f"{format_size(size)} of {name}" for name, size in sizes.items() if size)

    def _required_state_bytes(self, layout: StateLayout) -> int:
        """Returns the size of the blocks of the one request that must fit."""
        num_blocks = layout.blocks_for(self._options.max_model_len or 1)
        return num_blocks * (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)


def _default_total(available_bytes: int, runtime_bytes: int) -> int:
    return int(DEFAULT_MEMORY_UTILIZATION * (available_bytes - runtime_bytes)) + runtime_bytes


def _host_memory(options: Options, memory_context: MemoryContext) -> tuple[int, int, int]:
    """Returns what the process holds, a rank's part of the free memory, and how much of that it may use by default."""
    runtime_bytes = resident_memory() if memory_context.owns_process else 0
    # All ranks share the machine's memory, and each of the others will need as much as this process holds.
    free_bytes = (available_memory() + runtime_bytes) // options.ranks
    return runtime_bytes, free_bytes, min(free_bytes, memory_context.share_bytes or free_bytes)


def _free_device_memory(device: torch.device, options: Options) -> int:
    mem_get_info = getattr(torch.get_device_module(device), "mem_get_info", None)
    if mem_get_info:
        free_bytes, _ = mem_get_info(device)
        return int(free_bytes)
    if options.memory is None:
        raise LoadError(f"{device} does not report its free memory: give --memory")
    return options.memory


def _per_rank(options: Options) -> str:
    return f" for each of {options.ranks} ranks" if options.ranks > 1 else ""
