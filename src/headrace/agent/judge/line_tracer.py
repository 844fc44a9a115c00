"""Copied into a candidate as `sitecustomize`: notes each line of the watched files the first time that it runs."""

import json
import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

WATCHED = "HEADRACE_WATCHED_FILES"
NOTES = "lines"  # in the home folder


def _install(files: frozenset[str]) -> None:
    notes, seen = os.open(Path.home() / NOTES, os.O_WRONLY | os.O_APPEND | os.O_CREAT), set()

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if (name := frame.f_code.co_filename) not in files:
            return None
        if event == "line" and (place := (name, frame.f_lineno)) not in seen:
            seen.add(place)
            os.write(notes, f"{name}:{frame.f_lineno}\n".encode())  # at once, since a rank is killed in the end
        return trace

    threading.settrace(trace)
    sys.settrace(trace)


if __name__ == "sitecustomize" and (_files := frozenset(json.loads(os.environ[WATCHED]))):
    _install(_files)
