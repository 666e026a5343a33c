"""The command, and how it behaves as a process."""

import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tensorcheck
from tensorcheck import system
from tensorcheck.paths import slashed
from tests.files import (
    COMMAND,
    assert_refused,
    planted,
    run,
    run_process,
    run_without,
    save,
    save_sparse,
    strict_json,
    weights,
)

HEALTHY = {"fc.weight": weights((64, 32)), "fc.bias": weights(64)}
BROKEN = HEALTHY | {"fc.weight": planted(weights((64, 32)), (3, 5), np.nan)}
VAST = 1 << 38  # values, which take far longer to scan than a test waits


@pytest.fixture(autouse=True, scope="module")
def _compiled():
    tensorcheck.scan(HEALTHY)


def test_a_healthy_file_gets_one_line(path):
    done = run_process("scan", path.name, cwd=save(path, HEALTHY).parent)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "PASS  model.safetensors   2 tensors  2.1K values  F32  8.6 kB\n"


def test_a_fault_is_shown_under_its_files_verdict(tmp_path):
    save(tmp_path / "a.safetensors", HEALTHY)
    save(tmp_path / "b.safetensors", BROKEN)
    done = run("scan", tmp_path)
    lines = done.stdout.splitlines()
    assert done.returncode == 1
    assert [line[:4] for line in lines[:2]] == ["PASS", "FAIL"]
    assert lines[2:4] == ["  error  nan  fc.weight  F32 [64, 32]", "         1 NaN, at [3, 5]"]
    assert lines[-1] == "1 passed, 1 failed"


def test_json_has_the_documented_fields(path):
    tensors = {"x": np.array([[3, 0], [np.nan, -4]], np.float32), "vast": np.full(2, 1.7e308)}
    done = run("scan", save(path, tensors), "--format", "json")
    report = strict_json(done.stdout)
    assert (done.returncode, report["schema"], report["verdict"], report["values_read"]) == (1, 1, "fail", True)
    (file,), (finding, huge) = report["files"], report["findings"]
    assert (huge["rule"], huge["tensor"]) == ("huge-value", "vast")
    assert (file["path"], file["bytes"], report["not_checked"]) == (str(path), path.stat().st_size, [])
    exact = dict(name="x", dtype="F32", shape=[2, 2], count=4, nan=1, posinf=0, neginf=0, zeros=1, min=-4, max=3, l1=7)  # noqa: C408
    rounded = {"mean": -1 / 3, "std": np.std([3, 0, -4]), "l2": 5}
    assert file["tensors"][0] == exact | {key: pytest.approx(value) for key, value in rounded.items()}
    assert file["tensors"][1]["l1"] == "Infinity"
    assert finding.pop("message").startswith("1 NaN, at [1, 0]. ")
    assert finding.pop("checkpoint") == str(path)
    assert finding == {"rule": "nan", "severity": "error", "path": str(path), "tensor": "x", "index": [1, 0]}


def test_json_is_the_same_on_1_and_3_threads(path, device):
    save(path, {"big": weights(30_000_001, "BF16"), **{f"t{i}": weights(i * 1000, seed=i) for i in range(40)}})
    one, three = (run("scan", path, "--format", "json", "--device", device, "--threads", n) for n in (1, 3))
    assert (one.returncode, three.returncode) == (0, 0)
    assert one.stdout == three.stdout


def test_stats_adds_a_table(path):
    _, heading, row = run("scan", save(path, {"x": np.array([3, -4], np.float32)}), "--stats").stdout.splitlines()
    assert " ".join(heading.split()) == "tensor dtype shape nan posinf neginf zeros min max mean std l1 l2"
    assert " ".join(row.split()) == "x F32 [2] 0 0 0 0 -4 3 -0.5 3.5 7 5"


def test_header_only_says_that_values_were_not_read(path):
    done = run("scan", save(path, BROKEN), "--header-only")
    assert done.returncode == 0
    assert "not checked: the values" in done.stdout
    assert "not checked: the values" in run("scan", path, "--header-only", "-q").stdout
    report = strict_json(run("scan", path, "--header-only", "--format", "json").stdout)
    assert (report["values_read"], report["files"][0]["tensors"][0]["nan"]) == (False, None)


def test_quiet_shows_only_problems(tmp_path):
    assert run("scan", "-q", save(tmp_path / "a.safetensors", HEALTHY)).stdout == ""
    save(tmp_path / "b.safetensors", BROKEN)
    done = run("scan", "-q", tmp_path)
    assert (done.returncode, done.stdout[:4], "a.safetensors" in done.stdout) == (1, "FAIL", False)


def test_many_findings_are_summed_up(path):
    output = run("scan", save(path, {f"t{i}": np.full(2, np.nan, np.float32) for i in range(1000)})).stdout
    assert output.splitlines()[-2:] == ["  error  nan  and 995 more, which --format json lists", "         995 t*"]
    assert len(output.splitlines()) < 20
    assert len(strict_json(run("scan", path, "--format", "json").stdout)["findings"]) == 1000


