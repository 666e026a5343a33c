"""`scan` and `timeline`, which apply the rules."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from tensorcheck import devices
from tensorcheck.api.arguments import Globs, Path, globs, optional_path, paths_or_object
from tensorcheck.checkpoints.select import Selection
from tensorcheck.collector import rare_collections
from tensorcheck.commands import policy_file
from tensorcheck.commands.scan.scanner import Scanner, check_options
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import Progress, Reader, reading
from tensorcheck.paths import as_typed
from tensorcheck.records import ScanReport
from tensorcheck.records.columns import with_records
from tensorcheck.records.comparisons import TimelineReport


@rare_collections()
def scan(
    target: Any,
    *,
    include: Globs = (),
    exclude: Globs = (),
    skip_files: Globs = (),
    header_only: bool = False,
    verify: bool = False,
    config: Path | None = None,
    strict: bool | None = None,
    ignore: Globs = (),
    cast: str | None = None,
    like: Path | None = None,
    base: Path | None = None,
    device: devices.Choice = "auto",
    threads: int | None = None,
    cache: Path | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> ScanReport:
    """Reads every value of a file, a folder, a URL, several of them, or a live object such as a module.

    A damaged file is a finding, and a path that cannot be read makes the report incomplete; neither raises.
    `include` and `exclude` are globs of tensors, and `skip_files` of files. `config` is a policy file, over which
    `strict`, `ignore`, `cast` and `like` win. `base` is the model that adapters must fit.
    A seal is always verified. `verify` checks other tools' SHA-256 sums too, and requires a checksum of each file.
    `cache` is a folder that keeps measurements for later scans, and `scheduler` is the address of a Dask cluster.
    `progress(done, total)` is called with counts of bytes. Raises PolicyError if the policy cannot be used, DeviceError
    if the device is absent or fails, and TensorcheckError if the cache, the cluster or a kind of URL cannot be used.
    """
    if not isinstance(cast, str | None):
        raise TypeError(f"cast must be the name of a dtype, such as 'F16', not {cast!r}")
    paths, target = paths_or_object(target)
    check_options(header_only, verify, cast)
    if verify and paths is None:
        raise ValueError("verify needs every byte of files, so it cannot go with arrays")
    config, like, base = map(optional_path, (config, like, base))
    policy = policy_file.load(config, strict, globs(ignore), cast, like, base)
    selection = Selection(include, exclude, skip_files=skip_files)
    with _opened(paths, device, threads, cache, scheduler, progress) as (reader, entries):
        scanner = Scanner(reader, entries, selection, policy, header_only, verify)
        if paths is not None:
            return scanner.report(map(with_records, scanner.scan_paths(paths)))
        from tensorcheck.checkpoints.live import load_live  # which imports NumPy

        live = load_live(target, selection)
        return scanner.report([with_records(scanner.scan_arrays(live, device))] if live.tensors else [])


@rare_collections()
def timeline(
    run: Any,
    *,
    loss: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    skip_files: Globs = (),
    config: Path | None = None,
    strict: bool | None = None,
    ignore: Globs = (),
    device: devices.Choice = "auto",
    threads: int | None = None,
    cache: Path | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> TimelineReport:
    """Scans a run's saves in the order of their steps, and finds the last one that is safe to resume from.

    `run` is the folder or URL that holds them, or a mapping from steps to live objects.
    `loss` names the series of its logs to judge, in place of the training loss. The other options are `scan`'s.
    """
    from tensorcheck.commands import timeline as command

    policy = policy_file.load(optional_path(config), strict, globs(ignore))
    if not isinstance(run, str | bytes | os.PathLike | Mapping):
        raise TypeError(f"expected a run's folder, or a mapping from steps to live objects, not {type(run).__name__}")
    if loss is not None and isinstance(run, Mapping):
        raise ValueError("loss names a series in a run's logs, and objects in memory have none")
    paths = None if isinstance(run, Mapping) else [as_typed(run)]
    with _opened(paths, device, threads, cache, scheduler, progress) as (reader, entries):
        scanner = Scanner(reader, entries, Selection(include, exclude, skip_files=skip_files), policy)
        if not isinstance(run, Mapping):
            return command.timeline(as_typed(run), scanner, loss)
        from tensorcheck.commands.timeline.live import timeline_of_objects  # which imports NumPy

        return timeline_of_objects(run, scanner, device)


@contextmanager
def _opened(
    paths: Sequence[str] | None,
    device: devices.Choice,
    threads: int | None,
    cache: Path | None,
    scheduler: str | None,
    progress: Progress | None,
) -> Iterator[tuple[Reader, Cache]]:
    if (cache, scheduler) != (None, None):
        if paths is None:
            raise ValueError("cache and scheduler are for files, not for arrays")
        if device not in ("auto", "cpu", "cuda"):
            raise ValueError("cache and scheduler go with the devices auto, cpu and cuda")
    with (
        closing(Cache(optional_path(cache))) as entries,
        reading(paths or (), device, threads, progress, scheduler) as reader,
    ):
        yield reader, entries
