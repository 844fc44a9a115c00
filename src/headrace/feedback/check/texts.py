"""The texts that a model is checked on: Python's own reference manual and library, which every user has."""

import inspect
from importlib import import_module
from pydoc_data.topics import topics

Texts = dict[str, list[str]]  # by kind


def standard_texts() -> Texts:
    return {
        "prose": [topics[name] for name in ("specialnames", "types", "compound")],
        "code": [inspect.getsource(import_module(name)) for name in ("argparse", "smtplib", "zipfile")],
    }
