"""A conversation in the terminal."""

import contextlib
import io
import re
import sys
import time

from rich.console import Console

from headrace.core.errors import HeadraceError
from headrace.core.sampling import SamplingParams
from headrace.service.llm import LLM
from headrace.text.output import Output

# A reply must not be able to move the cursor or retitle the window.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def converse(llm: LLM, system: str | None, params: SamplingParams) -> None:
    """Answers go to standard output and all else to standard error, so the command also works in a pipe."""
    aside = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and history)
        aside.print("/clear starts afresh, Ctrl-C stops a reply, Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if interactive else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            print()
            continue
        if line == "/clear":
            messages = list(opening)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = _show_reply(llm, asked, params, aside)
            except HeadraceError as error:
                aside.print(f"error: {error}", style="red")
            else:
                messages = [*asked, {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning}]


def _show_reply(llm: LLM, messages: list[dict[str, str]], params: SamplingParams, aside: Console) -> Output:
    reply, times = Output(), []
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(llm.stream_chat(messages, params)) as pieces:
        for piece in pieces:
            times.append(time.perf_counter())
            if piece.reasoning:
                aside.print(_CONTROL_CHARACTERS.sub("", piece.reasoning), end="")
            if piece.text and reply.reasoning and not reply.text:
                aside.print()
            print(_CONTROL_CHARACTERS.sub("", piece.text), end="", flush=True)
            reply.extend(piece)
    print(flush=True)
    if len(times) > 1:
        aside.print(f"[{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.0f} a second]")
    return reply
