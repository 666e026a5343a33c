"""`diff`, `kl` and `norm`, which measure tensors."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast, get_args

from tensorcheck import devices
from tensorcheck.api.arguments import Globs, Path, bound, globs, optional_path, paths_or_object
from tensorcheck.checkpoints.combine import Combined, load_all
from tensorcheck.checkpoints.live import load_live
from tensorcheck.checkpoints.pair import Side
from tensorcheck.checkpoints.select import Selection
from tensorcheck.collector import rare_collections
from tensorcheck.commands import diff as diff_command
from tensorcheck.commands import kl as kl_command
from tensorcheck.commands import norm as norm_command
from tensorcheck.execution.run import Progress, Reader, reading
from tensorcheck.formulas.pnorm import checked_p
from tensorcheck.records import NotChecked
from tensorcheck.records.comparisons import Allowance, DiffReport, KlInput, KlReport
from tensorcheck.records.operators import NormReport
from tensorcheck.storage.arrays import Memory
from tensorcheck.words import listed


@rare_collections()
def diff(
    a: Any,
    b: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_rel_l2: float | None = None,
    adapter: Path | None = None,
    rename: Mapping[str, str] | None = None,
    include: Globs = (),
    exclude: Globs = (),
    ignore: Globs = (),
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Says how far each tensor of `b` is from that of `a`. Each is a path, a URL or a live object.

    With no bound, it passes only if all values are equal. `adapter` checks that `b` is `a` with that LoRA merged in.
    `rename` pairs names as if those of `a` had each value in place of its key. Configs and tokenizers are compared
    too, and `ignore` names rules to suppress.
    """
    allowance = Allowance(bound("rtol", rtol), bound("atol", atol), bound("max_rel_l2", max_rel_l2))
    selection, renames = Selection(include, exclude), list((rename or {}).items())
    sides = _side(a, selection), _side(b, selection)
    with _reading(sides, device, threads, progress) as reader:
        return diff_command.diff(*sides, allowance, selection, renames, optional_path(adapter), globs(ignore), reader)


@rare_collections()
def kl(
    reference: Any,
    other: Any,
    *,
    input: KlInput = "logits",
    max_mean: float | None = None,
    mask: str | None = None,
    bins: int | None = None,
    rename: Mapping[str, str] | None = None,
    include: Globs = (),
    exclude: Globs = (),
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> KlReport:
    """Measures KL(reference || other) for each row of logits. Each is a path, a URL or a live object.

    `mask` names a tensor of the reference whose zeros mark the rows to skip. With `input="histogram"` it compares the
    distributions of two models' weights, in so many `bins`. Rows fail above a mean of `max_mean`, by default 1 nat.
    """
    if input not in get_args(KlInput):
        raise ValueError(f"input must be one of {', '.join(get_args(KlInput))}, not {input!r}")
    if not isinstance(mask, str | None):
        raise TypeError('mask must be the name of a tensor of the reference, as in {"logits": x, "mask": m}')
    if bins is not None and not 2 <= bins <= kl_command.MAX_BINS:
        raise ValueError(f"bins must be from 2 to {kl_command.MAX_BINS:,}, not {bins}")
    wanted = kl_command.KlOptions(input, mask, bound("max_mean", max_mean, may_be_inf=True), bins)
    selection, renames = Selection(include, exclude, "--tensor"), list((rename or {}).items())
    sides = _side(reference, selection), _side(other, selection)
    with _reading(sides, device, threads, progress) as reader:
        return kl_command.kl(*sides, wanted, selection, renames, reader)


@rare_collections()
def norm(
    target: Any,
    p: float = 2,
    *,
    squared: bool = False,
    axis: int | None = None,
    keepdim: bool = False,
    decoded: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> NormReport:
    """Gives each tensor's p-norm, and the norm of all as one vector. `target` is what `scan` takes."""
    wanted = norm_command.NormOptions(checked_p(float(p)), squared, axis, keepdim, decoded)
    selection = Selection(include, exclude)
    paths, target = paths_or_object(target)
    inputs = _selected(_live(target, selection, True), selection) if paths is None else load_all(paths, selection)
    with _reading(paths or [inputs], device, threads, progress) as reader:
        return norm_command.norm(inputs, wanted, selection, reader)


def _side(given: Any, selection: Selection) -> Side:
    """Gives one side of a comparison. An optimizer's state keeps its numbers, under which a file has it too."""
    paths, target = paths_or_object(given)
    if paths is not None and len(paths) != 1:
        raise ValueError(f"each side is one path or one object, and not {len(paths)} paths")
    return paths[0] if paths else _live(target, selection, names_parameters=False)


def _live(target: Any, selection: Selection, names_parameters: bool) -> Combined:
    live = replace(load_live(target, selection, names_parameters), path=f"{type(target).__name__} in memory")
    if live.tensors:
        return live
    gap = NotChecked(path=live.path, reason="it holds no array", blocking=True)
    return replace(live, not_checked=(*live.not_checked, gap))


def _selected(live: Combined, selection: Selection) -> Combined:
    """Applies the selection to a live object. A tied weight counts once in the total, as it does in clipping."""
    tensors = selection.of(list(live.tensors.values()))
    again = [name for names in live.tied for name in list(filter(selection.covers, names))[1:]]
    tied = [NotChecked(path=None, reason=f"{listed(again)}: tied to another", blocking=False)] if again else []
    arrays = [tensor for tensor in tensors if tensor.name not in again]
    return replace(live, arrays=arrays, not_checked=(*live.not_checked, *tied, *selection.gaps()))


def _reading(
    sides: Sequence[Side], device: devices.Choice, threads: int | None, progress: Progress | None
) -> AbstractContextManager[Reader]:
    """Opens a reader. `auto` takes the first GPU that holds an array, and what lies elsewhere is copied there."""
    tensors = (tensor for side in sides if isinstance(side, Combined) for tensor in side.tensors.values())
    gpus = {cast(Memory, tensor.extents[0].source).gpu for tensor in tensors if tensor.path is None}
    gpu = min((gpu for gpu in gpus if gpu is not None), default=None)
    return reading([side for side in sides if isinstance(side, str)], device, threads, progress, gpu=gpu)
