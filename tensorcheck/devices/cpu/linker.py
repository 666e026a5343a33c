"""Makes an object runnable.

Loading LLVM takes a quarter of a warm run's start-up, so ELF on x86-64 does without. There the compiler's large
code model leaves only one kind of relocation: a whole 64-bit address.
"""

import ctypes
import struct
import sys
from typing import NamedTuple

from tensorcheck import system
from tensorcheck.devices.runtime.cache import ENTRY
from tensorcheck.errors import DeviceError

TABLE_AT, COUNT_AT = 0x28, 0x3C  # where the file's header gives the place and the number of its sections
SECTION, SYMBOL, RELOCATION = map(struct.Struct, ("<2I4Q2I2Q", "<I2BH2Q", "<Q2Iq"))
PROGRAM_BITS, SYMBOL_TABLE, RELOCATIONS = 1, 2, 4  # SHT_*
WRITABLE, ALLOCATED = 1, 2  # SHF_*
UNDEFINED, ADDRESS_64 = 0, 1  # SHN_UNDEF and R_X86_64_64


class ElfSection(NamedTuple):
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


def link(code: bytes) -> tuple[object, int]:
    """Gives what keeps the object's code in memory, and the address of its entry."""
    is_plain = (system.MACHINE, system.OBJECT_FORMAT) == ("x86_64", "ELF")
    return (is_plain and link_plainly(code)) or link_by_llvm(code)


def can_link(code: bytes) -> bool:
    """Whether an object links. It is tried in another process, since LLVM ends one in which it fails."""
    from tensorcheck.devices.cpu.helpers import start_python

    with start_python(__name__) as trial:
        trial.communicate(code)
    return not trial.returncode


def link_plainly(code: bytes) -> tuple[object, int] | None:
    """Keeps the object's own layout, and fills in addresses. Gives None for an object that needs more than that."""
    (table,), (count,) = struct.unpack_from("<Q", code, TABLE_AT), struct.unpack_from("<H", code, COUNT_AT)
    sections = [ElfSection(*fields) for fields in SECTION.iter_unpack(code[table : table + SECTION.size * count])]
    loaded = [section for section in sections if section.flags & ALLOCATED]
    if any(section.flags & WRITABLE or section.offset % max(section.alignment, 1) for section in loaded):
        return None
    memory = system.memory_for_code(len(code))
    memory[:] = code
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def contents(section: ElfSection) -> bytes:
        return code[section.offset : section.offset + section.size]

    (symbols,) = (section for section in sections if section.kind == SYMBOL_TABLE)
    text, names, addresses = contents(sections[symbols.link]), [], []
    for start, _, _, home, value, _ in SYMBOL.iter_unpack(contents(symbols)):
        name = text[start : text.index(0, start)].decode()
        names.append(name)
        if home == UNDEFINED and name:
            addresses.append(system.c_function_address(name))
            if not addresses[-1]:
                raise DeviceError(f"a kernel calls {name}, which this system's C library lacks")
        else:
            addresses.append(base + sections[home].offset + value if home < count else value)
    for relocations in (section for section in sections if section.kind == RELOCATIONS):
        target = sections[relocations.info]
        if target.kind == PROGRAM_BITS and target.flags & ALLOCATED:
            for place, kind, symbol, addend in RELOCATION.iter_unpack(contents(relocations)):
                if kind != ADDRESS_64:
                    return None
                struct.pack_into("<Q", memory, target.offset + place, addresses[symbol] + addend)
    if not system.make_executable(base, len(code)):
        raise DeviceError("this system does not let a process run code that it has compiled")
    return memory, addresses[names.index(ENTRY)]


def link_by_llvm(code: bytes) -> tuple[object, int]:
    """Links any object. Arm always needs it, since its calls take stubs and its instruction cache must be flushed."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    if not (address := engine.get_function_address(ENTRY)):
        raise DeviceError("LLVM cannot link a kernel on this system")
    return engine, address


if __name__ == "__main__":
    link(sys.stdin.buffer.read())
