"""ONNX's tensors, whose values are raw bytes, a list of numbers, or a range of another file."""

import math
import posixpath
import re
from collections import defaultdict
from typing import cast

from tensorcheck import dtypes as d
from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.base import Header, Names, Neighbourhood, Skipped, cut_off, damage, leads_out
from tensorcheck.formats.onnx.schema import PAIR, SparseProto, TensorProto
from tensorcheck.formats.protobuf import SIZED, VARINT, Field, Message, Wire
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Packing, Tensor
from tensorcheck.words import counted, listed

STRING = 8  # a dtype
IS_EXTERNAL = 1  # a location
DTYPES = {
    1: d.F32,
    2: d.U8,
    3: d.I8,
    4: d.U16,
    5: d.I16,
    6: d.I32,
    7: d.I64,
    9: d.BOOL,
    10: d.F16,
    11: d.F64,
    12: d.U32,
    13: d.U64,
    14: d.C64,
    15: d.C128,
    16: d.BF16,
    17: d.F8_E4M3,
    18: d.F8_E4M3FNUZ,
    19: d.F8_E5M2,
    20: d.F8_E5M2FNUZ,
    23: d.F4,
    24: d.F8_E8M0,
    27: d.F6_E2M3,
    28: d.F6_E3M2,
}
# The bits of each packed type. These are read as bytes, but for floats that fill whole ones.
PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}
LISTS = {  # that hold the values of these dtypes, if they are not raw; those of the others are in INT32S
    d.F32: TensorProto.FLOATS,
    d.F64: TensorProto.DOUBLES,
    d.I64: TensorProto.INT64S,
    d.U32: TensorProto.UINT64S,
    d.U64: TensorProto.UINT64S,
}
UNCHECKED_FIELDS = {TensorProto.EXTERNAL, *TensorProto.VARINT_LISTS}  # by the schema
EXTERNAL_KEYS = re.compile("location|offset|length|checksum|basepath|prepacked.*")  # the last are ONNX Runtime's
MAX_HELD = 4096  # bytes of varints that are unpacked with the header
ELSEWHERE = "Loaders refuse it, and it was not opened. Save the model again, with its data beside it."


