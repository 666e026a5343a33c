"""The kinds of step that llama.cpp's converter takes. Each applies to the names in which its pattern is found."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorcheck.encodings.views import Derived, Rewrite
from tensorcheck.records.tensors import Tensor

Order = NDArray[np.int64]


@dataclass
class Sizes:
    """What the steps may ask of the GGUF file and of the original's config. A lookup fails if either lacks it."""

    metadata: Mapping[str, str]  # without the architecture in front of each key
    config: Mapping[str, Any]
    kinds: Container[str]  # of the file's tensors: their names without `blk.N.` and `.weight`

    def __getitem__(self, key: str) -> int:
        return int(self.metadata[key])

    @property
    def heads(self) -> int:
        return self._of_every_layer("attention.head_count")

    @property
    def key_heads(self) -> int:
        key = "attention.head_count_kv"
        return self._of_every_layer(key) if key in self.metadata else self.heads

    def _of_every_layer(self, key: str) -> int:
        """Gives a count that all layers share. A list has 0 for a layer without attention."""
        (count,) = set(map(int, re.findall(r"[0-9]+", self.metadata[key]))) - {0}
        return count


@dataclass(frozen=True)
class Piece:
    """One of the original's tensors, or a part of it, on its way. `name` is what the name map will be asked for."""

    name: str
    derived: Derived
    part: str = ""
    expert: int | None = None
    spare_rows: tuple[int, int] = 0, 0  # how many the converter may cut off, before and after

    def but(self, **changes: Any) -> "Piece":
        return replace(self, derived=replace(self.derived, **changes))

    def taking(self, axis: int, choose: Callable[[Order], Order]) -> "Piece":
        axis %= len(self.derived.origin.shape)
        indices = np.arange(self.derived.origin.shape[axis]) if self.derived.order is None else self.derived.order
        return self.but(axis=axis, order=choose(indices).ravel())

    def tensor(self) -> Tensor:
        derived, name = self.derived, self.derived.origin.name + (self.part and f"[{self.part}]")
        is_as_stored = derived.order is None and not derived.rewrites and not derived.is_of_a_transpose
        return derived.origin if is_as_stored else derived.view(name)


@dataclass(frozen=True)
class Step:
    pattern: str

    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        """Raises LookupError, TypeError or ValueError if the tensor or the sizes are not as it needs them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Rename(Step):
    """Replaces the pattern. The new name may be GGUF's own, in which `blk.N.` stands for the layer."""

    replacement: str
    if_it_has: str = ""  # a kind of tensor, without which the step does nothing

    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        if self.if_it_has and self.if_it_has not in sizes.kinds:
            return [piece]
        return [replace(piece, name=_renamed(piece.name, self.pattern, self.replacement))]


class Drop(Step):
    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        return []


class Opaque(Step):
    """Marks a tensor that the converter changes in a way that no step describes."""

    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        raise LookupError


class Transpose(Step):
    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        return [piece.but(origin=piece.derived.origin.transposed(), is_of_a_transpose=True)]


@dataclass(frozen=True)
class Permute(Step):
    reorder: Callable[[Order, Sizes], Order]  # the indices along the axis
    axis: int = 0

    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        return [piece.taking(self.axis, lambda indices: self.reorder(indices, sizes))]


@dataclass(frozen=True)
class Split(Step):
    """Cuts its rows among kinds of GGUF's tensors. It does nothing unless the file has the first of those."""

    kinds: tuple[str, ...]
    cut: Callable[[Order, Sizes], Sequence[Order]] = lambda indices, _: np.split(indices, 2)
    axis: int = -2

    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        if self.kinds[0] not in sizes.kinds:
            return [piece]
        ending = "bias" if piece.name.endswith("bias") else "weight"
        parts = self.cut(np.arange(piece.derived.origin.shape[self.axis]), sizes)
        return [
            replace(piece, name=_renamed(piece.name, "", f"blk.N.{kind}.{ending}"), part=kind).but(
                axis=self.axis % len(piece.derived.origin.shape), order=indices.ravel()
            )
            for kind, indices in zip(self.kinds, parts, strict=True)
        ]


class TransposeEachHead(Step):
    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        return [piece.but(turned=piece.derived.taken_shape[0] // sizes.heads)]


class Stack(Step):
    """Makes a tensor one of a stack. The pattern finds the number of its place, which its name then loses."""

    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        number = re.findall(self.pattern, piece.name)[0]
        return [replace(piece, name=re.sub(self.pattern, "", piece.name, count=1), expert=int(number))]


@dataclass(frozen=True)
class Trim(Step):
    before: int = 0  # rows, at most
    after: int = 0

    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        return [replace(piece, spare_rows=(self.before, self.after))]


@dataclass(frozen=True)
class Compute(Step):
    rewrite: Callable[[Sizes], Rewrite]

    def apply(self, piece: Piece, sizes: Sizes) -> list[Piece]:
        rewrite = self.rewrite(sizes)
        if np.asarray(rewrite.factor, np.float32).shape not in ((), piece.derived.origin.shape[:-1]):
            raise ValueError
        return [piece if rewrite == Rewrite() else piece.but(rewrites=(*piece.derived.rewrites, rewrite))]


def _renamed(name: str, pattern: str, replacement: str) -> str:
    if not replacement.startswith("blk.N."):
        return re.sub(pattern, replacement, name, count=1)
    return replacement.replace("N", re.findall(r"(?:\A|\.)([0-9]+)\.", name)[0], 1)
