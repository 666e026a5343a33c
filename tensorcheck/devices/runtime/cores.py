"""How many cores this process may use."""

import math
import os
from functools import cache
from typing import SupportsIndex

CGROUPS, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"  # not by pathlib, which is slow to import


def usable_cores() -> int:
    """The cores in the affinity mask, or the CPU quota of the container or job if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


@cache
def _quotas() -> list[int]:
    """Read once, because that takes longer than a scan of a small array."""
    return [math.ceil(quota) for group in _groups() if (quota := _quota(group))]


def _groups() -> list[str]:
    """The process's control groups and their ancestors, any of which may hold a quota."""
    groups = []
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            levels = path.split("/")
            groups += [os.path.join(CGROUPS, controllers, *levels[: depth + 1]) for depth in range(len(levels))]
    return groups


def _quota(group: str) -> float | None:
    version_2, version_1 = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    match " ".join(_text(os.path.join(group, name)) for name in version_2 + version_1).split():
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return None


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def thread_count(threads: int | None) -> int:
    """What a caller's `threads=` comes to."""
    if threads is None:
        return usable_cores()
    if not isinstance(threads, SupportsIndex) or threads < 1:
        raise ValueError(f"threads must be a whole number from 1 up, not {threads!r}")
    return int(threads)
