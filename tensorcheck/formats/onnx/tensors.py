"""ONNX's tensors, whose values are raw bytes, a list of numbers, or a range of another file."""

import math
import posixpath
import re
from collections import defaultdict
from typing import cast

from tensorcheck import dtypes as d
from tensorcheck.errors import ReadError
from tensorcheck.formats.base import Folder, Header, Names, Skipped, damage, leads_out
from tensorcheck.formats.protobuf import Field, Message, Wire
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Extent, Packing, Tensor
from tensorcheck.words import counted, listed

SHAPE, TYPE, NAME, RAW, EXTERNAL, LOCATION = 1, 2, 8, 9, 13, 14
FLOATS, INT32S, STRINGS, INT64S, DOUBLES, UINT64S = 4, 5, 6, 7, 10, 11
SPARSE_VALUES, SPARSE_INDICES = 1, 2
STRING = 8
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
    16: d.BF16,
    17: d.F8_E4M3,
    18: d.F8_E4M3FNUZ,
    19: d.F8_E5M2,
    20: d.F8_E5M2FNUZ,
    23: d.F4,
    24: d.F8_E8M0,
}
PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2}  # are read as their bytes, but for F4 that fills whole ones
LISTS = {d.F32: FLOATS, d.C64: FLOATS, d.F64: DOUBLES, d.I64: INT64S, d.U32: UINT64S, d.U64: UINT64S}  # or else INT32S
MAX_HELD = 4096  # bytes of varints that are unpacked with the header
ELSEWHERE = "Loaders refuse it, and it was not opened. Save the model again, with its data beside it."


class Tensors:
    """Call `find_external_data` once all have been added."""

    def __init__(self, wire: Wire, folder: Folder) -> None:
        self.wire, self.folder, self.header, self.names = wire, folder, Header(), Names()
        self.external: dict[str, list[Tensor]] = defaultdict(list)  # by their files
        self.external_bytes = 0
        self.cut: list[str] = []

    def add(self, field: Field, name: str | None = None) -> None:
        wire, message = self.wire, self.wire.message(field)
        name = self.names.unique(wire.text(message[NAME]) if name is None else name)
        code, shape = wire.integer(message[TYPE]), tuple(wire.integers(message[SHAPE]))
        is_cut, dtype = field.stop > wire.part.size, DTYPES.get(code)
        if code in PACKED_BITS and (not dtype or math.prod(shape) % 2) and min(shape, default=0) >= 0:
            dtype, shape = d.U8, (-(-math.prod(shape) * PACKED_BITS[code] // 8),)
        if dtype and min(shape, default=0) >= 0:
            tensor = Tensor(name, dtype, shape, (wire.part.extent(),), is_readable=False)
            self.header.tensors.append(tensor)
            if is_cut:
                self.cut.append(name)
            elif problem := self._place(tensor, message):
                self.header.flaws.append(damage(problem, name))
        elif is_cut or (code == STRING and len(message[STRINGS]) == math.prod(shape)):
            return
        elif dtype or code in (0, STRING, *PACKED_BITS):
            self.header.flaws.append(damage(f"Its shape {list(shape)} and its type {code} do not fit its values", name))
        else:
            self.header.skipped.append(
                Skipped(f"{name}: its values are of ONNX's type {code}, which is not read", True)
            )

    def add_sparse(self, field: Field, name: str | None = None) -> None:
        message = self.wire.message(field)
        for values in message[SPARSE_VALUES][-1:]:
            name = self.wire.text(self.wire.message(values)[NAME]) if name is None else name
            self.add(values, name)
        for indices in message[SPARSE_INDICES][-1:]:
            self.add(indices, f"{name}.indices")

    def add_floats(self, fields: list[Field], name: str, is_scalar: bool = False) -> None:
        part = self.wire.joined(fields)
        if not is_scalar or part.size == 4:
            shape = () if is_scalar else (part.size // 4,)
            self.header.tensors.append(Tensor(self.names.unique(name), d.F32, shape, (part.extent(),)))

    def _place(self, tensor: Tensor, message: Message) -> str | None:
        """Gives the tensor its extent, or says what is wrong."""
        if self.wire.integer(message[LOCATION]):
            return self._note_external(tensor, message[EXTERNAL])
        number, size = RAW if message[RAW] else LISTS.get(tensor.dtype, INT32S), tensor.size
        part = self.wire.joined(message[RAW][-1:] or message[number])
        extent = part.extent() if part.size == size else None
        if number in (INT32S, INT64S, UINT64S):
            packing = cast(Packing, f"varint{max(tensor.dtype.size(1), 1)}")
            if part.held or part.size <= MAX_HELD:
                values = part.holding(bytes(self.wire.read(part.offset, part.size))) if not part.held else part
                unpacked = values.unpacked(packing)
                extent = unpacked.extent() if unpacked and unpacked.size == size else None
            else:
                extent = Extent(part.member(size, packing), 0) if 0 < size <= 8 * part.size else None
        if not extent:
            return f"It does not have the {counted(tensor.count, 'value')} that its shape {list(tensor.shape)} takes"
        tensor.extents, tensor.is_readable = (extent,), True
        return None

    def _note_external(self, tensor: Tensor, entries: list[Field]) -> str | None:
        pairs = map(self.wire.message, entries)
        said = {self.wire.text(pair[1]): self.wire.text(pair[2]) for pair in pairs}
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
                self.header.flaws.append(Flaw("bad-header", problem, tensors[0].name, advice=ELSEWHERE))
            elif self.folder.has(name):
                self._open(name, tensors)
            else:
                absent.append(name)
        if absent:
            lost = counted(sum(len(self.external[name]) for name in absent), "tensor")
            self.header.flaws.append(Flaw("missing-shard", f"The external data of {lost} is missing: {listed(absent)}"))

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
            problem = f"{name} lacks its last {counted(end - size, 'byte')} (of {end:,}), which cuts off {listed(cut)}"
            self.header.flaws.append(Flaw("truncated", problem, cut[0]))
