"""Arithmetic on a short, fixed row of numbers, as in NumPy, that emits vector instructions as it goes.

Decoders shuffle bits between lanes, for which LLVM's loop vectoriser finds no good code. A GPU's compiler turns the
same vectors into plain instructions.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

from tensorcheck.devices.jit.codec import HALF, HALF_TO_SINGLE, SINGLE, WIDENING

WIDTH = 16  # lanes in a vector
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()

Other: TypeAlias = "Lanes | float | Sequence[float]"


class Machine(NamedTuple):
    """What a device's instructions can do."""

    is_gpu: bool
    has_halves: bool  # whether it widens F16
    has_short_tables: bool  # whether it looks up entries in a register, but only among half of `WIDTH`


class Builder(ir.IRBuilder):  # type: ignore[misc]
    machine: Machine


def _operator(of_integers: str | None, of_floats: str = "") -> Callable[["Lanes", Other], "Lanes"]:
    """An operator of `Lanes`, from the names of the builder's methods. Without the first, integers become floats."""

    def combined(self: "Lanes", other: Other) -> "Lanes":
        a, b = self._alike(self if of_integers else self.floats(), other)
        emit = getattr(self.builder, of_integers if of_integers and a.kind != F32 else of_floats)
        return Lanes(self.builder, [emit(*pair) for pair in zip(a.vectors, b.vectors, strict=True)])

    return combined


@dataclass
class Lanes:
    """Integers of 32 bits, floats, or one address. A single number combines with any number of lanes."""

    builder: Builder
    vectors: list[Any]

    def __len__(self) -> int:
        return sum(vector.type.count for vector in self.vectors)

    @property
    def kind(self) -> Any:
        return self.vectors[0].type.element

    @property
    def scalar(self) -> Any:
        return self.builder.extract_element(self.vectors[0], I32(0))

    @classmethod
    def of(cls, builder: Builder, scalars: Sequence[Any]) -> "Lanes":
        vectors = []
        for some in _in_vectors(scalars):
            vector = ir.VectorType(some[0].type, len(some))(ir.Undefined)
            for lane, scalar in enumerate(some):
                vector = builder.insert_element(vector, scalar, I32(lane))
            vectors.append(vector)
        return cls(builder, vectors)

    def constants(self, numbers: Sequence[float], kind: Any) -> "Lanes":
        cast = float if kind == F32 else int
        vectors = (ir.VectorType(kind, len(some))([cast(x) for x in some]) for some in _in_vectors(numbers))
        return Lanes(self.builder, list(vectors))

    def take(self, indices: Iterable[int]) -> "Lanes":
        """Gives the lanes at these indices, each `WIDTH` of which must draw on at most two vectors of one length."""
        vectors = []
        for some in _in_vectors(list(indices)):
            low, high = min(some) // WIDTH, max(some) // WIDTH
            places = [i - low * WIDTH if i // WIDTH == low else i - high * WIDTH + WIDTH for i in some]
            mask = ir.VectorType(I32, len(some))(places)
            vectors.append(self.builder.shuffle_vector(self.vectors[low], self.vectors[high], mask))
        return Lanes(self.builder, vectors)

    def repeat(self, times: int) -> "Lanes":
        return self if times == 1 else self.take(i // times for i in range(len(self) * times))

    def scalars(self) -> list[Any]:
        extract = self.builder.extract_element
        return [extract(vector, I32(lane)) for vector in self.vectors for lane in range(vector.type.count)]

    def pick(self, indices: "Lanes") -> "Lanes":
        """Takes it as a table of `WIDTH` entries, which stays in registers."""
        if not self.builder.machine.has_short_tables:
            return self._entries(indices)
        half = WIDTH // 2
        low, high = self.take(range(half)), self.take(range(half, WIDTH))
        parts = []
        for start in range(0, len(indices), half):
            some = indices.take(range(start, start + half))
            parts.append(some.choose("<", half, low._entries(some % half), high._entries(some % half)))
        return joined(parts)

    def _entries(self, indices: "Lanes") -> "Lanes":
        return Lanes.of(self.builder, [self.builder.extract_element(self.vectors[0], i) for i in indices.scalars()])

    def converted(self, instruction: str, kind: Any) -> "Lanes":
        convert = getattr(self.builder, instruction)
        return Lanes(self.builder, [convert(v, ir.VectorType(kind, v.type.count)) for v in self.vectors])

    def floats(self) -> "Lanes":
        return self if self.kind == F32 else self.converted("sitofp", F32)

    def low_bits(self, count: int) -> "Lanes":
        return self & (1 << count) - 1

    def signed_bytes(self) -> "Lanes":
        return self.converted("trunc", I8).converted("sext", I32)

    def as_singles(self) -> "Lanes":
        return self.converted("bitcast", F32)

    def as_halves(self) -> "Lanes":
        """Takes the low 16 bits for an F16."""
        if self.builder.machine.has_halves:
            return self.converted("trunc", I16).converted("bitcast", ir.HalfType()).converted("fpext", F32)
        top_exponent = (self & HALF.infinity).choose("==", HALF.infinity, SINGLE.infinity, 0)
        fields = (self & HALF.sign) << 16 | top_exponent | (self & HALF.magnitude) << WIDENING
        return fields.as_singles() * HALF_TO_SINGLE

    def choose(self, comparison: str, other: Other, then: Other, otherwise: Other) -> "Lanes":
        """Gives `then` where the comparison of unsigned integers holds, and `otherwise` elsewhere."""
        left, right = self._alike(self, other)
        tests = map(partial(self.builder.icmp_unsigned, comparison), left.vectors, right.vectors)
        a, b = self._alike(then, otherwise, len(left))
        return Lanes(self.builder, list(map(self.builder.select, tests, a.vectors, b.vectors)))

    def _alike(self, a: Other, b: Other, least: int = 1) -> tuple["Lanes", "Lanes"]:
        """Gives both one kind and one length."""
        kinds = [x.kind if isinstance(x, Lanes) else F32 if isinstance(x, float) else None for x in (a, b)]
        kind = F32 if F32 in kinds else kinds[0] or kinds[1] or I32
        count = max(least, *(len(x) for x in (a, b) if not isinstance(x, int | float)), 1)

        def fitted(x: Other) -> Lanes:
            if not isinstance(x, Lanes):
                return self.constants([x] * count if isinstance(x, int | float) else x, kind)
            x = x.floats() if kind == F32 else x
            return x if len(x) == count else x.take([0] * count)

        return fitted(a), fitted(b)

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__, __mod__ = _operator(None, "fdiv"), _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")


def joined(parts: Iterable[Lanes]) -> Lanes:
    """Puts parts of one length end to end."""
    first, *rest = parts
    vectors = [vector for part in (first, *rest) for vector in part.vectors]
    while len(vectors) > 1 and vectors[0].type.count < WIDTH:
        count = 2 * vectors[0].type.count
        both = ir.VectorType(I32, count)(list(range(count)))
        vectors = [first.builder.shuffle_vector(a, b, both) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return Lanes(first.builder, vectors)


def _in_vectors(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + WIDTH] for start in range(0, len(items), WIDTH)]
