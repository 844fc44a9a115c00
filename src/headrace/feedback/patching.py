"""Temporary monkey-patching, with which drills plant their faults. `check` and `trace` use declared hooks instead."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of an instance, class or module inside the `with` block.

    An attribute that `owner` only inherited is inherited again afterwards.
    """
    had_own_value = name in vars(owner)
    previous = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_own_value:
            setattr(owner, name, previous)
        else:
            delattr(owner, name)
