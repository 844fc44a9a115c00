"""A progress bar for loading or packing weights. Where there is no terminal, it writes log lines instead."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOG_LINES = 10


@contextlib.contextmanager
def progress(description: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Provides a function to call with the number of bytes that have been done since its last call."""
    console = Console(stderr=True)
    columns = TextColumn(description), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(description, total=total_bytes)
    last_logged = time.monotonic()

    def advance(num_bytes: int) -> None:
        nonlocal last_logged
        bar.start()  # It appears only now, because a download with bars of its own may come first.
        bar.advance(task, num_bytes)
        if bar.disable and time.monotonic() - last_logged > SECONDS_BETWEEN_LOG_LINES:
            last_logged = time.monotonic()
            log.info("%s: %.0f%%", description, bar.tasks[0].percentage)

    try:
        yield advance
    finally:
        bar.stop()
