"""The loop of `headrace chat`, with its conversation and its commands."""

import base64
import contextlib
import mimetypes
import os
import re
import shlex
import sys
from pathlib import Path

from headrace.cli.chat_input import piped_input, terminal_input
from headrace.cli.chat_models import ChatModel
from headrace.cli.chat_output import ChatPrinter, Reply
from headrace.core.errors import HeadraceError, RequestError
from headrace.core.fields import Json
from headrace.core.sizes import format_size

MAX_IMAGE_BYTES = 45_000_000  # In base64, a larger file would pass the server's limit on a request's body.
COMMANDS = ("/image", "/clear", "/help", "/exit")
HELP = """\
/image FILE   Attach an image to your next message
/clear        Start a new conversation
/help         Show this list
/exit         Leave, as Ctrl-D does
Enter         Send the message. A pasted block is one message
Alt-Enter     Start a new line
Up, Ctrl-R    Recall or search your earlier messages
Ctrl-C        Stop a reply, or clear what you have typed"""


class ChatSession:
    def __init__(self, model: ChatModel, system: str | None) -> None:
        self._model = model
        self._system_messages: list[Json] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Json] = []
        self._images: list[Json] = []  # The content parts that the next message will carry.
        self._printer = ChatPrinter()
        self._is_interactive = sys.stdin.isatty()

    def run(self, saves_history: bool) -> None:
        """Answers messages until the input ends. An error costs only the message that caused it."""
        read_message = terminal_input(COMMANDS, saves_history) if self._is_interactive else piped_input()
        if self._is_interactive:
            self._printer.note(f"Chatting with {self._model.name}. /help lists the commands, and /exit leaves.")
        while True:
            try:
                message = read_message()
                if message.strip() == "/exit":
                    return
                self._handle(message)
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._is_interactive:
                    raise
            except HeadraceError as error:
                is_too_long = isinstance(error, RequestError) and error.code == "context_length_exceeded"
                hint = ". /clear starts a new conversation" if is_too_long and self._turns else ""
                self._printer.note(f"error: {error}{hint}", style="red")

    def _handle(self, message: str) -> None:
        """Other text that starts with a slash, such as a path, is a message."""
        line = message.strip()
        if line == "/clear":
            self._turns = []
            self._images = []
            self._tell_if_interactive("This is a new conversation.")
        elif line == "/help":
            self._printer.note(HELP, style="none")
        elif re.fullmatch(r"/image( .*)?", line):
            path = _parse_path(line.removeprefix("/image").strip())
            self._images.append(_image_part(path))
            self._tell_if_interactive(f"{path.name} will go with your next message.")
        elif self._is_interactive and re.fullmatch(r"/[a-z?]+", line):
            raise RequestError(f"there is no command {line}; /help lists them")
        elif line:
            self._ask(message)

    def _ask(self, text: str) -> None:
        content = [*self._images, {"type": "text", "text": text}] if self._images else text
        question = {"role": "user", "content": content}
        self._images = []  # If they are refused, they must not fail the next message too.
        reply = self._printer.print_reply(self._model.stream([*self._system_messages, *self._turns, question]))
        if reply.finish_reason is None and not (reply.text or reply.reasoning):
            return  # A long message that was stopped in its prefill would otherwise be read again with the next one.
        self._turns.append(question)
        self._turns.append({"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning})
        if reply.finish_reason == "length":
            self._printer.note(self._explain_cut(reply), style="yellow")

    def _explain_cut(self, reply: Reply) -> str:
        context = self._model.max_model_len
        if context is None:
            return "The reply was cut short: the context is full, or the server limits replies."
        if reply.num_prompt_tokens + reply.num_output_tokens < context:
            return f"The reply was cut short at the limit of {reply.num_output_tokens:,} tokens for one reply."
        return f"The reply was cut short: the context of {context:,} tokens is full. /clear starts a new conversation."

    def _tell_if_interactive(self, text: str) -> None:
        if self._is_interactive:
            self._printer.note(text)


def _parse_path(text: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it, and a name that is typed is plain."""
    if not text:
        raise RequestError("/image needs a file, as in /image photo.jpg")
    with contextlib.suppress(ValueError):
        words = shlex.split(text)
        if len(words) == 1 and not os.path.exists(text):  # noqa: PTH110  # Path.exists raises for a long name.
            text = words[0]
    return Path(os.path.expanduser(text))  # noqa: PTH111  # Path.expanduser raises for an unknown user.


def _image_part(path: Path) -> Json:
    """A file that is not an image is refused here, and so is never sent."""
    from headrace.media.images import open_image

    try:
        if not path.is_file():
            raise RequestError("there is no such file")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise RequestError(f"it is larger than {format_size(MAX_IMAGE_BYTES)}")
        data = path.read_bytes()
        open_image(data)
    except OSError as error:
        raise RequestError(f"cannot attach {path}: {error.strerror}") from error
    except RequestError as error:
        raise RequestError(f"cannot attach {path}: {error}") from error
    media_type = mimetypes.guess_type(path.name)[0] or "image/png"
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{base64.b64encode(data).decode()}"}}
