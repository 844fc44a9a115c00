"""Runs a kernel in Triton's interpreter, with patches for one bug and for two of its largest overheads."""

import threading
import warnings
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

# The interpreter patches Triton's modules while it runs, so only one thread may use it at a time.
_interpreter_lock = threading.Lock()


def interpret(function: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    builder = interpreter.interpreter_builder
    patch_language = interpreter._patch_lang
    patched = set[str]()

    def patch_once(called: Any) -> Any:
        """Patches each package once. The interpreter would walk all of `triton.language` at every nested call."""
        package = called.__module__.partition(".")[0]
        if package in patched:
            return None
        patched.add(package)
        return patch_language(called)

    def splat(kind: Any, scalar: Any) -> Any:
        """Broadcasts a boolean as a boolean. The interpreter would use its operands' type, which Triton 3.9 refuses."""
        is_boolean = scalar.data.dtype == np.bool_
        return type(builder).create_splat(builder, kind, replace(scalar, dtype=tl.int1) if is_boolean else scalar)

    with (
        _interpreter_lock,
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(builder, "create_splat", splat),
        # The interpreter would repeat all integer arithmetic in 64 bits, for overflow assertions that it then skips.
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        np.errstate(all="ignore"),  # Masked lanes may hold any value.
        warnings.catch_warnings(action="ignore"),
    ):
        function[grid](*arguments, **constants)
