"""Kills, full disks, races and forks: nothing is lost or wrong."""

import os
import resource
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from tests.files import COMMAND, assert_refused, planted, run, run_json, run_process, save, weights

BROKEN = {f"{i}.weight": planted(weights((8, 8), seed=i), (1, 2), np.nan) for i in range(40)}
HEALTHY = {f"{i}.weight": weights((8, 8), seed=i) for i in range(40)}
# Python ignores the signal that comes with a write past the limit on a file's size. Without that, the write kills it.
MORTAL = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); from tensorcheck.__main__ import main; main()"
WRITERS = {
    **{kind: ("scan", "bad", "-o", f"out.{kind}") for kind in ("txt", "json", "jsonl", "csv", "xml", "sarif", "html")},
    "trace": ("scan", "good", "--device", "npu", "--trace", "out.json"),
    "diff": ("diff", "good", "bad", "-o", "out.html"),
    "norm": ("norm", "good", "--axis", "0", "--write", "out.safetensors"),
    "unscale": ("unscale", "good/model.safetensors", "--scale", "2", "out.safetensors"),
}


def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def killed_while_writing(*arguments, **options):
    command = [sys.executable, "-B", "-c", MORTAL, *map(str, arguments)]
    return subprocess.run(command, preexec_fn=limit_files, capture_output=True, **options).returncode == -signal.SIGXFSZ


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "good/model.safetensors", HEALTHY)
    save(tmp_path / "bad/model.safetensors", BROKEN)
    return tmp_path


@pytest.mark.unix
@pytest.mark.parametrize("arguments", WRITERS.values(), ids=WRITERS)
def test_the_older_output_outlasts_a_full_disk_and_a_kill(folder, arguments):
    status, out = run(*arguments, cwd=folder).returncode, folder / arguments[-1]
    older = out.read_bytes()
    assert_refused(run_process(*arguments, cwd=folder, preexec_fn=limit_files), "cannot write")
    assert sorted(os.listdir(folder)) == ["bad", "good", out.name]
    assert killed_while_writing(*arguments, cwd=folder)
    assert out.read_bytes() == older
    assert run(*arguments, cwd=folder).returncode == status < 2


@pytest.mark.unix
def test_a_seal_is_whole_or_absent_after_a_full_disk_and_a_kill(folder):
    for name in "abcdef":
        (folder / "good" / name).write_text(name)
    assert run("scan", "good", cwd=folder).returncode == 0
    place, names = folder / "good/tensorcheck.seal", sorted(os.listdir(folder / "good"))
    assert_refused(
        run_process("seal", "good", cwd=folder, preexec_fn=limit_files), "cannot write good/tensorcheck.seal"
    )
    assert sorted(os.listdir(folder / "good")) == names
    assert killed_while_writing("seal", "good", cwd=folder)
    assert not place.exists()
    assert run_json("seal", folder / "good")["sealed"] == names
    older = place.read_bytes()
    assert_refused(run_process("seal", "--force", "good", cwd=folder, preexec_fn=limit_files), "cannot write")
    assert killed_while_writing("seal", "--force", "good", cwd=folder)
    assert place.read_bytes() == older
    assert run("scan", "--strict", "good", cwd=folder).returncode == 0


@pytest.mark.unix
def test_a_folder_is_not_left_half_written(folder):
    arguments = "unscale", "good", "out", "--scale", "2"
    assert run("unscale", "good", "warm", "--scale", "2", cwd=folder).returncode == 0
    assert killed_while_writing(*arguments, cwd=folder)
    assert not (folder / "out").exists()
    assert run(*arguments, cwd=folder).returncode == 0


@pytest.mark.unix
def test_the_cache_of_measurements_outlasts_a_full_disk_and_a_kill(folder):
    expected, arguments = run("scan", "bad", cwd=folder).stdout, ("scan", "bad", "--cache", "cache")
    assert run("scan", "good", "--cache", "cache", cwd=folder).returncode == 0
    full = run_process(*arguments, cwd=folder, preexec_fn=limit_files)
    assert (full.returncode, full.stdout, "going on without it" in full.stderr) == (1, expected, True)
    assert killed_while_writing(*arguments, cwd=folder)
    assert run(*arguments, cwd=folder).stdout == expected
    assert "from the cache" in run("scan", "good", "--cache", "cache", cwd=folder).stdout


