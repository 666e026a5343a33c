"""The machine code itself."""

import ctypes
import functools
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest

import tensorcheck
from tensorcheck import system
from tensorcheck.devices.cpu import compiler, helpers, linker, loader, threads
from tensorcheck.devices.cpu import device as cpu_device
from tensorcheck.devices.runtime import cache
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.dtypes import DTYPES
from tests.devices import mach_o
from tests.files import planted, run, run_without, save, weights
from tests.gguf_files import quantised, write_gguf

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it is about /proc/cpuinfo")
x86_only = pytest.mark.skipif(system.MACHINE != "x86_64", reason="it is about x86's instructions")


@functools.cache
def scan_kernel(dtype):
    return compiler.standalone_module(Kernel("cpu.kernels.blocks:summary", (DTYPES[dtype],)).define(), [int] * 4)


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32", "F8_E4M3"])
def test_the_hot_loops_are_vectorised(dtype):
    code = str(scan_kernel(dtype))
    assert re.search(rf"call <\d+ x i{DTYPES[dtype].bits}> @llvm\.umax", code)
    assert len(re.findall(r"fadd [a-z ]*<16 x float>", code)) >= 45  # three sums of 16 values
    assert re.search(r"<\d+ x double> @llvm\.minnum", code)  # the exact census


def test_a_kernel_that_needs_numbas_runtime_is_never_stored():
    def raises(x):
        return len(range(0, 9, x))

    with pytest.raises(AssertionError, match="numba_"):
        compiler.object_code(raises, [int])


@pytest.mark.parametrize("loads", [True, False])
def test_where_linking_is_untested_it_is_tried_once_and_may_fail(monkeypatch, tmp_path, loads):
    arrays = {"x": planted(weights(50_000, "BF16"), 30_000, np.nan)}
    expected, object_code, builds = tensorcheck.scan(arrays), compiler.object_code, []

    def build(*given):
        builds.append(given)
        return object_code(*given) if loads else b"no linker takes this"

    monkeypatch.setattr(compiler, "object_code", build)
    monkeypatch.setattr(system, "IS_LINKING_TESTED", False)
    monkeypatch.setenv("TENSORCHECK_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        monkeypatch.setattr(loader, "_loaded", {})
        assert tensorcheck.scan(arrays, threads=1) == expected
        assert len(builds) == len(loader._loaded)
        assert {hasattr(function.owner, "inspect_llvm") for function in loader._loaded.values()} == {not loads}


@pytest.mark.parametrize(
    ("triple", "cpu", "cpu_type", "relocations"),
    [  # those of mach-o/arm64/reloc.h and x86_64/reloc.h that LLVM's linker takes
        ("arm64-apple-darwin23", "apple-m1", 0x0100000C, {0, 1, 2, 3, 4, 5, 6, 7, 10}),
        ("x86_64-apple-darwin23", "haswell", 0x01000007, {0, 1, 2, 3, 4, 5}),
    ],
)
def test_the_objects_for_macos(monkeypatch, triple, cpu, cpu_type, relocations):
    module = scan_kernel("BF16").clone()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(compiler, "standalone_module", lambda *_: module)
    monkeypatch.setattr(compiler, "target", lambda: (cpu, ""))
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    found = mach_o.read(compiler.object_code(None, []))
    assert (found.cpu_type, found.defined) == (cpu_type, {"_kernel"})
    assert found.undefined <= {"_pow", "_sqrt", "_bzero", "_memset", "_memcpy"}  # which are all in libSystem
    assert set() < found.relocations <= relocations


def test_a_scan_prepares_exactly_the_kernels_that_it_calls(monkeypatch, tmp_path):
    tensors = {"token_embd.weight": quantised(weights((8, 64)), "Q8_0"), "norm.weight": weights(64, "F16")}
    prepared = set()
    monkeypatch.setattr(cpu_device, "prepare", lambda efforts, threads: prepared.update(efforts))
    monkeypatch.setattr(loader, "_loaded", {})
    tensorcheck.scan(write_gguf(tmp_path / "model.gguf", tensors))
    assert (len(prepared), prepared) == (5, set(loader._loaded))


@pytest.mark.parametrize("python", [sys.executable, "/absent/python"])
def test_kernels_are_shared_out_and_a_helper_that_fails_is_made_up_for(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    efforts = {(Kernel("cpu.kernels.operators:gather", (width,)), (int,) * 6): 2.0 for width in (1, 2)}
    built_here, object_code = [], compiler.object_code
    monkeypatch.setattr(compiler, "object_code", lambda *given: built_here.append(1) or object_code(*given))
    with helpers.shared_out(loader.build_here, efforts, 2) as builds:
        assert [build()[:4] for build in builds.values()] == [
            b"\x7fELF" if system.OBJECT_FORMAT == "ELF" else mach_o.MAGIC
        ] * 2
    assert len(built_here) == (1 if os.path.exists(python) else 2)


def test_the_calling_programs_own_numba_code_still_runs():
    compiler.object_code(lambda x: int(x * 0.5), [int])
    assert numba.njit(lambda x: int(np.arange(x).sum() * 0.5))(5) == 5


@linux_only
def test_another_cpu_gets_code_of_its_own(monkeypatch):
    keys, fetch = [], cache.fetch
    monkeypatch.setattr(cache, "fetch", lambda key, build: keys.append(key) or fetch(key, build))
    monkeypatch.setattr(loader, "_loaded", {})
    tensorcheck.scan({"x": weights(9)})
    flags = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    assert flags.partition(":")[2] in keys[0]


@linux_only
def test_cpus_are_told_apart_by_their_own_architectures_fields(monkeypatch, tmp_path):
    def key(machine, *lines):
        (tmp_path / "cpuinfo").write_text("\n".join(lines))
        monkeypatch.setattr(system.posix, "MACHINE", machine)
        return loader._processor.__wrapped__()

    monkeypatch.setattr(system.posix, "CPU_INFO", tmp_path / "cpuinfo")
    neon, sve, x86 = "Features\t: fp asimd", "Features\t: fp asimd sve", "flags\t: sse2"
    n1, v1 = "CPU part\t: 0xd0c", "CPU part\t: 0xd40"
    assert len({key("aarch64", neon, n1), key("aarch64", sve, n1), key("aarch64", sve, v1), key("x86_64", x86)}) == 4
    assert key("aarch64", "BogoMIPS\t: 50", neon) == key("aarch64", "BogoMIPS\t: 51", neon)
    assert key("aarch64", x86) == key("x86_64", neon)  # under an emulator
    assert llvm.get_host_cpu_name() in key("aarch64", x86)


@x86_only
@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("@n = internal constant i64 41", "large"),
        ("@n = internal global i64 41", "large"),  # which may be written
        ("@n = internal constant i64 41", "small"),  # whose addresses are relative
    ],
)
def test_what_the_small_linker_cannot_do_is_left_to_llvm(text, model):
    module = llvm.parse_assembly(
        text + "\ndefine i64 @kernel() {\n%a = load volatile i64, ptr @n\n%b = add i64 %a, 1\nret i64 %b\n}"
    )
    compiler.machine()  # which starts LLVM
    layout = {"reloc": "pic" if model == "small" else "static", "codemodel": model}
    machine = llvm.Target.from_triple(compiler.triple()).create_target_machine(**layout)
    code = machine.emit_object(module)
    assert (linker.link_plainly(code) is not None) == ("constant" in text and model == "large")
    _owner, address = linker.link(code)
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == 42


