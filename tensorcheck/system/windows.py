"""Windows, through its own calls wherever Python's would lock a file or give another answer."""

import contextlib
import ctypes
import errno
import io
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, BinaryIO

from tensorcheck.patterns import regex

assert sys.platform == "win32"

import mmap  # noqa: E402
import msvcrt  # noqa: E402

# As the headers of the Windows SDK number them.
GENERIC_READ, GENERIC_WRITE, READ_ATTRIBUTES = 0x80000000, 0x40000000, 0x80
SHARE_ALL, CREATE_NEW, OPEN_EXISTING, BACKUP_SEMANTICS = 7, 1, 3, 0x02000000
ACCESS_DENIED, SHARING_VIOLATION, LOCK_VIOLATION, END_OF_FILE = 5, 32, 33, 38
FILE_BASIC_INFO, FILE_OBJECT, OWNER_INFORMATION = 0, 1, 1
COMMIT_AND_RESERVE, READ_AND_WRITE, READ_AND_EXECUTE = 0x3000, 0x04, 0x20
OWN_PROCESS, OWN_TOKEN, TOKEN_USER, TOKEN_OWNER = -1, -4, 1, 4
TERMINAL_SEQUENCES = 0x04
TICKS_BEFORE_1970 = 116_444_736_000_000_000  # of 100 ns, since 1601

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


@cache
def _function(name: str, arity: int, library: Any = _kernel32, result: Any = ctypes.c_int) -> Any:
    """Every argument is an integer or a pointer."""
    return ctypes.WINFUNCTYPE(result, *[ctypes.c_void_p] * arity, use_last_error=True)((name, library))


def _call(name: str, *arguments: Any) -> None:
    if not _function(name, len(arguments))(*arguments):
        raise ctypes.WinError(ctypes.get_last_error())


# Paths

DESCRIPTOR_PATH = regex(r"(?is)\\\\\.\\.*|CON|CONOUT\$")
MAX_FOLDER_PATH, UNLIMITED = 247, "\\\\?\\"  # a longer path needs this prefix, unless a setting lifts the limit


def from_a_shell(path: str) -> str:
    """Shells leave `~` to the program, and PowerShell turns the end of `'my model\\'` into a quote."""
    return os.path.expanduser(path.removesuffix('"').replace("/", "\\"))


def reachable(path: str, room: int = 0) -> str:
    if path.startswith(UNLIMITED) or len(whole := os.path.abspath(path)) + room <= MAX_FOLDER_PATH:
        return path
    return f"{UNLIMITED}UNC{whole[1:]}" if whole.startswith("\\\\") else UNLIMITED + whole


def real_path(path: str) -> str:
    try:
        real = os.path.realpath(reachable(path))
    except OSError:  # some drivers cannot name a file by its handle
        real = os.path.abspath(path)
    return real.replace(f"{UNLIMITED}UNC", "\\", 1).removeprefix(UNLIMITED)


def stored_name(path: str) -> str:
    return os.path.basename(real_path(path))


def is_link(path: "str | os.DirEntry[str]") -> bool:
    """Junctions count too."""
    try:
        found = os.lstat(reachable(path)) if isinstance(path, str) else path.stat(follow_symlinks=False)
    except (OSError, ValueError):
        return False
    return found.st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)


def decode_path(data: bytes) -> str:
    """cmd's own commands write to a pipe in the console's code page."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("oem", "replace")


# Files

READS_ARE_OVERLAPPED = True


def _open(path: str, access: int, disposition: int = OPEN_EXISTING) -> int:
    """Python's own `open` would keep a trainer from deleting or replacing the file meanwhile."""
    if "\0" in path:
        raise ValueError("embedded null character")
    create = _function("CreateFileW", 7, result=ctypes.c_ssize_t)
    handle = create(reachable(path), access, SHARE_ALL, None, disposition, BACKUP_SEMANTICS, None)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def open_to_read(path: str) -> int:
    return _open(path, GENERIC_READ)


