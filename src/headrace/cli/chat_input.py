"""Reads the user's messages for `headrace chat`: from a line editor in a terminal, and otherwise one from each line."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

log = logging.getLogger(__name__)

ReadMessage = Callable[[], str]  # It raises EOFError when there are no more.


def piped_input() -> ReadMessage:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    return lambda: input().removeprefix("\ufeff").strip()


def terminal_input(commands: Iterable[str], saves_history: bool) -> ReadMessage:
    session: PromptSession[str] = PromptSession(
        "> ",
        prompt_continuation="  ",
        history=_open_history() if saves_history else InMemoryHistory(),
        completer=_CommandCompleter(commands),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        key_bindings=_key_bindings(),
        # Standard output may be a file that is to hold only the answers.
        output=create_output(always_prefer_tty=True),
    )
    return lambda: session.prompt().rstrip().lstrip("\n")  # Pasted code keeps the indentation of its first line.


def _open_history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "headrace" / "chat_history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        log.warning("Your messages cannot be saved in %s: %s", path, error.strerror)
        return InMemoryHistory()
    return FileHistory(path)


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        # Not every terminal marks what is pasted. But then more text arrives in the same instant as this newline.
        if any(press.data.isprintable() and press.data for press in event.key_processor.input_queue):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def start_new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=Condition(lambda: not get_app().current_buffer.text.startswith("/")))
    def insert_tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys


class _CommandCompleter(Completer):
    """Completes a command's name, and the path after /image."""

    def __init__(self, commands: Iterable[str]) -> None:
        self._commands = list(commands)
        self._paths = PathCompleter(expanduser=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if typed.startswith("/image "):
            yield from self._paths.get_completions(Document(typed.removeprefix("/image ")), complete_event)
        else:
            yield from (Completion(command, -len(typed)) for command in self._commands if command.startswith(typed))