@pytest.mark.parametrize("settings", [{}, {"NUMBA_CPU_NAME": "generic"}, {"NUMBA_ENABLE_AVX": "0"}], ids=str)
def test_machine_code_is_for_the_cpu_that_numba_optimises_for(settings):
    script = (
        "import numba; from tensorcheck.devices.cpu.compiler import target; "
        "assert target() == numba.njit(lambda: 0).targetctx.codegen().magic_tuple()[1:]"
    )
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | settings).returncode == 0


def test_llvm_links_cached_code_without_numba(path):
    expected = run("scan", save(path, {"x": planted(weights(50_000, "BF16"), 30_000, np.nan)}), "--format", "json")
    setup = "from tensorcheck.devices.cpu import linker; linker.link = linker.link_by_llvm"
    done = run_without("numba.core", "scan", path, "--format", "json", setup=setup)
    assert (done.returncode, done.stdout, done.stderr) == (1, expected.stdout, "")


@pytest.mark.skipif("+avx2" not in compiler.target()[1], reason="this CPU cannot run Haswell's code")
def test_without_avx_512_the_loops_are_as_accurate_and_still_vectorised():
    tests = "tests/commands/test_statistics.py", "tests/devices/test_cpu.py"
    chosen = "(bit_pattern and (cpu-F16 or cpu-BF16)) or (float32_sums_fail and cpu) or hot_loops or widest"
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", chosen]
    # Given the name alone, Numba would add the host's own features.
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma"}
    done = subprocess.run(command, cwd=os.path.dirname(cache.PACKAGE), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@x86_only
def test_the_widest_registers_are_those_of_the_named_cpu():
    text = compiler.machine().emit_assembly(scan_kernel("BF16"))
    if os.environ.get("NUMBA_CPU_NAME") == "haswell":
        assert "%zmm" not in text
        assert re.search(r"vfmadd\d+ps.*%ymm", text)
    assert re.search(r"addps.*%[xyz]mm", text)


@x86_only
def test_a_cpu_with_nothing_past_sse2_is_as_accurate():
    tests = "tests/commands/test_statistics.py", "tests/ops/test_scaling.py"
    chosen = "(bit_pattern and cpu-F16) or (float32_sums_fail and cpu) or (rounded_once and cpu- and -F16)"
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", chosen]
    done = subprocess.run(command, cwd=os.path.dirname(cache.PACKAGE), env=environment, capture_output=True, text=True)
    assert "9 passed" in done.stdout
    assert done.returncode == 0


def test_an_error_waits_for_every_thread():
    all_began, began, ended = threading.Barrier(4), [], []

    def work(first, _stop):
        if threading.current_thread() is not threading.main_thread():
            began.append(first)
        all_began.wait(30)
        if first == began[0]:
            raise OSError("the first helper fails")
        time.sleep(0.1 * (first in began))
        ended.append(first)

    with pytest.raises(OSError, match="first helper"):
        threads.share(work, 4, 1, 4)
    assert len(ended) == 3
