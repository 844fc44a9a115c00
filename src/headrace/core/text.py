"""Repairs text that cannot be encoded as UTF-8, or that is not safe to print."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_control_characters(text: str) -> str:
    """Removes all but tabs and newlines, so that a terminal finds no escape sequence in the text."""
    return _CONTROL_CHARACTERS.sub("", text)


def replace_surrogates(text: str) -> str:
    """Replaces each half of a surrogate pair that stands alone with U+FFFD, and joins the halves that belong together.

    JavaScript clients cut tool output in the middle of an emoji, and then send the half with every later turn.
    """
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text
