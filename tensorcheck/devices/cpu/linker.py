"""Makes an ELF object runnable.

Loading LLVM takes a quarter of a warm run's start-up, so x86-64 does without. There the compiler's large code model
leaves only one kind of relocation: a whole 64-bit address.
"""

import ctypes
import struct
from typing import NamedTuple

from tensorcheck import system
from tensorcheck.errors import DeviceError

PROGRAM_BITS, SYMBOL_TABLE, RELOCATIONS = 1, 2, 4  # SHT_*
WRITABLE, ALLOCATED = 1, 2  # SHF_*
UNDEFINED, ADDRESS_64 = 0, 1  # SHN_UNDEF and R_X86_64_64


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int  # a symbol table's names
    info: int  # the section that relocations apply to
    alignment: int
    entry_size: int


def link(code: bytes, entry: str) -> tuple[object, int]:
    """Memory that holds the object, and the address of a function in it. The object's own layout is kept."""
    (table,), (count,) = struct.unpack_from("<Q", code, 0x28), struct.unpack_from("<H", code, 0x3C)
    sections = [Section(*fields) for fields in struct.iter_unpack("<2I4Q2I2Q", code[table : table + 64 * count])]
    memory = system.private_memory(len(code))
    memory.write(code)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def contents(section: Section) -> bytes:
        return code[section.offset : section.offset + section.size]

    def is_needed(section: Section) -> bool:
        return section.kind == PROGRAM_BITS and bool(section.flags & ALLOCATED)

    assert not any(s.flags & WRITABLE or s.offset % max(s.alignment, 1) for s in sections if s.flags & ALLOCATED)
    (symbols,) = (section for section in sections if section.kind == SYMBOL_TABLE)
    text, names, addresses = contents(sections[symbols.link]), [], []
    for start, _, _, home, value, _ in struct.iter_unpack("<I2BH2Q", contents(symbols)):
        names.append(name := text[start : text.index(0, start)].decode())
        if home == UNDEFINED and name:
            addresses.append(system.c_function_address(name))
        else:
            addresses.append(base + sections[home].offset + value if home < count else value)
    for section in sections:
        if section.kind == RELOCATIONS and is_needed(target := sections[section.info]):
            for place, kind, symbol, addend in struct.iter_unpack("<Q2Iq", contents(section)):
                assert kind == ADDRESS_64
                struct.pack_into("<Q", memory, target.offset + place, addresses[symbol] + addend)
    if not system.make_executable(base, len(code)):
        raise DeviceError("this system does not let a process run code that it has compiled")
    return memory, addresses[names.index(entry)]


def link_by_llvm(code: bytes, entry: str) -> tuple[object, int]:
    """The same for Arm, whose calls need stubs and whose instruction cache needs flushing."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine, engine.get_function_address(entry)
