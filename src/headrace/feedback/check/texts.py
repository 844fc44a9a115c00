"""The texts that a model is checked on. They come from Python's own manual and library, so every user has them."""

import inspect
from importlib import import_module
from pydoc_data.topics import topics

Texts = dict[str, list[str]]  # Maps a kind of text, such as "prose" or "code", to texts of that kind.


def standard_texts() -> Texts:
    return {
        "prose": [topics[name] for name in ("specialnames", "types", "compound")],
        "code": [inspect.getsource(import_module(name)) for name in ("argparse", "smtplib", "zipfile")],
    }
