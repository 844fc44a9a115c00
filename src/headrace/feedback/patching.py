"""How instruments attach to running objects. Nothing is left of them afterwards, so they cost nothing when off."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of an instance or a class for a while. One that it only inherited is inherited again."""
    had_own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)
