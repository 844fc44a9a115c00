"""How ranks exchange tensors: through shared memory, or through Gloo on back ends whose kernels cannot reach it."""

import mmap
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import FileStore, ProcessGroupGloo  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import AllgatherOptions  # type: ignore[attr-defined]

from headrace.core.errors import RankError

# A mailbox is where one rank puts its input to all_reduce and all_gather: a header, and two buffers that are used in
# turn. These sizes must equal those in native/kernels/collectives.h.
MAILBOX_HEADER_BYTES = 4096
COLLECTIVE_BUFFER_BYTES = 2 << 20
MAILBOX_BYTES = MAILBOX_HEADER_BYTES + 2 * COLLECTIVE_BUFFER_BYTES

# The byte offsets of the shared region's sections. It starts with a 64-bit flag that is set once the group has failed.
_CAUSE_OFFSET = 8
_CANCEL_FLAGS_OFFSET = 4096
_MAILBOXES_OFFSET = 16384

GLOO_POLL_SECONDS = 1e-4
GLOO_CONNECT_TIMEOUT = timedelta(seconds=30)


class SharedRegion:
    """The memory that every rank maps. It holds the failure flag and its cause, and the mailboxes.

    It also has the flags of the running step's cancelled spans, which worker/dropped_spans.py describes.

    It has no name in the file system, so it is freed with the last process that maps it, however that process ends.
    """

    def __init__(self, fd: int, num_ranks: int) -> None:
        self.num_ranks = num_ranks
        self._memory = mmap.mmap(fd, 0)
        self.failed = torch.frombuffer(self._memory, dtype=torch.int64, count=1)  # Native collectives poll this flag.
        self.cancel_flags = np.frombuffer(self._memory, np.uint8)[_CANCEL_FLAGS_OFFSET:_MAILBOXES_OFFSET]
        self.mailboxes = torch.frombuffer(self._memory, dtype=torch.uint8, offset=_MAILBOXES_OFFSET)

    @staticmethod
    def create(num_mailboxes: int) -> int:
        """Allocates the memory, and returns the file descriptor that each rank's `SharedRegion` maps."""
        if hasattr(os, "memfd_create"):
            fd = os.memfd_create("headrace-ranks")
        else:
            fd, path = tempfile.mkstemp()
            Path(path).unlink()
        os.ftruncate(fd, _MAILBOXES_OFFSET + num_mailboxes * MAILBOX_BYTES)
        return fd

    @property
    def failure(self) -> str | None:
        """Why the group of ranks has failed, or None while it works."""
        if not self._memory[0]:
            return None
        cause, _, _ = self._memory[_CAUSE_OFFSET:_CANCEL_FLAGS_OFFSET].partition(b"\0")
        return cause.decode(errors="replace")

    def fail(self, cause: str) -> None:
        """Marks the group as failed, which ends every wait for another rank.

        Only the first cause is kept, since later failures follow from it.
        """
        if self._memory[0]:
            return
        size = _CANCEL_FLAGS_OFFSET - _CAUSE_OFFSET
        text = cause.encode(errors="replace")[:size]
        self._memory[_CAUSE_OFFSET:_CANCEL_FLAGS_OFFSET] = text.ljust(size, b"\0")
        self._memory[0] = 1

    def check(self) -> None:
        """Raises `RankError` if the group has failed."""
        if cause := self.failure:
            raise RankError(cause)


class Communicator:
    """One rank's access to one group's collectives: the members' mailboxes, and optionally a Gloo process group.

    Only one thread may use a communicator, and all members must run their collectives in the same order.
    """

    def __init__(self, shared_region: SharedRegion, channel: int, members: range, rank: int) -> None:
        """`channel` selects a set of mailboxes, one for each rank. `members` and `rank` are global rank numbers."""
        self.shared_region = shared_region
        first_mailbox = channel * shared_region.num_ranks + members.start
        self.mailboxes = shared_region.mailboxes[first_mailbox * MAILBOX_BYTES :]
        self.stride = members.step * MAILBOX_BYTES  # The bytes from one member's mailbox to the next one's.
        self._name = f"{channel}-{members.start}"
        self._rank_in_group = members.index(rank)
        self._group_size = len(members)
        self._gloo: Any = None

    def connect(self, folder: Path) -> None:
        """Opens Gloo's connections on loopback. The members find each other through a temporary file in `folder`."""
        settings = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        settings._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        settings._timeout = GLOO_CONNECT_TIMEOUT
        store = FileStore(str(folder / self._name), -1)
        store.set_timeout(GLOO_CONNECT_TIMEOUT)
        self._gloo = ProcessGroupGloo(store, self._rank_in_group, self._group_size, settings)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Returns every member's `x` in rank order, through Gloo. All of them must have the same shape."""
        gathered = [torch.empty(x.shape, dtype=x.dtype) for _ in range(self._group_size)]
        settings = AllgatherOptions()
        settings.timeout = timedelta(days=1)  # If a rank fails, the driver ends the wait much sooner.
        work = self._gloo.allgather([gathered], [x.cpu().contiguous()], settings)
        # Polling keeps this rank's heartbeat going. A blocking wait would look like a hang.
        while not work.is_completed():
            self.shared_region.check()
            time.sleep(GLOO_POLL_SECONDS)
        work.wait()
        return [tensor.to(x.device) for tensor in gathered]
