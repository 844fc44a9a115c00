"""The torch type of each number format, and the allocation of large host buffers."""

import contextlib
import mmap

import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.sizes import format_size, round_up
from headrace.core.state import Format

DTYPES = {
    Format.FLOAT32: torch.float32,
    Format.BFLOAT16: torch.bfloat16,
    Format.INT8: torch.int8,
    Format.FP8: torch.float8_e4m3fn,
}
FORMATS = {dtype: format for format, dtype in DTYPES.items()}
HUGE_PAGE = 2 << 20


def reserve(size: int, huge: bool = True) -> Tensor:
    """Returns `size` zeroed bytes that take no memory until they are written.

    They are aligned to a huge page. With `huge`, the system is asked to back them with transparent huge pages.
    """
    try:
        region = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise LoadError(f"the system refused {format_size(size)} of address space; try a smaller --memory") from error
    if huge:
        prefer_huge_pages(region)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    padding = -memory.data_ptr() % HUGE_PAGE
    return memory[padding:][:size]


def prefer_huge_pages(region: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
