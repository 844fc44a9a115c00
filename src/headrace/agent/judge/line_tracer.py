"""Line coverage for a candidate's Python files.

This file is copied into the candidate's worktree as `sitecustomize.py`, so every one of its processes imports it at
start-up. It logs each line of the traced files the first time that the line runs.
"""

import json
import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

FILES_VARIABLE = "HEADRACE_WATCHED_FILES"  # This environment variable lists the files to trace, as JSON.
LOG_FILE = "lines"  # The log is in the sandbox's home folder, and has one `path:line` on each line.


def _install() -> None:
    files = frozenset(json.loads(os.environ[FILES_VARIABLE]))
    if not files:
        return
    log = os.open(Path.home() / LOG_FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    seen = set()

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        path = frame.f_code.co_filename
        if path not in files:
            return None
        location = (path, frame.f_lineno)
        if event == "line" and location not in seen:
            seen.add(location)
            # The write is unbuffered, because follower ranks are killed at shutdown and would never flush.
            os.write(log, f"{path}:{frame.f_lineno}\n".encode())
        return trace

    threading.settrace(trace)
    sys.settrace(trace)


if __name__ == "sitecustomize":
    _install()
