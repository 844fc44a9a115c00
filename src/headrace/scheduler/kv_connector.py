"""The scheduler's one interface to KV state that is kept elsewhere: in the disk cache, or on another worker.

At admission, the scheduler asks each connector how long a prefix it can supply. If that is longer than the prefix
cache's hit, the sequence gets its blocks and the status WAITING_FOR_REMOTE_KVS, and the connector starts to fill them.
Other sequences run meanwhile. Once `get_finished` reports the load, the sequence goes on from the end of that prefix.

Every method is called on the engine's thread, and only that thread touches the block pool.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from headrace.cache.kv_cache_manager import BlockTable
from headrace.scheduler.sequence import Sequence


class FinishedLoad(NamedTuple):
    sequence: Sequence
    block_table: BlockTable  # The one that was filled. If the sequence has lost it since, the load is ignored.
    has_succeeded: bool  # After a failure, the sequence goes back to the waiting queue.


class KVConnector(ABC):
    @abstractmethod
    def get_num_matched_tokens(self, sequence: Sequence, num_local_tokens: int) -> int | None:
        """The length of the longest prefix of the sequence whose state this can load, or 0 if there is none.

        Unlike vLLM's `get_num_new_matched_tokens`, it includes the `num_local_tokens` that the prefix cache has. None
        means that the scheduler should ask again after a load has ended, because this prefix is on its way into the
        prefix cache for another sequence.
        """

    @abstractmethod
    def start_load(self, sequence: Sequence) -> None:
        """Starts to fill the sequence's blocks with the prefix that has just been matched for it.

        The sequence may be preempted or aborted at any time. So before each write, the connector must check that the
        sequence still has the same block table.
        """

    @abstractmethod
    def get_finished(self) -> list[FinishedLoad]:
        """The loads that have ended since the last call."""

    def poll(self, seconds: float, may_block: bool) -> bool:
        """Spends about `seconds` on copies to and from the block pool. Returns whether any are still to be done.

        `may_block` allows it to wait for its own I/O meanwhile, because the engine has nothing else to run.
        """
        return False

    def release_blocks(self) -> bool:
        """Frees any blocks that it holds for other workers, to spare a running sequence. Returns whether it did."""
        return False

    def on_state_lost(self) -> None:
        """The block pool's contents are gone, and every sequence has lost its blocks. It must let go of the rest."""
        self.release_blocks()
