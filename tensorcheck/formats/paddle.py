"""Paddle's `.pdiparams`: one tensor after another, in the order of their names, which are in the program beside it."""

import json
import math
import os
import struct

from tensorcheck import dtypes as d
from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.base import Header, Neighbourhood, OpenFile, Skipped, damage, stem_of
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.protobuf import Wire
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Tensor
from tensorcheck.words import counted, listed

START = struct.Struct("<LQLl")  # a version, the levels of a ragged tensor, a version, and the size of a description
MAX_DESCRIPTION = 1500
DTYPES = {0: d.BOOL, 1: d.I16, 2: d.I32, 3: d.I64, 4: d.F16, 5: d.F32, 6: d.F64, 20: d.U8, 21: d.I8, 22: d.BF16}
DTYPES |= {23: d.C64, 24: d.C128, 32: d.F8_E4M3, 33: d.F8_E5M2, 36: d.U16, 37: d.U32, 38: d.U64}
DENSE_TENSOR = 7  # a kind of variable

Shapes = dict[str, tuple[int, ...]]


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    header, offset = Header(), 0
    while offset < file.size and not header.flaws:
        if len(header.tensors) == limits.MAX_ARRAYS:
            raise limits.beyond(limits.MAX_ARRAYS, "tensors in a .pdiparams file")
        try:
            tensor = _tensor(FilePart(file, offset, file.size - offset), str(len(header.tensors)))
        except EOFError:
            header.flaws.append(Flaw(Breach.TRUNCATED, f"The file ends after {counted(len(header.tensors), 'tensor')}"))
        except ValueError as error:
            header.flaws.append(damage(f"The tensor at byte {offset:,} is damaged: {error}"))
        else:
            header.tensors.append(tensor)
            offset = tensor.extents[0].offset + tensor.size
    shapes = _read_program(folder, stem_of(file), header)
    lost = [] if shapes is None else _give_names(header, shapes)
    if offset > file.size:
        tensor.is_readable, lacking = False, counted(offset - file.size, "byte")
        header.flaws.append(Flaw(Breach.TRUNCATED, f"The file lacks the last {lacking} of this tensor", tensor.name))
    elif lost and not header.flaws:
        header.flaws.append(Flaw(Breach.TRUNCATED, f"The file ends before {listed(lost)}, which its program lists"))
    return header


def _tensor(rest: FilePart, name: str) -> Tensor:
    data = bytes(rest.read(0, START.size + MAX_DESCRIPTION))
    if len(data) < START.size:
        raise EOFError
    version, levels, inner_version, size = START.unpack_from(data)
    if version or levels or inner_version or not 0 < size <= MAX_DESCRIPTION:
        raise ValueError("it does not begin as a dense tensor does")
    if len(data) < START.size + size:
        raise EOFError
    wire = Wire(rest.holding(data[START.size : START.size + size]))
    description = wire.message(wire.whole)
    code, shape = wire.integer(description[1], -1), tuple(wire.integers(description[2]))
    if code < 0 or min(shape, default=0) < 0 or math.prod(shape) >> 63 or wire.needed > size:
        raise ValueError("it has no dtype or no shape")
    if code not in DTYPES:
        raise ReadError(f"it holds values of Paddle's type {code}, which is not read")
    return Tensor(name, DTYPES[code], shape, (Extent(rest.version, rest.offset + START.size + size),))


def _give_names(header: Header, shapes: Shapes) -> list[str]:
    """Names the tensors as the program does, and gives the names left over. One of another save will not fit."""
    names = sorted(shapes)
    unlike = (t for t, name in zip(header.tensors, names, strict=False) if t.count != math.prod(shapes[name]))
    if len(names) < len(header.tensors) or any(unlike):
        problem = "Its tensors are not those that the program beside it lists"
        header.flaws.append(
            Flaw(Breach.BAD_HEADER, problem, advice="They come from different saves. Export the model again.")
        )
        return []
    for tensor, name in zip(header.tensors, names, strict=False):
        tensor.name = name
    return names[len(header.tensors) :]


def _read_program(folder: Neighbourhood, stem: str, header: Header) -> Shapes | None:
    reason = f"there is no {stem}.json or {stem}.pdmodel"
    for name in filter(folder.has, (f"{stem}.json", f"{stem}.pdmodel")):
        try:
            with folder.open(name) as file:
                shapes = _in_json(file) if os.path.splitext(name)[1] == ".json" else _in_protobuf(file)
        except (ReadError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            reason = f"{name} cannot be read as a program"
        else:
            header.companions.append(file.version)
            return shapes
    header.skipped.append(Skipped(f"the tensors' names, and whether the last ones are lost: {reason}"))
    return None


def _in_json(file: OpenFile) -> Shapes:
    program = json.loads(file.read(0, limits.MAX_UNPACKED_BYTES))["program"]
    parameters = (op for op in program["regions"][0]["blocks"][0]["ops"] if op["#"] == "p")
    return {str(op["A"][3]): tuple(map(int, op["O"]["TT"]["D"][1])) for op in parameters}


def _in_protobuf(file: OpenFile) -> Shapes:
    """Finds the saved variables. The numbers are framework.proto's: a program's blocks, their variables, and so on."""
    wire, shapes = Wire(FilePart.whole(file)), {}
    for block in wire.message(wire.whole)[1]:
        for variable in map(wire.message, wire.message(block)[3]):
            kind = wire.message(variable[2][0])
            if wire.integer(variable[3]) and wire.integer(kind[1]) == DENSE_TENSOR:  # the first says that it is saved
                description = wire.message(wire.message(kind[3][0])[1][0])
                shapes[wire.text(variable[1])] = tuple(wire.integers(description[2]))
    if wire.needed > file.size or not shapes:
        raise ValueError
    return shapes
