"""Linux and macOS.

Every run imports this module, so what only some runs need is imported where it is used.
"""

import contextlib
import math
import os
import stat
import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import takewhile
from typing import Any, BinaryIO

from tensorcheck.patterns import regex

assert sys.platform != "win32"

IS_MACOS = sys.platform == "darwin"

# Paths

DESCRIPTOR_PATH = regex(r"/dev/(stdout|stderr|fd/\d+)|/proc/[^/]+/fd/\d+")


def from_a_shell(path: str) -> str:
    """Does to a typed path what the system's shells leave undone."""
    return path


def reachable(path: str, room: int = 0) -> str:
    """Spells a path so that the system takes it at any length, and with `room` more characters after it."""
    return path


def real_path(path: str) -> str:
    """Gives one spelling for all the paths that lead to a place."""
    return os.path.realpath(path)


def stored_name(path: str) -> str:
    """Gives the name as the disk spells it, where letter case does not matter. That of a link may be its target's."""
    if sys.platform == "darwin" and os.path.isfile(path):
        import fcntl

        with contextlib.suppress(OSError), open(path, "rb") as file:
            path = os.fsdecode(fcntl.fcntl(file, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.path.basename(path)


def is_link(path: "str | os.DirEntry[str]") -> bool:
    return os.path.islink(path) if isinstance(path, str) else path.is_symlink()


def decode_path(data: bytes) -> str:
    """Decodes one that another program has written to a pipe."""
    return os.fsdecode(data)


# Files

READS_ARE_OVERLAPPED = False  # or else a kernel reads by Windows' `ReadFile`, and not by `pread`


def open_to_read(path: str) -> int:
    return os.open(path, os.O_RDONLY)


def create(path: str) -> int:
    """Opens a new file to write. It may be renamed while it is open."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def status_of(file: str | int) -> os.stat_result:
    """Takes a path or a descriptor. The result suits `change_time` and `attributes`."""
    return os.stat(file)


def handle_of(descriptor: int) -> int:
    """Gives the number by which a kernel reads the file."""
    return descriptor


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Reads into the buffer, and gives the number of bytes read. Threads may share the descriptor."""
    return os.preadv(descriptor, [buffer], offset)


def last_read_error() -> OSError | None:
    """Says why a kernel's read failed on this thread, unless the file had ended."""
    import ctypes

    return OSError(ctypes.get_errno(), "")


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> int:
    return os.pwrite(descriptor, data, offset)


def copy_at(source: int, target: int, size: int, offset: int) -> int:
    """Has the system copy up to `size` bytes between descriptors, sharing blocks if it can. Gives 0 if it cannot."""
    if sys.platform == "linux" and hasattr(os, "copy_file_range"):
        with contextlib.suppress(OSError):
            return os.copy_file_range(source, target, size, offset, offset)
    return 0


def sync(path: str) -> None:
    """Waits until a file, or the list of a folder's entries, is on the disk."""
    descriptor = open_to_read(path)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_data(descriptor: int) -> None:
    """Waits until a file's bytes are on the disk. Leaving out its metadata holds up a writer less."""
    getattr(os, "fdatasync", os.fsync)(descriptor)


def set_mode(path: str, mode: int) -> None:
    os.chmod(path, mode)


def lock(file: BinaryIO, *, wait: bool) -> None:
    """Takes a lock that lasts until the file is closed or the process dies. Raises OSError if it cannot."""
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def change_time(status: os.stat_result) -> int:
    """When a file's bytes or attributes last changed, in nanoseconds, or 0 if the disk does not keep that.

    Programs that restore the mtime leave this as it is.
    """
    return status.st_ctime_ns


def attributes(status: os.stat_result) -> tuple[int, ...]:
    """What moves `change_time` although the bytes stay as they are."""
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


def is_private(descriptor: int) -> bool:
    """Whether no other user could have written the file."""
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def cache_folder() -> str:
    """Where the user's programs keep their caches."""
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/Library/Caches" if IS_MACOS else "~/.cache")


def explain(error: OSError) -> str:
    """Gives its cause, for the end of a message."""
    return (os.strerror(error.errno) if error.errno else str(error)).lower()


def is_a_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


# The process


def prepare_streams() -> None:
    """Makes standard output and standard error fit for a command's text."""


def stop_signals() -> tuple[int, ...]:
    """The signals, other than Ctrl-C's, that ask a process to end."""
    import signal

    return signal.SIGTERM, signal.SIGHUP


def after_fork(reset: Callable[[], object]) -> None:
    """Has each forked child call `reset`, since it has none of its parent's other threads."""
    os.register_at_fork(after_in_child=reset)


def confine(most_bytes: int) -> None:
    """Bounds the memory of this process, where the system can, and has it leave no file behind if it crashes."""
    import resource

    for kind, most in (resource.RLIMIT_DATA, most_bytes), (resource.RLIMIT_CORE, 0):
        with contextlib.suppress(ValueError, OSError):  # it has a lower limit already
            resource.setrlimit(kind, (most, most))


def around_fork(acquire: Callable[[], object], release: Callable[[], object]) -> None:
    """Makes a fork wait for a lock, so that no child starts with it held."""
    os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)


@contextlib.contextmanager
def working_directory() -> Iterator[None]:
    """Makes sure that there is a working directory. If ours has been deleted, an empty one stands in meanwhile."""
    import tempfile

    with contextlib.ExitStack() as stack:
        try:
            os.getcwd()
        except FileNotFoundError:
            deleted = open_to_read(os.curdir)
            stack.callback(os.close, deleted)
            os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.callback(os.fchdir, deleted)
        yield


# Processors

MACHINE = os.uname().machine
CPU_INFO, CGROUPS, MEMBERSHIP = "/proc/cpuinfo", "/sys/fs/cgroup", "/proc/self/cgroup"
# The fields that tell one CPU from another. The first lists its instruction sets.
CPU_FIELDS = {"x86_64": ("flags", "vendor_id", "cpu family", "model"), "aarch64": ("Features", "CPU ")}
CUDA_DRIVER = "libcuda.so.1"


def cpu_description() -> str | None:
    """What tells this CPU from one that must not run its code. An emulator may show only another machine's fields."""
    if not (fields := CPU_FIELDS.get(MACHINE)):
        return None
    with contextlib.suppress(OSError), open(CPU_INFO, errors="replace") as file:
        lines = [line for line in takewhile(str.strip, file) if line.startswith(fields)]
        if any(line.startswith(fields[0]) for line in lines):
            return "".join(lines)
    return None


def usable_cores() -> int:
    """The cores in the affinity mask, or the CPU quota of the container or job if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


@cache
def _quotas() -> list[int]:
    """The cores that each control group allows. They are read once, which takes longer than a small scan."""
    quotas = []
    for group in _control_groups():
        version_2, version_1 = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match " ".join(_text(os.path.join(group, name)) for name in version_2 + version_1).split():
            case [quota, period] if quota.isdigit() and int(quota):
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _control_groups() -> Iterator[str]:
    """The folders of the process's control groups and of their ancestors, any of which may hold a quota."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            levels = path.split("/")
            for depth in range(len(levels)):
                yield os.path.join(CGROUPS, controllers, *levels[: depth + 1])


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


# Memory and machine code

OBJECT_FORMAT = "Mach-O" if IS_MACOS else "ELF"
IS_LINKING_TESTED = sys.platform == "linux" and MACHINE in CPU_FIELDS


def private_memory(size: int) -> Any:
    """Zeroed pages, which are allocated when they are first touched. A forked child gets its own copy."""
    import mmap

    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def memory_for_code(size: int) -> Any:
    return private_memory(size)


def make_executable(address: int, size: int) -> bool:
    """Lets pages of `memory_for_code` be run and no longer written. Says whether the system allowed it."""
    import ctypes
    import mmap

    protection = mmap.PROT_READ | mmap.PROT_EXEC
    return not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection)


def c_function_address(name: str, library: str | None = None) -> int:
    """The address of a function of a shared library, by default C's own, or 0 if it exports none of that name."""
    import ctypes

    function = getattr(ctypes.CDLL(library), name, None)
    return 0 if function is None else ctypes.c_void_p.from_buffer(function).value or 0
