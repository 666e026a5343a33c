"""Scans files, folders, URLs or arrays."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from tensorcheck import devices
from tensorcheck.devices.runtime.cores import usable_cores
from tensorcheck.records import ScanReport
from tensorcheck.rules.policy import Policy
from tensorcheck.storage.urls import is_url
from tensorcheck.workflows import policy_file
from tensorcheck.workflows.batch.known import Knowledge
from tensorcheck.workflows.scanner import Scanner
from tensorcheck.workflows.selection import Selection

Path = str | os.PathLike[str]

REQUESTS = 8  # at once, at least: a thread that reads a URL mostly waits


def scan(
    target: Path | Iterable[Path] | Mapping[str, Any],
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    header_only: bool = False,
    config: Path | None = None,
    strict: bool | None = None,
    ignore: str | Iterable[str] = (),
    cast: str | None = None,
    like: Path | None = None,
    device: devices.Choice = "auto",
    threads: int | None = None,
    cache: Path | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ScanReport:
    """Reads every value of a file, a folder, a URL, several of them, or a mapping from names to arrays.

    A damaged file is a finding, and a path that cannot be read makes the report incomplete; neither raises.
    `config` is a policy file, over which `strict`, `ignore`, `cast` and `like` win. `cache` is a folder that keeps
    measurements for later scans, and `scheduler` is the address of a Dask cluster. `progress(done, total)` is called
    with counts of bytes. Raises PolicyError if the policy cannot be used, DeviceError if the device is absent or
    fails, and TensorcheckError if the cache, the cluster or a kind of URL cannot be used.
    """
    if not isinstance(cast, str | None):
        raise TypeError(f"cast must be the name of a dtype, such as 'F16', not {cast!r}")
    if isinstance(target, Mapping) and (cache, scheduler) != (None, None):
        raise ValueError("cache and scheduler are for files, not for arrays")
    config, like, cache = (None if path is None else os.fsdecode(path) for path in (config, like, cache))
    policy = policy_file.load(config, strict, [ignore] if isinstance(ignore, str) else ignore, cast, like)
    paths, selection = [] if isinstance(target, Mapping) else _paths(target), Selection(include, exclude)
    with scanning(paths, selection, policy, header_only, device, threads, progress, cache, scheduler) as scanner:
        if isinstance(target, Mapping):
            from tensorcheck.workflows.arrays import scan_arrays  # which imports NumPy

            return scanner.report([scan_arrays(scanner, target)] if target else [])
        return scanner.report(scanner.scan_paths(paths))


@contextmanager
def scanning(
    paths: Sequence[str],
    selection: Selection,
    policy: Policy,
    header_only: bool,
    device: devices.Choice,
    threads: int | None,
    progress: Callable[[int, int], None] | None,
    cache: str | None,
    scheduler: str | None,
) -> Iterator[Scanner]:
    """A scanner for these paths, with its cache open and its cluster reached."""
    if (cache, scheduler) != (None, None) and device not in ("auto", "cpu", "cuda"):
        raise ValueError("cache and scheduler go with the devices auto, cpu and cuda")
    if threads is None and any(map(is_url, paths)):
        threads = max(usable_cores(), REQUESTS)
    with ExitStack() as stack:
        store = cluster = None
        if cache is not None:
            from tensorcheck.workflows.batch.cache import Cache

            store = stack.enter_context(closing(Cache(cache)))
        if scheduler is not None:
            from tensorcheck.workflows.batch.cluster import Cluster

            cluster = stack.enter_context(closing(Cluster(scheduler, paths)))
        yield Scanner(selection, policy, header_only, device, threads, progress, Knowledge(store), cluster)


def _paths(target: Path | Iterable[Path]) -> list[str]:
    try:
        return [os.fsdecode(path) for path in ([target] if isinstance(target, str | os.PathLike) else target)]
    except TypeError:
        kind = type(target).__name__
        raise TypeError(f"expected a path, several paths or a mapping from names to arrays, not {kind}") from None
