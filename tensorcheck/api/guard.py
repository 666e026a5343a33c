"""Checks thousands of live tensors at every step of a run."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

from tensorcheck.api.arguments import Globs, paths_or_object
from tensorcheck.api.results import FinitenessResult
from tensorcheck.checkpoints.select import Selection
from tensorcheck.devices.runtime.threads import thread_count
from tensorcheck.execution.norms import NormPlan, Norms
from tensorcheck.interop.arrays import library_of, parts_of, places_of
from tensorcheck.interop.library import Library
from tensorcheck.interop.objects import NamedArrays, NamedParameters
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import masks, roles
from tensorcheck.storage.arrays import Array
from tensorcheck.words import counted, listed, number, printable


class _MaskFinder:
    """Tells the masks and bounds among a plan's floats. It reads one only if its name or its norm suggests a mask."""

    def __init__(self, floats: Sequence[Tensor]) -> None:
        self._bounds = {place for place, tensor in enumerate(floats) if roles.is_bound(tensor)}
        self._candidates = {place: tensor for place, tensor in enumerate(floats) if masks.may_be_a_mask(tensor)}
        self._named = {place for place, tensor in self._candidates.items() if roles.is_named_a_mask(tensor)}
        self._known: dict[tuple[int, bool], bool] = {}  # by place, and by whether it was finite when it was read

    def places(self, norms: Sequence[float], values: Sequence[Any]) -> set[int]:
        found = set(self._bounds)
        for place in self._named.union(place for place in self._candidates if norms[place] >= masks.SMALLEST_FILL):
            is_finite = math.isfinite(norms[place])
            # An earlier step's values excuse an Inf only if the name agrees.
            if (place, is_finite) not in self._known or not (is_finite or place in self._named):
                self._known[place, is_finite] = self._is_mask(place, values)
            if self._known[place, is_finite]:
                found.add(place)
        return found

    def _is_mask(self, place: int, values: Sequence[Any]) -> bool:
        from tensorcheck.checkpoints.live import load_live  # most guards never get here
        from tensorcheck.devices.cpu.device import Cpu
        from tensorcheck.execution.reread import statistics_of
        from tensorcheck.execution.run import Reader

        tensor = self._candidates[place]
        live = load_live({tensor.name: values[place]}, Selection())
        found = statistics_of(live.tensors[tensor.name], Reader(Cpu(), threads=0))
        return masks.is_a_sound_mask(tensor, found)


@dataclass(frozen=True)
class _GuardPlan:
    """How to check the floats among some tensors. Integers are always finite, and have no part in a norm."""

    norms: NormPlan
    is_taken: list[bool]  # for each of the tensors; the other lists are of those that are taken
    names: list[str]
    in_total: list[bool]  # unless it is tied to an earlier one
    masks: _MaskFinder
    loans: set[tuple[Library, int]]  # each library whose stream must be waited for, with its GPU


class GuardResult(FinitenessResult):
    """What one check found. The host waits for a GPU when the first of these attributes is read."""

    def __init__(self, plan: _GuardPlan, finish: Callable[[], Norms], tensors: Sequence[Any]) -> None:
        """`tensors` are those that were checked, or none if they are gradients, of which none is a mask."""
        self._plan, self._finish, self._tensors = plan, finish, tensors

    @cached_property
    def _found(self) -> Norms:
        return self._finish()

    @cached_property
    def _masks(self) -> set[int]:
        return self._plan.masks.places(self._found.norms, list(compress(self._tensors, self._plan.is_taken)))

    @property
    def finite(self) -> bool:
        """Whether no tensor holds a NaN or an Inf."""
        return not self.bad

    @cached_property
    def bad(self) -> list[str]:
        """The names of those that do. A mask may hold -Inf, and a bound Inf. Gradients come last layer first."""
        if all(self._found.is_finite):
            return []
        rows = enumerate(zip(self._plan.names, *self._found, strict=True))
        names = [
            name
            for place, (name, norm, is_finite) in rows
            if not is_finite and (math.isnan(norm) or place not in self._masks)
        ]
        return names if self._tensors else names[::-1]

    @cached_property
    def norm(self) -> float:
        """The L2 norm of all as one vector, which is what clipping needs. A tied tensor counts once."""
        in_total = self._plan.in_total.copy()
        for place in self._masks:
            in_total[place] = False
        norms = list(compress(self._found.norms, in_total))
        return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)

    @cached_property
    def norms(self) -> Mapping[str, float]:
        """The L2 norm of each, by name."""
        return dict(zip(self._plan.names, self._found.norms, strict=True))

    def __repr__(self) -> str:
        tensors = counted(len(self._plan.names), "tensor")
        if self.finite:
            return f"PASS  {tensors}  total L2 norm {number(self.norm)}"
        return f"FAIL  NaN or Inf in {len(self.bad):,} of {tensors}: {printable(listed(self.bad))}"


