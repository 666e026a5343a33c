"""The dtypes that are read, one row each: the 22 of safetensors, and complex128."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

BYTE_GROUP = 4  # so many values of any dtype fill whole bytes


class Kind(Enum):
    BOOL = auto()
    UNSIGNED = auto()
    SIGNED = auto()
    FLOAT = auto()
    COMPLEX = auto()


class Specials(Enum):
    """How a float format spells NaN and Inf."""

    NONE = auto()
    IEEE = auto()  # the top exponent is Inf with a zero mantissa, and NaN with any other
    ALL_ONES_NAN = auto()  # no Inf; the largest magnitude is NaN
    NEGATIVE_ZERO_NAN = auto()  # no Inf; the pattern of -0 is NaN


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    numpy_name: str  # as NumPy or ml_dtypes calls it
    kind: Kind
    bits: int  # that one value takes up in memory
    exponent: int = 0
    mantissa: int = 0
    bias: int = 0
    specials: Specials = Specials.NONE

    def __repr__(self) -> str:
        return f"{self.name}/{self.bits}"

    def __reduce__(self) -> str:
        """Rows are compared by identity, so a pickle holds only the name."""
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.BOOL, Kind.UNSIGNED, Kind.SIGNED)

    @property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @property
    def real(self) -> "DType":
        """The dtype of a complex value's two parts. Any other dtype is its own."""
        return F32 if self is C64 else F64 if self is C128 else self

    @property
    def is_sub_byte(self) -> bool:
        """Whether it is F4 or F6, even where each value is given a byte."""
        return self.kind is Kind.FLOAT and self.exponent + self.mantissa < 7

    @property
    def widened(self) -> "DType":
        """The dtype of 64 bits that holds each of its values exactly."""
        return U64 if self is U64 else I64 if self.is_integer else F64

    @cached_property
    def largest(self) -> float:
        """The largest finite value of a float format."""
        past_finite = {Specials.IEEE: 1 << self.mantissa, Specials.ALL_ONES_NAN: 1}.get(self.specials, 0)
        exponent, mantissa = divmod((1 << self.exponent + self.mantissa) - 1 - past_finite, 1 << self.mantissa)
        return math.ldexp(1 + mantissa / (1 << self.mantissa), exponent - self.bias)

    @property
    def smallest(self) -> float:
        """The smallest positive value of a float format that has a zero."""
        return math.ldexp(1, 1 - self.bias - self.mantissa)

    def size(self, count: int) -> int:
        """The bytes that `count` values take up."""
        return count * self.bits // 8


MAX_VALUE_BYTES = 16  # of any dtype

BOOL = DType("BOOL", "bool", Kind.BOOL, 8)
U8 = DType("U8", "uint8", Kind.UNSIGNED, 8)
U16 = DType("U16", "uint16", Kind.UNSIGNED, 16)
U32 = DType("U32", "uint32", Kind.UNSIGNED, 32)
U64 = DType("U64", "uint64", Kind.UNSIGNED, 64)
I8 = DType("I8", "int8", Kind.SIGNED, 8)
I16 = DType("I16", "int16", Kind.SIGNED, 16)
I32 = DType("I32", "int32", Kind.SIGNED, 32)
I64 = DType("I64", "int64", Kind.SIGNED, 64)
F64 = DType("F64", "float64", Kind.FLOAT, 64, 11, 52, 1023, Specials.IEEE)
F32 = DType("F32", "float32", Kind.FLOAT, 32, 8, 23, 127, Specials.IEEE)
F16 = DType("F16", "float16", Kind.FLOAT, 16, 5, 10, 15, Specials.IEEE)
BF16 = DType("BF16", "bfloat16", Kind.FLOAT, 16, 8, 7, 127, Specials.IEEE)
F8_E5M2 = DType("F8_E5M2", "float8_e5m2", Kind.FLOAT, 8, 5, 2, 15, Specials.IEEE)
F8_E4M3 = DType("F8_E4M3", "float8_e4m3fn", Kind.FLOAT, 8, 4, 3, 7, Specials.ALL_ONES_NAN)
F8_E4M3FNUZ = DType("F8_E4M3FNUZ", "float8_e4m3fnuz", Kind.FLOAT, 8, 4, 3, 8, Specials.NEGATIVE_ZERO_NAN)
F8_E5M2FNUZ = DType("F8_E5M2FNUZ", "float8_e5m2fnuz", Kind.FLOAT, 8, 5, 2, 16, Specials.NEGATIVE_ZERO_NAN)
F8_E8M0 = DType("F8_E8M0", "float8_e8m0fnu", Kind.FLOAT, 8, 8, 0, 127, Specials.ALL_ONES_NAN)
F6_E2M3 = DType("F6_E2M3", "float6_e2m3fn", Kind.FLOAT, 6, 2, 3, 1)
F6_E3M2 = DType("F6_E3M2", "float6_e3m2fn", Kind.FLOAT, 6, 3, 2, 3)
F4 = DType("F4", "float4_e2m1fn", Kind.FLOAT, 4, 2, 1, 1)
C64 = DType("C64", "complex64", Kind.COMPLEX, 64)
C128 = DType("C128", "complex128", Kind.COMPLEX, 128)

DTYPES = {row.name: row for row in list(globals().values()) if isinstance(row, DType)}
SAFETENSORS_DTYPES = {name: row for name, row in DTYPES.items() if row is not C128}
ARITHMETIC = frozenset((F16, BF16, F32, F64))  # the floats to which results can be rounded
_NICKNAMES = {"half": "f16", "double": "f64", "e5m2": "f8_e5m2"} | dict.fromkeys(
    ("e4m3", "e4m3fn", "f8_e4m3fn", "float8_e4m3"), "f8_e4m3"
)


@lru_cache
def dtype_named(name: str) -> DType | None:
    """Finds a dtype by any of its spellings: F16, fp16, float16 or torch.float16."""
    spelled = name.strip().lower().removeprefix("torch.").replace("fp", "f").replace("-", "_")
    spelled = _NICKNAMES.get(spelled, spelled)
    return next((row for row in DTYPES.values() if spelled in (row.name.lower(), row.numpy_name)), None)
