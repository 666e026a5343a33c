"""`seal`, `repair` and `show`, which take only saved checkpoints."""

from typing import Literal

from tensorcheck import devices
from tensorcheck.api.arguments import Globs, Path, globs, optional_path
from tensorcheck.collector import rare_collections
from tensorcheck.commands import policy_file
from tensorcheck.commands import repair as repairing
from tensorcheck.commands import seal as sealing
from tensorcheck.commands import show as showing
from tensorcheck.commands.repair.places import target_for, tree_at
from tensorcheck.execution.run import Progress, reading
from tensorcheck.paths import as_typed
from tensorcheck.records.comparisons import CloseUp, TreeReport
from tensorcheck.records.repairs import RepairReport
from tensorcheck.records.seals import SealReport


@rare_collections()
def seal(
    path: Path,
    *,
    force: bool = False,
    config: Path | None = None,
    strict: bool | None = None,
    ignore: Globs = (),
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> SealReport:
    """Scans a file or a folder and, if it passes, writes the hashes of its bytes beside it.

    `force` seals it even if it does not pass, and replaces an older seal. Raises TensorcheckError if no seal can
    be written there.
    """
    given, policy = as_typed(path), policy_file.load(optional_path(config), strict, globs(ignore))
    place = sealing.place_for(given, force)
    with reading([given], device, threads, progress) as reader:
        return sealing.seal(given, place, policy, force, reader)


@rare_collections()
def repair(
    path: Path,
    out: Path,
    *,
    source: Path | None = None,
    fill: Literal["zero"] | None = None,
    force: bool = False,
    config: Path | None = None,
    strict: bool | None = None,
    ignore: Globs = (),
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> RepairReport:
    """Writes a repaired copy of a file or a folder to `out`, and scans that. `path` is never written to.

    `source` is the command's `--from`. Raises TensorcheckError if the copy cannot be written, or would replace
    something without `force`.
    """
    if fill not in (None, "zero"):
        raise ValueError(f"fill must be 'zero' or None, not {fill!r}")
    policy = policy_file.load(optional_path(config), strict, globs(ignore))
    given, source = as_typed(path), optional_path(source)
    tree, options = tree_at(given), repairing.RepairOptions(source, fill is not None, force, policy)
    with reading([given] if source is None else [given, source], device, threads, progress) as reader:
        return repairing.repair(tree, target_for(tree, as_typed(out)), options, reader)


@rare_collections()
def show(
    path: Path,
    tensor: str | None = None,
    *,
    decoded: bool = False,
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> TreeReport | CloseUp:
    """Lists a checkpoint's tensors, and reads no value; or gives one tensor's histogram and its bad values."""
    given = as_typed(path)
    with reading([given], device, threads, progress) as reader:
        return showing.show(given, tensor, decoded, reader)
