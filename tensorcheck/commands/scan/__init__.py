"""Scans files, folders, URLs or arrays."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

from tensorcheck import devices
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands import policy_file
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import reading
from tensorcheck.records import ScanReport

Path = str | os.PathLike[str]


def scan(
    target: Path | Iterable[Path] | Mapping[str, Any],
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    skip_files: str | Iterable[str] = (),
    header_only: bool = False,
    config: Path | None = None,
    strict: bool | None = None,
    ignore: str | Iterable[str] = (),
    cast: str | None = None,
    like: Path | None = None,
    base: Path | None = None,
    device: devices.Choice = "auto",
    threads: int | None = None,
    cache: Path | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> ScanReport:
    """Reads every value of a file, a folder, a URL, several of them, or a mapping from names to arrays.

    A damaged file is a finding, and a path that cannot be read makes the report incomplete; neither raises.
    `include` and `exclude` are globs of tensors, and `skip_files` of files. `config` is a policy file, over which
    `strict`, `ignore`, `cast` and `like` win. `base` is the model that adapters must fit.
    `cache` is a folder that keeps measurements for later scans, and
    `scheduler` is the address of a Dask cluster. `progress(done, total)` is called with counts of bytes. Raises
    PolicyError if the policy cannot be used, DeviceError if the device is absent or fails, and TensorcheckError if the
    cache, the cluster or a kind of URL cannot be used.
    """
    if not isinstance(cast, str | None):
        raise TypeError(f"cast must be the name of a dtype, such as 'F16', not {cast!r}")
    if isinstance(target, Mapping) and (cache, scheduler) != (None, None):
        raise ValueError("cache and scheduler are for files, not for arrays")
    config, like, base, cache = (None if path is None else os.fsdecode(path) for path in (config, like, base, cache))
    policy = policy_file.load(config, strict, [ignore] if isinstance(ignore, str) else ignore, cast, like, base)
    if (cache, scheduler) != (None, None) and device not in ("auto", "cpu", "cuda"):
        raise ValueError("cache and scheduler go with the devices auto, cpu and cuda")
    paths = [] if isinstance(target, Mapping) else _paths(target)
    with closing(Cache(cache)) as entries, reading(paths, device, threads, progress, scheduler) as reader:
        scanner = Scanner(reader, entries, Selection(include, exclude, skip_files=skip_files), policy, header_only)
        if isinstance(target, Mapping):
            from tensorcheck.commands.scan.arrays import scan_arrays  # which imports NumPy

            return scanner.report([scan_arrays(scanner, target, device)] if target else [])
        return scanner.report(scanner.scan_paths(paths))


def _paths(target: Path | Iterable[Path]) -> list[str]:
    try:
        return [os.fsdecode(path) for path in ([target] if isinstance(target, str | os.PathLike) else target)]
    except TypeError:
        kind = type(target).__name__
        raise TypeError(f"expected a path, several paths or a mapping from names to arrays, not {kind}") from None
