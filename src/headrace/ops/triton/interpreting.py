"""Running a kernel in Triton's interpreter, without a fault and two costs that would take most of its time."""

import threading
import warnings
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_one_at_a_time = threading.Lock()  # it patches Triton's modules while it runs


def interpret(function: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    builder, patch_language, patched = interpreter.interpreter_builder, interpreter._patch_lang, set[str]()

    def patch_once(called: Any) -> Any:
        """It would walk all of `triton.language` at each call of one kernel by another, such as of `tl.sum`."""
        if (package := called.__module__.partition(".")[0]) in patched:
            return None
        patched.add(package)
        return patch_language(called)

    def splat(kind: Any, scalar: Any) -> Any:
        """It would spread a comparison in its operands' type, and Triton 3.9 refuses such a mask."""
        is_truth = scalar.data.dtype == np.bool_
        return type(builder).create_splat(builder, kind, replace(scalar, dtype=tl.int1) if is_truth else scalar)

    with (
        _one_at_a_time,
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(builder, "create_splat", splat),
        # It would do all integer arithmetic again in 64 bits, for assertions that it then skips.
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        np.errstate(all="ignore"),  # masked lanes hold anything
        warnings.catch_warnings(action="ignore"),
    ):
        function[grid](*arguments, **constants)
