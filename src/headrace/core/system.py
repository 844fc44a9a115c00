"""What this process may really use: a container often sees far more cores and memory than it is allowed."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_threads(root: Path = Path("/")) -> int:
    """One for each physical core in the affinity mask, within the CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    # Two hardware threads share one core's multipliers and memory path, so the second only adds waiting.
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    threads = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _control_groups(root, "cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():
            threads = min(threads, max(1, int(quota) // int(period)))
    return threads


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that could still be taken without swapping or passing a container's limit."""
    available = psutil.virtual_memory().available
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        available = min(available, address_space - psutil.Process().memory_info().vms)
    for group in _control_groups(root, "memory"):
        if (limit := _memory_limit_of(group)) is not None:
            # Cached files count against the limit too, but the kernel gives them up when asked.
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            available = min(available, limit - int(usage.get("anon") or usage.get("total_rss") or 0))
    return available


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or its container's limit."""
    limits = [psutil.virtual_memory().total]
    for group in _control_groups(root, "memory"):
        if (limit := _memory_limit_of(group)) is not None:
            limits.append(limit)
    return min(limits)


def last_level_cache_bytes(root: Path = Path("/")) -> int:
    """The last-level caches of the cores that this process may use, together; a guess where the system hides them."""
    sizes = {}
    for cpu in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ():
        if levels := sorted((root / f"sys/devices/system/cpu/cpu{cpu}/cache").glob("index*")):
            kilobytes = _read(levels[-1] / "size").removesuffix("K")
            sizes[_read(levels[-1] / "shared_cpu_list")] = int(kilobytes) << 10 if kilobytes.isdigit() else 0
    return max(sum(sizes.values()), 32 << 20)


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def _memory_limit_of(group: Path) -> int | None:
    limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
    return int(limit) if limit.isdigit() else None


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in cgroups version 1 or 2. Any of them may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
