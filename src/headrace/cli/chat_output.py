"""Prints the replies of `headrace chat`. Only answers go to standard output, so the command also works in a pipe."""

import contextlib
import io
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from headrace.cli.chat_models import ReplyDelta
from headrace.core.errors import HeadraceError
from headrace.core.request import PromptProgress
from headrace.core.text import without_control_characters


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None  # None if the user stopped it.
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0


class ChatPrinter:
    """Whatever it prints may come from a model or a server, and must not move the cursor or retitle the window."""

    def __init__(self) -> None:
        self._stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")

    def note(self, text: str, style: str = "dim", end: str = "\n") -> None:
        self._stderr.print(without_control_characters(text), style=style, end=end)

    def print_reply(self, deltas: Generator[ReplyDelta, None, None]) -> Reply:
        """Prints a reply as it is generated, and returns it. Ctrl-C ends it early."""
        reply = Reply()
        first_text_time = last_text_time = 0.0
        try:
            with contextlib.suppress(KeyboardInterrupt), contextlib.closing(deltas), self._prefill_bar() as bar:
                for delta in deltas:
                    if delta.progress:
                        _show_progress(bar, delta.progress)
                    if delta.text or delta.reasoning:
                        last_text_time = time.perf_counter()
                        if not first_text_time:
                            first_text_time = last_text_time
                            bar.live.stop()
                    self._add(reply, delta)
        except HeadraceError:
            if first_text_time:
                self._end_line(reply)
            raise
        self._end_line(reply)
        self.note(_describe(reply, seconds=last_text_time - first_text_time))
        return reply

    def _add(self, reply: Reply, delta: ReplyDelta) -> None:
        if delta.reasoning:
            self.note(delta.reasoning, end="")
            reply.reasoning += delta.reasoning
        if delta.text:
            if reply.reasoning and not reply.text:
                self.note("")  # The answer starts on a new line after the reasoning.
            print(without_control_characters(delta.text), end="", flush=True)
            reply.text += delta.text
        reply.finish_reason = delta.finish_reason or reply.finish_reason
        reply.num_prompt_tokens = delta.num_prompt_tokens or reply.num_prompt_tokens
        reply.num_output_tokens = delta.num_output_tokens or reply.num_output_tokens

    def _end_line(self, reply: Reply) -> None:
        if reply.reasoning and not reply.text and not sys.stdout.isatty():
            self.note("")
        print(flush=True)

    @contextlib.contextmanager
    def _prefill_bar(self) -> Iterator[Progress]:
        """In a terminal, this shows that the reply is awaited, and then how far the prefill has come."""
        columns = SpinnerColumn(), BarColumn(bar_width=20), TextColumn("{task.description}", style="dim")
        bar = Progress(*columns, console=self._stderr, transient=True, redirect_stdout=False, redirect_stderr=False)
        bar.add_task("Waiting", total=None)
        try:
            if self._stderr.is_interactive:
                bar.start()
            yield bar
        finally:
            bar.live.stop()


def _describe(reply: Reply, seconds: float) -> str:
    if reply.finish_reason is None:
        return "[stopped]"
    if reply.num_output_tokens < 2 or not seconds:
        return f"[{reply.num_output_tokens:,} tokens]"
    speed = (reply.num_output_tokens - 1) / seconds
    return f"[{reply.num_output_tokens:,} tokens, {speed:.{0 if speed >= 10 else 2}f} a second]"


def _show_progress(bar: Progress, progress: PromptProgress) -> None:
    description = f"Reading the prompt: {progress.processed:,} of {progress.total:,} tokens"
    if progress.seconds_left is not None:
        description += f", {timedelta(seconds=round(progress.seconds_left))} left"
    bar.update(bar.task_ids[0], description=description, completed=progress.processed, total=progress.total)