def create(path: str) -> int:
    return _open(path, GENERIC_WRITE | READ_ATTRIBUTES, CREATE_NEW)


def status_of(file: str | int) -> os.stat_result:
    """Python gives the time of creation as the ctime, and may number a path and its handle differently."""
    descriptor = _open(file, READ_ATTRIBUTES) if isinstance(file, str) else file
    try:
        status, times = os.fstat(descriptor), (ctypes.c_int64 * 5)()  # created, read, written, changed, attributes
        _call("GetFileInformationByHandleEx", handle_of(descriptor), FILE_BASIC_INFO, times, ctypes.sizeof(times))
    finally:
        if isinstance(file, str):
            os.close(descriptor)
    changed = max(times[3] - TICKS_BEFORE_1970, 0) * 100
    fields = {"st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": changed, "st_file_attributes": times[4] & 0xFFFFFFFF}
    return os.stat_result(status, fields)


def change_time(status: os.stat_result) -> int:
    return status.st_ctime_ns


def attributes(status: os.stat_result) -> tuple[int, ...]:
    """Any write sets the archive bit, so that one says nothing."""
    return status.st_file_attributes & ~stat.FILE_ATTRIBUTE_ARCHIVE & ~stat.FILE_ATTRIBUTE_NORMAL, status.st_nlink


def handle_of(descriptor: int) -> int:
    return msvcrt.get_osfhandle(descriptor)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    overlapped, done = (ctypes.c_int64 * 4)(0, 0, offset, 0), ctypes.c_uint32()
    start, size = ctypes.byref(ctypes.c_char.from_buffer(buffer)), min(buffer.nbytes, 1 << 30)
    has_read = _function("ReadFile", 5)(handle_of(descriptor), start, size, ctypes.byref(done), overlapped)
    if not has_read and (error := last_read_error()):
        raise error
    return done.value


def last_read_error() -> OSError | None:
    return None if (code := ctypes.get_last_error()) == END_OF_FILE else ctypes.WinError(code)


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> int:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)


def copy_at(source: int, target: int, size: int, offset: int) -> int:
    return 0


def sync(path: str) -> None:
    """Only a handle that may write can flush, and NTFS keeps its own journal of folders."""
    if os.path.isfile(path):
        descriptor = _open(path, GENERIC_WRITE)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_data(descriptor: int) -> None:
    os.fsync(descriptor)


def set_mode(path: str, mode: int) -> None:
    """A new file takes its folder's rights, and the one bit of a mode would keep it from being synced or removed."""


def lock(file: BinaryIO, *, wait: bool) -> None:
    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)


def is_private(descriptor: int) -> bool:
    """Whether the user owns it, or the group that owns what the user makes. Its folder's rights keep others out."""
    advapi32, owner, whole = _advapi32(), ctypes.c_void_p(), ctypes.c_void_p()
    parts = ctypes.byref(owner), None, None, None, ctypes.byref(whole)
    if _function("GetSecurityInfo", 8, advapi32)(handle_of(descriptor), FILE_OBJECT, OWNER_INFORMATION, *parts):
        return False

    def is_the_owner(kind: int) -> bool:
        found, size = (ctypes.c_void_p * 32)(), ctypes.c_uint32()  # which begins with the address of an identifier
        ask = _function("GetTokenInformation", 5, advapi32)
        is_known = ask(OWN_TOKEN, kind, found, ctypes.sizeof(found), ctypes.byref(size))
        return bool(is_known and owner and _function("EqualSid", 2, advapi32)(found[0], owner))

    is_ours = is_the_owner(TOKEN_USER) or is_the_owner(TOKEN_OWNER)
    _function("LocalFree", 1)(whole)
    return is_ours


@cache
def _advapi32() -> ctypes.CDLL:
    return ctypes.WinDLL("advapi32")


