"""How many cores this process may use."""

import math
import os
from functools import cache
from pathlib import Path
from typing import SupportsIndex

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores in the affinity mask, or the CPU quota of the container or job if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


@cache
def _quotas() -> list[int]:
    """Read once, because that takes longer than a scan of a small array."""
    return [math.ceil(quota) for group in _groups() if (quota := _quota(group))]


def _groups() -> list[Path]:
    """The process's control groups and their ancestors, any of which may hold a quota."""
    groups = []
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            groups += [CGROUPS / controllers / level for level in (group, *group.parents)]
    return groups


def _quota(group: Path) -> float | None:
    version_2, version_1 = [group / "cpu.max"], [group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"]
    match " ".join(map(_text, version_2 + version_1)).split():
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return None


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def thread_count(threads: int | None) -> int:
    """What a caller's `threads=` comes to."""
    if threads is None:
        return usable_cores()
    if not isinstance(threads, SupportsIndex) or threads < 1:
        raise ValueError(f"threads must be a whole number from 1 up, not {threads!r}")
    return int(threads)