def test_eight_first_runs_at_once_after_one_that_was_killed(folder):
    expected, environment = run("scan", "bad", cwd=folder).stdout, os.environ | {"TENSORCHECK_CACHE_DIR": "kernels"}
    options = {"cwd": folder, "env": environment}
    assert sys.platform == "win32" or killed_while_writing("scan", "bad", **options)
    jobs = [subprocess.Popen([*COMMAND, "scan", "bad"], stdout=subprocess.PIPE, text=True, **options) for _ in range(8)]
    assert [(job.communicate()[0], job.returncode) for job in jobs] == [(expected, 1)] * 8
    warm = run_process("scan", "bad", **options)
    assert (warm.stdout, warm.stderr) == (expected, "")


@pytest.mark.unix
def test_a_home_folder_that_cannot_be_written(folder):
    """Not even root can write below a device."""
    environment = {k: v for k, v in os.environ.items() if k not in ("TENSORCHECK_CACHE_DIR", "XDG_CACHE_HOME")}
    done = run_process("scan", "bad", cwd=folder, env=environment | {"HOME": os.devnull})
    assert (done.returncode, done.stdout) == (1, run("scan", "bad", cwd=folder).stdout)
    assert "set TENSORCHECK_CACHE_DIR" in done.stderr


FORKS = """
import logging, multiprocessing, threading, numpy as np, tensorcheck
from tensorcheck import ops

def work(_=None):
    return tensorcheck.scan("bad").findings, float(ops.p_norm(np.ones(1 << 22, np.float32), 1, threads=2))

def in_children():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(work, range(2)).get(200)

compiling = threading.Event()
logging.getLogger("tensorcheck.compile").addFilter(lambda record: compiling.set())
logging.getLogger("tensorcheck").setLevel("INFO")
threading.Thread(target=work).start()
compiling.wait()
during, own, after = in_children(), work(), in_children()
assert during == after == [own] * 2 and len(own[0]) == 40 and own[1] == 1 << 22
"""


FORK_BESIDE_A_GPU = """
import multiprocessing, threading, time, numpy as np
from unittest.mock import Mock
from numba.core.compiler_lock import global_compiler_lock
from tensorcheck import ops
from tensorcheck.devices.cuda import compiler, loader
from tensorcheck.interop import driver

def compile_slowly(*_):
    with global_compiler_lock:
        compiling.set()
        time.sleep(2)

compiling = threading.Event()
compiler.compile_ptx, compiler.assemble, driver.get = compile_slowly, Mock(return_value=b""), Mock(return_value=0)
threading.Thread(target=loader.function, args=(Mock(), Mock(), ())).start()
compiling.wait()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(ops.all_finite, [np.ones(4)]).get(60)
"""


@pytest.mark.unix
@pytest.mark.parametrize("script", [FORKS, FORK_BESIDE_A_GPU], ids=["cpu", "cuda"])
def test_a_fork_during_a_compile_and_after_threads_have_run(folder, script):
    environment = os.environ | {"TENSORCHECK_CACHE_DIR": "kernels"}
    assert subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, timeout=500).returncode == 0


@pytest.mark.unix
def test_kernels_compile_although_the_working_directory_is_deleted(tmp_path, path, device):
    save(path, {"x": weights(4, "U8")})
    (gone := tmp_path / "gone").mkdir()
    environment = os.environ | {"TENSORCHECK_CACHE_DIR": str(tmp_path / "kernels")}
    done = run_process("scan", path, "--device", device, cwd=gone, env=environment, preexec_fn=gone.rmdir)
    assert (done.returncode, done.stdout[:4], "compiling" in done.stderr) == (0, "PASS", True), done.stderr


@pytest.mark.unix
@pytest.mark.parametrize(
    "command",
    [
        "scan {0} --like {0}/step-1 --format sarif --cache {0}/cache",
        "scan {0} --format github",
        "timeline {0} -o {0}/report.html",
        "diff {0}/step-1 {0}/step-1",
        "show {0} x",
        "norm {0} --write {0}/norms",
        "unscale {0}/step-1 {0}/out --scale 2",
    ],
)
def test_only_relative_paths_need_the_working_directory(tmp_path, monkeypatch, command):
    save(tmp_path / "step-1/model.safetensors", {"x": weights(4)})
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    done = run(*command.format(tmp_path).split())
    assert done.returncode == 0, done.stderr
    assert_refused(run(*command.format("..").split()), "working directory")


def test_an_early_end_of_file_is_not_taken_for_an_interrupt(folder, monkeypatch):
    monkeypatch.setattr("tensorcheck.cli.scan.Scanner", mock.Mock(side_effect=EOFError("marshal data too short")))
    done = run("scan", "good", cwd=folder)
    assert (done.returncode, "marshal data too short" in done.stderr) == (2, True)