def cache_folder() -> str:
    return os.environ.get("LOCALAPPDATA") or os.path.expanduser("~\\AppData\\Local")


def explain(error: OSError) -> str:
    code = getattr(error, "winerror", None)
    if code in (SHARING_VIOLATION, LOCK_VIOLATION):
        return "another program has it open; close that program, or wait until it has finished"
    if code == ACCESS_DENIED and error.filename2:
        return "it is read-only, or another program has it open"
    if code and error.errno == errno.EINVAL:  # which Python gives for any code that it does not know
        return (error.strerror or "").rstrip(".")
    return (os.strerror(error.errno) if error.errno else str(error)).lower()


def is_a_closed_pipe(error: OSError) -> bool:
    return error.errno in (errno.EPIPE, errno.EINVAL)


# The process


def prepare_streams() -> None:
    """A pipe gets what it would elsewhere: UTF-8, and bare line feeds. A console that knows no colours gets none."""
    for stream in (stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)):
        handle, mode = handle_of(stream.fileno()), ctypes.c_uint32()
        if not _function("GetConsoleMode", 2)(handle, ctypes.byref(mode)):
            encoding = stream.encoding if "PYTHONIOENCODING" in os.environ else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace", newline="\n")
        elif not _function("SetConsoleMode", 2)(handle, mode.value | TERMINAL_SEQUENCES):
            os.environ["NO_COLOR"] = "1"


def stop_signals() -> tuple[int, ...]:
    return signal.SIGTERM, signal.SIGBREAK


def after_fork(reset: Callable[[], object]) -> None:
    """No process forks."""


def confine(most_bytes: int) -> None:
    """Windows has no such limits for a process by itself."""


def around_fork(acquire: Callable[[], object], release: Callable[[], object]) -> None:
    """No process forks."""


@contextlib.contextmanager
def working_directory() -> Iterator[None]:
    """It cannot be deleted."""
    yield


# Processors

CUDA_DRIVER = "nvcuda.dll"
MACHINE = "x86_64" if "AMD64" in sys.version else "aarch64"
FEATURES = range(64)  # PF_*, among which are AVX, AVX2 and AVX-512


def cpu_description() -> str | None:
    features = [number for number in FEATURES if _function("IsProcessorFeaturePresent", 1)(number)]
    model = os.environ.get("PROCESSOR_IDENTIFIER")
    return model and f"Windows {model} {features}"


def usable_cores() -> int:
    """A mask covers only one group of 64 cores, so it counts only if it leaves out some of those."""
    own, whole = ctypes.c_size_t(), ctypes.c_size_t()
    _call("GetProcessAffinityMask", OWN_PROCESS, ctypes.byref(own), ctypes.byref(whole))
    return own.value.bit_count() if own.value not in (0, whole.value) else os.cpu_count() or 1


# Memory and machine code

OBJECT_FORMAT = "ELF"  # with Windows' calling convention, as Numba itself has it
IS_LINKING_TESTED = MACHINE == "x86_64"
C_LIBRARIES = "ucrtbase", "kernel32", "ntdll"


def private_memory(size: int) -> Any:
    return mmap.mmap(-1, size)


def memory_for_code(size: int) -> Any:
    """It is never freed, as no kernel is."""
    address = _function("VirtualAlloc", 4, result=ctypes.c_void_p)(None, size, COMMIT_AND_RESERVE, READ_AND_WRITE)
    if not address:
        raise MemoryError
    return (ctypes.c_char * size).from_address(address)


def make_executable(address: int, size: int) -> bool:
    return bool(_function("VirtualProtect", 4)(address, size, READ_AND_EXECUTE, ctypes.byref(ctypes.c_uint32())))


def c_function_address(name: str, library: str | None = None) -> int:
    functions = (getattr(ctypes.CDLL(one), name, None) for one in ([library] if library else C_LIBRARIES))
    return next((ctypes.c_void_p.from_buffer(function).value or 0 for function in functions if function), 0)
