import ast
import os
import re
import sys
from pathlib import Path

import pytest

from tensorcheck import system

SYSTEM = Path(system.__file__).parent

# All that the package may use of these modules outside `system`: what Python has on Linux, macOS and Windows alike.
PORTABLE = {
    "os": """DirEntry O_CREAT PathLike W_OK _exit access altsep chdir chmod close cpu_count curdir devnull dup environ
        fdopen fsdecode fsencode fspath fstat getcwd getpid isatty link listdir lstat makedirs mkdir open pardir
        path pathsep readlink remove rename replace rmdir scandir sep stat stat_result strerror symlink truncate
        unlink urandom utime walk""",
    "signal": "SIGINT SIGTERM SIG_DFL SIG_IGN getsignal signal",
}
SYSTEM_MODULES = {"fcntl", "grp", "mmap", "msvcrt", "platform", "pwd", "resource", "termios", "winreg"}
SYSTEM_DETAILS = re.compile(r"sys\.platform|CDLL\(None|\.st_(ctime|[ug]id|blocks)|[\"']/(dev|proc|sys)/|\.so\b")


def unportable(source):
    found = [match[0] for match in SYSTEM_DETAILS.finditer(source)]
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ast.Name(module), name):
                uses = [(module, name)]
            case ast.ImportFrom(module, names):
                uses = [(module, alias.name) for alias in names]
                found += {module} & SYSTEM_MODULES
            case ast.Import(names):
                uses = []
                found += {alias.name for alias in names} & SYSTEM_MODULES
            case _:
                continue
        found += [name for module, name in uses if module in PORTABLE and name not in PORTABLE[module].split()]
    return found


def test_only_one_module_depends_on_the_system():
    found = {path: unportable(path.read_text("utf-8")) for path in SYSTEM.parent.rglob("*.py")}
    assert {"preadv", "fcntl", "SIGHUP", "O_RDONLY", "CDLL(None", '"/proc/'} <= set(found[SYSTEM / "posix.py"])
    assert {path: names for path, names in found.items() if names and path.parent != SYSTEM} == {}


def test_every_system_has_the_same_functions():
    def signatures(name):
        functions = (node for node in ast.parse((SYSTEM / name).read_text()).body if isinstance(node, ast.FunctionDef))
        return {node.name: ast.unparse(node.args) for node in functions if not node.name.startswith("_")}

    assert signatures("windows.py") == signatures("posix.py")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no control groups")
@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("3:cpu,cpuacct:/pod", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_affinity_and_quotas_bound_the_threads(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system.posix, "CGROUPS", tmp_path)
    monkeypatch.setattr(system.posix, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(system.posix, "_quotas", system.posix._quotas.__wrapped__)
    assert system.usable_cores() == expected
