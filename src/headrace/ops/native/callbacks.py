"""The C function pointers through which the `experts` kernel calls an `ExpertStream` in the middle of a program."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.ops.expert_stream import ExpertStream
from headrace.ops.native.library import Runtime


class _Rows(ctypes.Structure):
    """This is `RowsOf<int32_t>` in native/kernels/arguments.h."""

    _fields_ = [(name, ctypes.c_int64) for name in ("data", "count", "width", "stride")]

    def array(self) -> NDArray[np.int32]:
        values = (ctypes.c_int32 * ((self.count - 1) * self.stride + self.width)).from_address(self.data)
        return np.ndarray((self.count, self.width), np.int32, memoryview(values), strides=(4 * self.stride, 4))


_BeginFunction = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_bool), ctypes.POINTER(_Rows), ctypes.POINTER(_Rows))
_WaitFunction = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_bool), ctypes.c_int64)


class Address(int):
    """An address that keeps its object alive for as long as a recorded program holds it."""

    owner: object


def stream_words(stream: ExpertStream | None, runtime: Runtime) -> tuple[int, int, int]:
    """Flattens a stream into the `ExpertStream` struct of native/kernels/experts.h."""
    if stream is None:
        return 0, 0, 0

    def guarded(call: Callable[..., None]) -> Callable[..., None]:
        """An exception cannot cross the kernel. So the program ends, and the runtime then raises it."""

        def run(has_returned: Any, *arguments: Any) -> None:
            try:
                call(*arguments)
                has_returned[0] = True
            except BaseException as error:
                runtime.pending_error = error

        return run

    def begin(chosen: Any, predicted: Any) -> None:
        stream.begin(chosen[0].array(), predicted[0].array() if predicted[0].data else None)

    begin_function = _BeginFunction(guarded(begin))
    wait_function = _WaitFunction(guarded(stream.wait))
    return stream.addresses.ctypes.data, _address_of(begin_function), _address_of(wait_function)


def _address_of(function: Any) -> Address:
    address = Address(ctypes.cast(function, ctypes.c_void_p).value or 0)
    address.owner = function
    return address
