"""Makes a process that imports torch start and exit more quickly."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused_for_imports() -> Iterator[None]:
    """Pauses the garbage collector, and afterwards hides all existing objects from it if anything was imported.

    Importing torch makes hundreds of thousands of objects that last as long as the process. The collector would walk
    them many times during the import, and again at exit. Use this only while a process of Headrace's own starts.
    """
    was_enabled = gc.isenabled()
    num_modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > num_modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
