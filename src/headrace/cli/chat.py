"""The loop of `headrace chat`."""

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

# These are removed from the model's output, which must not be able to move the cursor or retitle the window.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(llm: LLM, system: str | None, params: SamplingParams) -> None:
    """Answers each line of input. Only the answers go to standard output, so the command also works in a pipe."""
    stderr = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    system_messages = [{"role": "system", "content": system}] if system else []
    history = list(system_messages)
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives input() line editing and history.
        stderr.print("/clear starts afresh, Ctrl-C stops a reply, Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if is_interactive else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            print()
            continue
        if line == "/clear":
            history = list(system_messages)
        elif line:
            question = {"role": "user", "content": line}
            try:
                reply = _stream_reply(llm, [*history, question], params, stderr)
            except HeadraceError as error:
                stderr.print(f"error: {error}", style="red")
            else:
                history.append(question)
                history.append({"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning})


def _stream_reply(llm: LLM, messages: list[dict[str, str]], params: SamplingParams, stderr: Console) -> Output:
    """Prints a reply as it is generated, and returns it. Ctrl-C ends it early."""
    reply = Output()
    token_times = []
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(llm.stream_chat(messages, params)) as deltas:
        for delta in deltas:
            token_times.append(time.perf_counter())
            if delta.reasoning:
                stderr.print(_CONTROL_CHARACTERS.sub("", delta.reasoning), end="")
            if delta.text and reply.reasoning and not reply.text:
                stderr.print()  # The answer starts on a new line after the reasoning.
            print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
            reply.extend(delta)
    print(flush=True)
    if len(token_times) > 1:
        tokens_per_second = (len(token_times) - 1) / (token_times[-1] - token_times[0])
        stderr.print(f"[{len(token_times)} tokens, {tokens_per_second:.0f} a second]")
    return reply
