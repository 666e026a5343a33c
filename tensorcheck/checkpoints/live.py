"""A live object as a checkpoint, whose tensors are read where they lie."""

from collections import defaultdict
from typing import Any

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.select import Selection
from tensorcheck.interop.arrays import is_a_piece, library_of, parts_of
from tensorcheck.interop.library import Library
from tensorcheck.interop.objects import NamedArrays
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Purpose, Tensor
from tensorcheck.storage.arrays import Array, Memory
from tensorcheck.words import counted


def load_live(target: Any, selection: Selection, names_parameters: bool = True) -> Combined:
    """Describes an object's arrays. Raises TypeError for what cannot be read, unless the selection leaves it out."""
    found, arrays = NamedArrays(target, names_parameters), dict[str, Array]()
    loans: set[tuple[Library, int | None]] = set()
    for name, x in found.arrays.items():
        try:
            for ending, part in parts_of(x).items():
                library = library_of(type(part))  # type: ignore[arg-type]
                arrays[name + ending] = array = library.view(part)
                loans.add((library, array.gpu))
        except TypeError as error:
            if selection.covers(name):
                raise TypeError(f"cannot scan {name!r}: {error}") from error
    for library, gpu in loans:
        if gpu is not None:
            library.lend(gpu)
    pieces = {name for name, x in found.arrays.items() if is_a_piece(x)}
    memories = {gpu: Memory(gpu, arrays) for gpu in {array.gpu for array in arrays.values()}}
    tensors, gaps = dict[str, Tensor](), list[NotChecked]()
    places = defaultdict[object, list[str]](list)
    for name, array in arrays.items():
        count = array.count
        if count or name not in pieces:  # a rank's piece may be empty
            tensors[name] = memories[array.gpu].tensor(name, array)
        if count:
            places[array.address, array.dtype, array.shape, array.strides].append(name)
    for name in found.of_optimizers & tensors.keys():
        tensors[name].purpose = Purpose.OPTIMIZER
    if pieces:
        reason = f"the other ranks' pieces of {counted(len(pieces), 'tensor')}; indices count within this rank's"
        gaps.append(NotChecked(path=None, reason=reason, blocking=False))
    return Combined(
        None,
        tensors=tensors,
        not_checked=tuple(gaps),
        is_nameless=found.is_lone,
        is_a_piece=bool(pieces),
        tied=[names for names in places.values() if len(names) > 1],
        parts=[("", Checkpoint(None))],
    )