def test_names_stay_text(tmp_path):
    name = "\x1b[2Jx\nPASS\u202e \u00e9"
    stem = os.fsdecode(b"\xff\n") if sys.platform == "linux" else "\u202e"  # the others refuse the first
    save(tmp_path / f"{stem}.safetensors", {name: np.full(2, np.nan, np.float32)})
    done = run_process(
        "scan", tmp_path, "--stats", env=os.environ | {"PYTHONIOENCODING": "latin-1"}, encoding="latin-1"
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert all(line.isprintable() and not line.startswith("PASS") for line in done.stdout.splitlines())
    assert r"\x1b[2Jx\nPASS\u202e " + "\u00e9" in done.stdout
    assert strict_json(run("scan", tmp_path, "--format", "json").stdout)["findings"][0]["tensor"] == name


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing"], "missing: no such file"),
        (["empty"], "empty: no .safetensors files"),
        pytest.param(["pipe"], "pipe: not a regular file", marks=pytest.mark.unix),
        (["model.safetensors", "--include", "fc"], "'fc' matches no tensor"),
        (["model.safetensors", "--device", "cuda"], "CUDA is not available"),
        (["model.safetensors", "-o", "missing/report.json"], "cannot write missing/report.json"),
        (["model.safetensors", "-o", "empty"], "cannot write empty"),
        (["model.safetensors", "-o", "new/"], "cannot write new/"),
        (["missing", "-o", "hard-link"], "may be a checkpoint"),
        (["model.safetensors", "-o", "model.safetensors"], "names a checkpoint"),
        (["model.safetensors", "-o", "other.safetensors"], "names a checkpoint"),
        (["model.safetensors", "-o", "hard-link"], "names a checkpoint"),
    ],
)
def test_a_job_that_cannot_be_done_gives_one_line_and_status_2(tmp_path, path, arguments, complaint):
    content = save(path, HEALTHY).read_bytes()
    (tmp_path / "empty").mkdir()
    if "pipe" in arguments:
        os.mkfifo(tmp_path / "pipe")
    os.link(path, tmp_path / "hard-link")
    names = os.listdir(tmp_path)
    if "cuda" in arguments:  # the driver reads this setting once in a process
        done = run_process("scan", *arguments, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    else:
        done = run("scan", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert complaint in slashed(done.stderr)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (content, names)


def test_2_wins_over_1(path):
    done = run("scan", save(path, BROKEN), "missing", "--format", "json")
    report = strict_json(done.stdout)
    assert (done.returncode, report["verdict"], len(report["findings"])) == (2, "incomplete", 1)
    assert report["not_checked"] == [{"path": "missing", "reason": "no such file or directory", "blocking": True}]


@pytest.mark.parametrize("arguments", [[], ["scan"], ["scan", "x", "--threads", "0"], ["scan", "x", "--nope"]])
def test_wrong_usage_is_status_2(arguments):
    done = run(*arguments)
    assert (done.returncode, "Usage:" in done.stderr) == (2, True)


def test_a_bug_shows_its_traceback_and_is_status_2(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("a bug")

    monkeypatch.setattr("click.Group.invoke", fail)
    done = run("devices")
    assert (done.returncode, done.stderr.startswith("Traceback"), "a bug" in done.stderr) == (2, True, True)
    with pytest.raises(AssertionError, match="Traceback"):
        assert_refused(done)


@pytest.mark.parametrize("target", ["model.safetensors", "missing"])
def test_a_job_leaves_logging_as_it_was(path, target):
    log = logging.getLogger("tensorcheck")
    before = log.level, list(log.handlers)
    run("scan", "-q", target, cwd=save(path, HEALTHY).parent)
    assert (log.level, log.handlers) == before


def test_an_output_file_gets_the_report_and_the_terminal_the_summary(tmp_path, path):
    target, has_modes = tmp_path / "report.json", sys.platform != "win32"
    done = run_process("scan", save(path, BROKEN), "-o", target, umask=0o027)
    assert (done.returncode, done.stdout[:4]) == (1, "FAIL")
    assert strict_json(target.read_text())["verdict"] == "fail"
    assert not has_modes or target.stat().st_mode & 0o777 == 0o640
    assert run("scan", path, "-o", target, "--format", "text").stdout == target.read_text()


@pytest.mark.unix
def test_an_output_that_is_a_pipe_is_written_to(path):
    done = run_process("scan", save(path, HEALTHY), "-q", "--format", "json", "-o", "/dev/stderr")
    assert strict_json(done.stderr)["verdict"] == "pass"


@pytest.mark.unix
def test_standard_output_by_name_gets_the_report_alone(path):
    done = run_process("scan", save(path, HEALTHY), "--format", "json", "-o", "/dev/stdout")
    assert strict_json(done.stdout)["verdict"] == "pass"


@pytest.mark.parametrize("start", [b"PK\x03\x04\0\0", b"GGUF\x03\0\0\0", b"\x80\x04\x95\x09\0\0"])
def test_a_report_never_replaces_weights_of_another_format(tmp_path, path, start):
    (target := tmp_path / "pytorch_model.bin").write_bytes(start)
    assert (run("scan", save(path, HEALTHY), "-o", target).returncode, target.read_bytes()) == (2, start)


@pytest.mark.parametrize("setting", ["NUMBA_OPT=0", "NUMBA_DISABLE_JIT=1"])
def test_a_numba_setting_that_prevents_compiling_is_named(path, setting):
    name, value = setting.split("=")
    done = run_process("scan", "-q", save(path, HEALTHY), env=os.environ | {name: value})
    assert (done.returncode, done.stderr.count("\n"), name in done.stderr) == (2, 1, True)


@pytest.mark.parametrize(("tensors", "status"), [(HEALTHY, 0), (BROKEN, 1)])
def test_a_closed_pipe_keeps_the_verdict(path, tensors, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = run_process("scan", save(path, tensors), "--stats", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, "")


@pytest.mark.linux
def test_a_full_disk_is_not_a_pass(path):
    with open("/dev/full", "w") as full:
        done = run_process("scan", save(path, HEALTHY), stdout=full)
    assert (done.returncode, done.stderr) == (
        2,
        "tensorcheck: cannot write to standard output: no space left on device\n",
    )


def start_reading(path, *arguments):
    """A scan that has begun on the values of a vast file."""
    process = subprocess.Popen(
        [*COMMAND, "scan", save_sparse(path, "F32", VAST), *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    while int(Path(f"/proc/{process.pid}/io").read_text().split()[1]) < 100 << 20:
        assert process.poll() is None
        time.sleep(0.01)
    return process


@pytest.mark.linux
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_run_leaves_the_old_report(tmp_path, path, number, status):
    target = tmp_path / "report.json"
    target.write_text("old")
    process = start_reading(path, "-o", target)
    process.send_signal(number)
    output, errors = process.communicate(timeout=20)
    assert (process.returncode, output, errors.strip()) == (status, b"", b"")
    assert (target.read_text(), len(os.listdir(tmp_path))) == ("old", 2)


@pytest.mark.unix
def test_ctrl_c_during_the_first_compile(tmp_path, path):
    environment = os.environ | {"TENSORCHECK_CACHE_DIR": str(tmp_path / "cache")}
    process = subprocess.Popen([*COMMAND, "scan", save(path, HEALTHY)], stderr=subprocess.PIPE, env=environment)
    assert b"compiling" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=20)[1].strip() == b""
    assert (process.returncode, (tmp_path / "cache").exists()) == (130, False)


def test_ctrl_c_during_the_imports(tmp_path):
    (tmp_path / "click.py").write_text("raise KeyboardInterrupt")
    done = run_process("--version", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.linux
def test_a_file_that_shrinks_gives_one_line(path):
    process = start_reading(path)
    os.truncate(path, 1000)
    output, errors = process.communicate(timeout=20)
    assert (process.returncode, output, errors.count(b"\n")) == (2, b"", 1)
    assert b"changed while it was being read" in errors


@pytest.mark.unix
def test_a_terminal_shows_a_bar_with_the_rate(path):
    ours, theirs = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen([*COMMAND, "scan", save_sparse(path, "F32", VAST)], stderr=theirs, env=environment)
    os.close(theirs)
    screen = b""
    while b"B/s" not in screen:
        screen += os.read(ours, 4096)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=20) == 130
    assert b"\x1b[?25h" in os.read(ours, 65536)  # the cursor is shown again
    os.close(ours)


def test_a_warm_run_imports_nothing_slow(path):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "scan", save(path, HEALTHY)]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    packages = {line.split("|")[-1].strip().split(".")[0] for line in imports.splitlines()}
    assert "click" in packages
    assert not packages & {"numba", "sqlite3", "numpy", "rich", "torch", "safetensors"}
    if (system.MACHINE, system.OBJECT_FORMAT) == ("x86_64", "ELF"):
        assert "llvmlite" not in packages
        assert run_without("pathlib", "scan", path).returncode == 0  # an editable install has imported it already


@pytest.mark.parametrize("command", ["scan {0}", "diff {0} {0}", "kl {0} {0}", "norm {0}", "show {0} w"])
def test_no_warm_command_needs_numba(tmp_path, command):
    np.savez_compressed(path := tmp_path / "a.npz", w=np.asfortranarray(weights((8, 8))))
    arguments = command.format(path).split()
    expected, done = run(*arguments), run_without("numba.core", *arguments)
    assert (done.returncode, done.stdout, done.stderr) == (0, expected.stdout, "")


def test_version_and_devices(device):
    assert run("--version").stdout == f"tensorcheck {tensorcheck.__version__}\n"
    assert run("devices").stdout.split()[:2] == ["cpu", "ready"]
    listed = strict_json(run("devices", "--format", "json").stdout)["devices"]
    assert (device, True) in [(entry["name"], entry["available"]) for entry in listed]