class Guard:
    """Checks the finiteness and the L2 norms of a live object's tensors, where they lie, as often as it is asked.

    It plans once, and again only if the object has come to hold tensors of other names or layouts.
    """

    _follows_gradients = False
    _plan: _GuardPlan

    def __init__(self, tensors: Any, *, include: Globs = (), exclude: Globs = (), threads: int | None = None) -> None:
        paths, self._target = paths_or_object(tensors)
        if paths is not None:
            raise TypeError("a Guard is for tensors in memory; `scan` reads files" if paths else "no tensor was given")
        self._selection, self._threads = Selection(include, exclude), thread_count(threads)
        self._search()
        if problem := next((gap.reason for gap in self._selection.gaps() if gap.blocking), None):
            raise ValueError(problem.replace("--", "", 1))
        self._planned_for: object = None
        self._addresses: list[int] = []

    @staticmethod
    def gradients(model: Any, *, include: Globs = (), exclude: Globs = (), threads: int | None = None) -> "Guard":
        """Follows the gradients of a module's or an optimizer's parameters, or of any that are given.

        They may be allocated anew at each step. A parameter that has none is left out of that check.
        """
        return _GradientGuard(model, include=include, exclude=exclude, threads=threads)

    def check(self) -> GuardResult:
        """Queues the work behind that of the tensors' library, and returns without waiting for a GPU."""
        names, tensors = self._current()
        places = places_of(tensors)
        if places and (names, places.layouts) == self._planned_for:
            if places.addresses != self._addresses:
                self._plan.norms.move(list(compress(places.addresses, self._plan.is_taken)))
            arrays = []
        else:
            arrays = list(_views(names, tensors))  # which keep any copies alive until the work is queued
            self._plan = _plan(names, tensors, arrays, may_hold_masks=not self._follows_gradients)
            is_in_place = places and places.addresses == [array.address for array in arrays]
            self._planned_for = (names, places.layouts) if places and is_in_place else None
        self._addresses = places.addresses if places else []
        if not self._plan.names:
            warnings.warn(f"there are no {'gradients' if self._follows_gradients else 'floats'} to check", stacklevel=2)
        for library, gpu in self._plan.loans:
            library.lend(gpu)
        finish = self._plan.norms.start(self._threads)
        for library, gpu in self._plan.loans:
            library.take_back(gpu)
        return GuardResult(self._plan, finish, () if self._follows_gradients else tensors)

    def _search(self) -> None:
        self._found = (NamedParameters if self._follows_gradients else NamedArrays)(self._target)
        self._names = [name for name in self._found.arrays if self._selection.takes(name)]
        self._tensors = [self._found.arrays[name] for name in self._names]

    def _current(self) -> tuple[list[str], list[Any]]:
        if not self._found.is_current:
            self._search()
        return self._names, self._tensors


class _GradientGuard(Guard):
    _follows_gradients = True

    def _current(self) -> tuple[list[str], list[Any]]:
        names, parameters = super()._current()
        try:
            gradients = list(map(attrgetter("grad"), parameters))
        except AttributeError as error:
            raise TypeError(f"expected parameters that have gradients: {error}") from None
        has_one = list(map(is_not, gradients, repeat(None)))
        return list(compress(names, has_one)), list(compress(gradients, has_one))


def _views(names: Sequence[str], tensors: Sequence[Any]) -> Iterator[Array]:
    for name, x in zip(names, tensors, strict=True):
        try:
            yield library_of(type(x)).view(parts_of(x)[""])  # type: ignore[arg-type]
        except TypeError as error:
            raise TypeError(f"cannot check {name!r}: {error}") from error


def _plan(names: Sequence[str], tensors: Sequence[Any], arrays: Sequence[Array], may_hold_masks: bool) -> _GuardPlan:
    is_taken = [not array.dtype.is_integer for array in arrays]
    floats = list(compress(arrays, is_taken))
    described = [Tensor(name, x.dtype, x.shape) for name, x in zip(compress(names, is_taken), floats, strict=True)]
    firsts = {(x.address, x.dtype, x.shape, x.strides): number for number, x in reversed(list(enumerate(floats)))}
    counted_once = set(firsts.values())
    places: set[tuple[type, int | None]] = {(type(x), array.gpu) for x, array in zip(tensors, arrays, strict=True)}
    return _GuardPlan(
        norms=NormPlan(floats),
        is_taken=is_taken,
        names=[tensor.name for tensor in described],
        in_total=[number in counted_once for number in range(len(floats))],
        masks=_MaskFinder(described if may_hold_masks else ()),
        loans={(library_of(kind), gpu) for kind, gpu in places if gpu is not None},
    )
