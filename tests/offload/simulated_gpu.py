"""A torch device that keeps CUDA's rules about where tensors are, counts its memory, and computes on the CPU.

An op fails if it mixes this device's tensors with the CPU's, and NumPy and the native kernels cannot read them. It does
not simulate streams. Torch cannot unregister a device, so only a process of its own may call `register`.
"""

import weakref

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


class DeviceMemory:
    def __init__(self):
        self.sizes = {}  # By the address of each storage.
        self.used = 0
        self.peak = 0

    def add(self, storage):
        address = storage.data_ptr()
        if storage.nbytes() and address not in self.sizes:
            self.sizes[address] = storage.nbytes()
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self._remove, address)

    def _remove(self, address):
        self.used -= self.sizes.pop(address)


MEMORY = DeviceMemory()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.contents = values
        MEMORY.add(values.untyped_storage())
        return tensor

    def tolist(self):
        return self.contents.tolist()

    def data_ptr(self):
        raise RuntimeError("the CPU cannot read the device's memory")

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), named=None):
        return run(op, *arguments, **named or {})


def run(op, *arguments, **named):
    if op is not aten.copy_.default:
        check_devices(op, arguments, named)
    stays = torch.device(named.get("device") or NAME).type == NAME
    if "device" in named:
        named["device"] = "cpu"
    originals = {}

    def unwrap(value):
        contents = value.contents if isinstance(value, DeviceTensor) else value
        originals[id(contents)] = value
        return contents

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals:  # The op works in place.
            return originals[id(value)]
        return DeviceTensor(value) if stays else value

    return map_values(wrap, op(*map_values(unwrap, arguments), **map_values(unwrap, named)))


def map_values(function, values):
    if isinstance(values, dict):
        return {name: map_values(function, value) for name, value in values.items()}
    if isinstance(values, list | tuple):
        return type(values)([map_values(function, value) for value in values])
    return function(values)


def check_devices(op, arguments, named):
    """As with CUDA, a scalar may be on the CPU, and so may the indices into a tensor that is on the device."""
    if op in INDEXING:
        arguments = arguments[0], *arguments[2:]

    def check(value):
        if isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor) and value.dim():
            raise RuntimeError(f"{op} got tensors on both the CPU and the device")

    map_values(check, (arguments, named))


def copy_from(source, target, non_blocking=False):
    """`torch.tensor` copies to a device through this, and not through `__torch_dispatch__`."""
    target.contents.copy_(source)
    return target


def register():
    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).synchronize = lambda device: None
    library = torch.library.Library("aten", "IMPL")
    for op in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.default,
        aten.arange.start,
        aten.arange.start_step,
    ):
        library.impl(op, lambda *arguments, op=op, **named: run(op, *arguments, **named), "PrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")
    register.library = library  # The kernels are registered for as long as this lives.
