"""A bar for loading, or log lines where there is no terminal to draw one on."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOG_LINES = 10


@contextlib.contextmanager
def progress(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = TextColumn(verb), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, reported = bar.add_task(verb, total=total), time.monotonic()

        def advance(size: int) -> None:
            nonlocal reported
            bar.advance(task, size)
            if bar.disable and time.monotonic() - reported > SECONDS_BETWEEN_LOG_LINES:
                reported = time.monotonic()
                log.info("%s: %.0f%%", verb, bar.tasks[0].percentage)

        yield advance
