"""One rank's memory figure, divided between weights, scratch and the state pool."""

from dataclasses import dataclass

import torch

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.plan import MAX_NUM_SEQS
from headrace.core.sizes import format_size
from headrace.core.state import StateLayout
from headrace.core.system import available_memory, resident_memory

# Without --memory, at most this much of what is free.
DEFAULT_MEMORY_UTILIZATION = 0.9
IMAGE_SHARE = 0.25
STAGED_SHARE = 1 / 64  # for state on its way to other workers, and as much for what comes from them
BLOCK_BOOKKEEPING_BYTES = 1024  # a node of the prefix tree, and its places in lists


@dataclass(frozen=True)
class MemoryContext:
    """On what terms a model has its process and its machine."""

    owns_process: bool = False  # then the memory that the process already holds counts against --memory
    share_bytes: int | None = None  # of a machine that has other workers, for each rank, unless --memory says
    transfers_kv: bool = False  # whether state travels to other workers


class MemoryBudget:
    def __init__(self, options: Options, context: int, room: int, runtime_bytes: int, hands_over: bool) -> None:
        """`room` is what one rank may have without --memory. It includes `runtime_bytes`, which it holds already."""
        if options.max_model_len and options.max_model_len > context:
            raise LoadError(f"--max-model-len {options.max_model_len:,} is more than the model's {context:,} tokens")
        self._required_length, self.max_model_len = options.max_model_len, options.max_model_len or context
        self._runtime, self._is_given, self._each = runtime_bytes, options.memory is not None, _for_each(options)
        self.total = options.memory or int(DEFAULT_MEMORY_UTILIZATION * (room - runtime_bytes)) + runtime_bytes
        self.staged_bytes = int(STAGED_SHARE * self.total) if hands_over else 0

    @staticmethod
    def for_device(device: torch.device, options: Options, context: int, tenancy: MemoryContext) -> "MemoryBudget":
        on_host = device.type == "cpu"
        runtime = resident_memory() if on_host and tenancy.owns_process else 0
        # On a CPU, all ranks draw on the one memory, and the others have yet to take what this process holds.
        free = (available_memory() + runtime) // options.ranks if on_host else _free_on(device, options)
        room = min(free, tenancy.share_bytes) if on_host and tenancy.share_bytes else free
        budget = MemoryBudget(options, context, room, runtime, tenancy.transfers_kv)
        if budget.total > free:
            asked = format_size(budget.total)
            raise LoadError(f"--memory is {asked}, but only {format_size(free)} is free{_for_each(options)}")
        return budget

    def remaining_after(self, taken: int) -> int:
        return self.total - self._runtime - taken

    def size_block_pool(self, weights: int, scratch: int, layout: StateLayout) -> tuple[int, int]:
        """The pool's blocks, and the longest sequence allowed."""
        spare = self.remaining_after(weights + scratch)
        fitting, one_context = (
            spare // (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES),
            layout.blocks_for(self.max_model_len),
        )
        if not self._is_given:  # the prefix cache fills whatever it gets, so leave the machine half of what is spare
            fitting = min(fitting, max(fitting // 2, one_context))
        blocks = min(fitting, MAX_NUM_SEQS * one_context)
        length = self._required_length or 1
        if blocks < layout.blocks_for(length):
            state = layout.blocks_for(length) * (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
            one_request = f"a request of {length:,} tokens" if self._required_length else "one short request"
            source = "--memory gives" if self._is_given else "this machine has room for"
            raise LoadError(
                f"the model does not fit: it needs at least {format_size(self.total - spare + state)} "
                f"({self._shares(weights, scratch)}, {format_size(state)} for {one_request}), "
                f"and {source} {format_size(self.total)}{self._each}"
            )
        return blocks, min(self.max_model_len, layout.tokens_in(blocks))

    def encoder_allowance(self, weights: int, scratch: int, layout: StateLayout) -> int:
        """The most that they may take: a share of what is left beside the state that must fit."""
        state = layout.blocks_for(self._required_length or 1) * (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
        return int(IMAGE_SHARE * self.remaining_after(weights + scratch + state))

    def describe(self, weights: int, scratch: int, layout: StateLayout) -> str:
        blocks, length = self.size_block_pool(weights, scratch, layout)
        pool = f"up to {format_size(blocks * layout.block_bytes)} of state"
        cut = f", cut from {self.max_model_len:,} by memory" if length < self.max_model_len else ""
        return f"{self._shares(weights, scratch)}, {pool}; context of {length:,} tokens{cut}"

    def _shares(self, weights: int, scratch: int) -> str:
        shares = {"weights": weights, "scratch": scratch, "Python and libraries": self._runtime}
        return ", ".join(f"{format_size(size)} of {name}" for name, size in shares.items() if size)


def _free_on(device: torch.device, options: Options) -> int:
    if report := getattr(torch.get_device_module(device), "mem_get_info", None):
        return int(report(device)[0])
    if options.memory is None:
        raise LoadError(f"{device} does not report its free memory: give --memory")
    return options.memory


def _for_each(options: Options) -> str:
    return f" for each of {options.ranks} ranks" * (options.ranks > 1)
