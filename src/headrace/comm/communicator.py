"""What joins ranks: memory that they all map, and Gloo for back ends whose kernels cannot reach that."""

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

COLLECTIVE_BUFFER_BYTES = 2 << 20
MAILBOX_BYTES = 4096 + 2 * COLLECTIVE_BUFFER_BYTES  # as in native/kernels/ranks.h
NOTICE_BYTES = 4096
POLL_SECONDS = 1e-4
CONNECT_TIME = timedelta(seconds=30)


class SharedRegion:
    """The shared memory. It has no name, so it goes with the last process that maps it, however that ends.

    It starts with a notice of whether the group has failed, and why. Then come each rank's heartbeat and mailboxes.
    """

    def __init__(self, descriptor: int, ranks: int) -> None:
        self.ranks, self._region = ranks, mmap.mmap(descriptor, 0)
        self.failed = torch.frombuffer(self._region, dtype=torch.int64, count=1)
        self.heartbeats = np.frombuffer(self._region, np.int64, ranks, NOTICE_BYTES)
        self.mailboxes = torch.frombuffer(self._region, dtype=torch.uint8, offset=2 * NOTICE_BYTES)

    @staticmethod
    def create(mailboxes: int) -> int:
        """A descriptor for `SharedRegion` to map."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("headrace-ranks")
        else:
            descriptor, path = tempfile.mkstemp()
            Path(path).unlink()
        os.ftruncate(descriptor, 2 * NOTICE_BYTES + mailboxes * MAILBOX_BYTES)
        return descriptor

    @property
    def failure(self) -> str | None:
        return self._region[8:NOTICE_BYTES].partition(b"\0")[0].decode(errors="replace") if self._region[0] else None

    def fail(self, cause: str) -> None:
        """The first cause stands, since later ones follow from it. Every wait for another rank then ends."""
        if not self._region[0]:
            self._region[8:NOTICE_BYTES] = cause.encode(errors="replace")[: NOTICE_BYTES - 8].ljust(
                NOTICE_BYTES - 8, b"\0"
            )
            self._region[0] = 1

    def check(self) -> None:
        if cause := self.failure:
            raise RankError(cause)


class Communicator:
    """One rank's end of one group's channel. Only one thread may use it, and all members in the same order."""

    def __init__(self, shared_region: SharedRegion, channel: int, members: range, rank: int) -> None:
        self.shared_region, self._name, self._place = (
            shared_region,
            f"{channel}-{members.start}",
            (members.index(rank), len(members)),
        )
        self.mailboxes = shared_region.mailboxes[(channel * shared_region.ranks + members.start) * MAILBOX_BYTES :]
        self.stride = members.step * MAILBOX_BYTES
        self._gloo: Any = None

    def connect(self, folder: Path) -> None:
        """Opens Gloo's connections, on loopback. The members meet in this folder, and do not need it afterwards."""
        settings = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        settings._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        settings._timeout = CONNECT_TIME
        store = FileStore(str(folder / self._name), -1)
        store.set_timeout(CONNECT_TIME)
        self._gloo = ProcessGroupGloo(store, *self._place, settings)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every member's tensor of this shape, through Gloo."""
        gathered = [torch.empty(x.shape, dtype=x.dtype) for _ in range(self._place[1])]
        settings = AllgatherOptions()
        settings.timeout = timedelta(days=1)  # the leader's watch ends a wait much sooner
        work = self._gloo.allgather([gathered], [x.cpu().contiguous()], settings)
        while not work.is_completed():  # a rank that blocked here would be taken to have hung
            self.shared_region.check()
            time.sleep(POLL_SECONDS)
        work.wait()
        return [each.to(x.device) for each in gathered]