class Tensors:
    """Collects a model's tensors in a header. Call `find_external_data` once all have been added."""

    def __init__(self, wire: Wire, folder: Neighbourhood) -> None:
        self.wire, self.folder, self.header, self.names = wire, folder, Header(), Names()
        self.external: dict[str, list[Tensor]] = defaultdict(list)  # by their files
        self.external_bytes = 0
        self.cut: list[str] = []

    def add(self, field: Field, name: str | None = None) -> str:
        """Adds a tensor under this name or else its own, and gives the name."""
        wire, message = self.wire, self.wire.message(field, TensorProto.SCHEMA)
        name = self.names.unique(wire.text(message[TensorProto.NAME]) if name is None else name)
        code, shape = wire.integer(message[TensorProto.TYPE]), tuple(wire.integers(message[TensorProto.SHAPE]))
        is_cut, dtype, has_shape = field.stop > wire.part.size, DTYPES.get(code), min(shape, default=0) >= 0
        if PACKED_BITS.get(code) == 6 and message[TensorProto.INT32S] and not message[TensorProto.RAW]:
            dtype = d.U8  # since the list has a number for each value
        elif code in PACKED_BITS and (not dtype or math.prod(shape) * PACKED_BITS[code] % 8) and has_shape:
            dtype, shape = d.U8, (-(-math.prod(shape) * PACKED_BITS[code] // 8),)
        if dtype and has_shape:
            tensor = Tensor(name, dtype, shape, (wire.part.extent(),), is_readable=False)
            self.header.tensors.append(tensor)
            if is_cut:
                self.cut.append(name)
            elif problem := self._place(tensor, message):
                self.header.flaws.append(damage(problem, name))
        elif is_cut or (code == STRING and len(message[TensorProto.STRINGS]) == math.prod(shape)):
            self._check_unused(message, None)
        elif dtype or code in (0, STRING, *PACKED_BITS):
            self.header.flaws.append(damage(f"Its shape {list(shape)} and its type {code} do not fit its values", name))
        else:
            reason = f"{name}: its values are of ONNX's type {code}, which is not read"
            self.header.skipped.append(Skipped(reason, has_numbers=True))
        return name

    def add_sparse(self, field: Field, name: str | None = None) -> None:
        message = self.wire.message(field, SparseProto.SCHEMA)
        for values in message[SparseProto.VALUES]:
            name = self.add(values, name)
        for indices in message[SparseProto.INDICES]:
            self.add(indices, f"{name}.indices")

    def add_floats(self, fields: list[Field], name: str, is_scalar: bool = False) -> None:
        part = self.wire.joined(fields)
        if not is_scalar or part.size == 4:
            shape = () if is_scalar else (part.size // 4,)
            self.header.tensors.append(Tensor(self.names.unique(name), d.F32, shape, (part.extent(),)))

    def _place(self, tensor: Tensor, message: Message) -> str | None:
        """Gives the tensor its extent, or says what is wrong."""
        if not tensor.count and not limits.is_possible(tensor.shape, tensor.dtype.size(1)):
            return f"No tensor has the shape {list(tensor.shape)}"
        if self.wire.integer(message[TensorProto.LOCATION]) == IS_EXTERNAL:
            self._check_unused(message, TensorProto.EXTERNAL)
            return self._note_external(tensor, message)
        raw, size = message[TensorProto.RAW], tensor.size
        number = TensorProto.RAW if raw else LISTS.get(tensor.dtype.real, TensorProto.INT32S)
        self._check_unused(message, number if len(message[number]) == 1 else None)
        part = self.wire.joined(raw[-1:] or message[number])
        extent = part.extent() if part.size == size else None
        if number in TensorProto.VARINT_LISTS:
            packing = cast(Packing, f"varint{max(tensor.dtype.size(1), 1)}")
            if part.held or part.size <= MAX_HELD:
                values = part.holding(self.wire.read(part.offset, part.size)) if not part.held else part
                unpacked = values.unpacked(packing)
                extent = unpacked.extent() if unpacked and unpacked.size == size else None
            else:
                extent = Extent(part.member(size, packing), 0) if 0 < size <= 8 * part.size else None
        if not extent:
            return f"It does not have the {counted(tensor.count, 'value')} that its shape {list(tensor.shape)} takes"
        tensor.extents, tensor.is_readable = (extent,), True
        return None

    def _check_unused(self, message: Message, used: int | None) -> None:
        """Checks the fields that are not read for the values, which a loader parses all the same."""
        for number in message.keys() & UNCHECKED_FIELDS - {used}:
            for field in message[number]:
                if number == TensorProto.EXTERNAL:
                    self.wire.check(field, PAIR)
                elif field.kind == SIZED:
                    self.wire.check_list(field, VARINT)

    def _note_external(self, tensor: Tensor, message: Message) -> str | None:
        pairs = (self.wire.message(entry, PAIR) for entry in message[TensorProto.EXTERNAL])
        said = {self.wire.text(pair[1]): self.wire.text(pair[2]) for pair in pairs}
        if "\ufffd" in self.wire.text(message[TensorProto.NAME]):
            return "Its name is not UTF-8, which that of a tensor with external data must be"
        for key in said:
            if not EXTERNAL_KEYS.fullmatch(key):
                return f"The place of its external data has the unknown key {key!r}"
        offset, length = said.get("offset", "0"), said.get("length", str(tensor.size))
        if not said.get("location") or not re.fullmatch(r"[0-9]{1,18} [0-9]{1,18}", f"{offset} {length}"):
            return "It does not say where its external data is"
        if int(length) not in (0, tensor.size):
            return f"Its external data has {int(length):,} bytes, and its shape takes {tensor.size:,}"
        tensor.extents = (tensor.extents[0]._replace(offset=int(offset)),)
        self.external[posixpath.normpath(said["location"])].append(tensor)
        return None

    def find_external_data(self) -> None:
        absent = []
        for name, tensors in self.external.items():
            if leads_out(name):
                problem = f"Its external data is at {name!r}, which is not a file in the model's folder"
                self.header.flaws.append(Flaw(Breach.BAD_HEADER, problem, tensors[0].name, advice=ELSEWHERE))
            elif self.folder.has(name):
                self._open(name, tensors)
            else:
                absent.append(name)
        if absent:
            lost = counted(sum(len(self.external[name]) for name in absent), "tensor")
            self.header.flaws.append(
                Flaw(Breach.MISSING_SHARD, f"The external data of {lost} is missing: {listed(absent)}")
            )

    def _open(self, name: str, tensors: list[Tensor]) -> None:
        try:
            with self.folder.open(name) as file:
                source, size = file.version, file.size
        except ReadError as error:
            self.header.skipped.append(Skipped(f"its external data in {name}: {error}", True))
            return
        self.header.companions.append(source)
        self.external_bytes += size
        end = max(tensor.extents[0].offset + tensor.size for tensor in tensors)
        for tensor in tensors:
            offset = tensor.extents[0].offset
            tensor.extents, tensor.is_readable = (Extent(source, offset),), offset + tensor.size <= size
        if cut := [tensor.name for tensor in tensors if not tensor.is_readable]:
            self.header.flaws.append(cut_off(name, size, end, cut))
