"""The C function pointers through which kernels call Python in the middle of a program."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.ops.expert_stream import ExpertStream
from headrace.ops.native.library import Runtime


class _Rows(ctypes.Structure):
    """This is `RowsOf` in native/kernels/arguments.h, for values of four bytes."""

    _fields_ = [(name, ctypes.c_int64) for name in ("data", "count", "width", "stride")]

    def array(self, dtype: type[np.generic]) -> NDArray[Any] | None:
        if not self.data:
            return None
        values = (ctypes.c_int32 * ((self.count - 1) * self.stride + self.width)).from_address(self.data)
        return np.ndarray((self.count, self.width), dtype, memoryview(values), strides=(4 * self.stride, 4))


_RowsFunction = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_bool), ctypes.POINTER(_Rows), ctypes.POINTER(_Rows))
_WaitFunction = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_bool), ctypes.c_int64)


class Address(int):
    """An address that keeps its object alive for as long as a recorded program holds it."""

    owner: object


def stream_words(stream: ExpertStream | None, runtime: Runtime) -> tuple[int, int, int]:
    """Flattens a stream into the `ExpertStream` struct of native/kernels/experts.h."""
    if stream is None:
        return 0, 0, 0

    def begin(chosen: Any, predicted: Any) -> None:
        stream.begin(chosen[0].array(np.int32), predicted[0].array(np.int32))

    begin_function = _RowsFunction(_guarded(begin, runtime))
    wait_function = _WaitFunction(_guarded(stream.wait, runtime))
    return stream.addresses.ctypes.data, _address_of(begin_function), _address_of(wait_function)


def host_function(function: Callable[..., None], runtime: Runtime) -> int:
    """Makes a `HostFunction` of native/kernels/host_call.h. `function` gets the input and any output, as arrays."""

    def call(*activations: Any) -> None:
        function(*(rows[0].array(np.float32) for rows in activations if rows[0].data))

    return _address_of(_RowsFunction(_guarded(call, runtime)))


def _guarded(call: Callable[..., None], runtime: Runtime) -> Callable[..., None]:
    """An exception cannot cross the kernel. So the program ends, and the runtime then raises it."""

    def run(has_returned: Any, *arguments: Any) -> None:
        try:
            call(*arguments)
            has_returned[0] = True
        except BaseException as error:
            runtime.pending_error = error

    return run


def _address_of(function: Any) -> Address:
    address = Address(ctypes.cast(function, ctypes.c_void_p).value or 0)
    address.owner = function
    return address
