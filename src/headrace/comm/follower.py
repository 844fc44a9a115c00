"""The process of every rank but the first. It does what its leader orders, and ends when its leader does."""

import logging
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from headrace.comm.communicator import SharedRegion
from headrace.comm.mesh import Mesh
from headrace.core.errors import HeadraceError
from headrace.core.options import Options

HEARTBEAT_SECONDS = 0.2


@dataclass
class RankWorker:
    """What orders work on. One order leaves here what later ones need."""

    options: Options
    mesh: Mesh
    shard: Any = None
    runner: Any = None
    instrument: Any = None


class _Heart:
    """Beats while the main thread waits for an order or uses the CPU. So a rank that is stopped or blocked shows."""

    def __init__(self, shared_region: SharedRegion, rank: int, leader: int) -> None:
        self._board, self._rank, self._leader, self.is_idle = shared_region, rank, leader, True
        has_clocks = hasattr(time, "pthread_getcpuclockid")
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clocks else time.CLOCK_MONOTONIC
        threading.Thread(target=self._beat, name="headrace-heart", daemon=True).start()

    def _beat(self) -> None:
        used = 0
        while os.getppid() == self._leader:
            before, used = used, time.clock_gettime_ns(self._clock)
            self._board.heartbeats[self._rank] += self.is_idle or used > before
            time.sleep(HEARTBEAT_SECONDS)
        os._exit(1)


def follow(rank: int, leader: int, orders: Connection, memory: int) -> NoReturn:
    """An order is a function and its arguments. The connection is one end of a socket pair that the leader made."""
    options: Options = orders.recv()
    shared_region = SharedRegion(memory, options.ranks)
    rank_worker, heart = RankWorker(options, Mesh(options, rank, shared_region)), _Heart(shared_region, rank, leader)
    while True:
        work, arguments = orders.recv()
        heart.is_idle = False
        try:
            answer = work(rank_worker, *arguments)
        except Exception as error:
            if not isinstance(error, HeadraceError) and not shared_region.failure:
                logging.getLogger(__name__).exception("Rank %d failed", rank)
            time.sleep(2 * HEARTBEAT_SECONDS)  # if another rank's death is the cause, the leader says so first
            shared_region.fail(f"rank {rank} failed: {error if isinstance(error, HeadraceError) else repr(error)}")
            os._exit(1)
        heart.is_idle = True
        orders.send(answer)


def main() -> None:
    # A terminal or a supervisor signals every process at once, and the leader needs its ranks in order to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    rank, leader, orders, memory = map(int, sys.argv[1:])
    try:
        follow(rank, leader, Connection(orders), memory)
    except (EOFError, OSError):
        os._exit(0)


if __name__ == "__main__":
    main()
