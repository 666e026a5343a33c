"""What only Windows has: its paths, its locks, its code pages and its Ctrl-C."""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import tensorcheck
from tensorcheck import system
from tensorcheck.paths import stays_inside
from tests.files import (
    assert_refused,
    mismatches,
    pack,
    planted,
    run,
    run_json,
    run_process,
    save,
    save_shards,
    seal,
    weights,
)
from tests.saves import flip

pytestmark = pytest.mark.windows
NAME, X = "model.safetensors", weights((64, 64))
HEALTHY, BROKEN = {"w": X}, {"w": planted(X, (1, 2), np.nan)}


def rules(*arguments, status=1):
    return [finding["rule"] for finding in run_json("scan", *arguments, status=status)["findings"]]


@contextmanager
def held_open(path):
    """As a program holds it that shares it with no other."""
    import _winapi

    handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        yield
    finally:
        _winapi.CloseHandle(handle)


@pytest.mark.parametrize(
    "spell",
    [
        lambda folder: folder.replace("\\", "/"),
        lambda folder: folder + "\\",
        lambda folder: folder + '"',  # what PowerShell makes of 'my model\'
        lambda folder: "\\\\?\\" + folder,
        lambda folder: folder[2:],
        lambda folder: folder[:2] + "my model",
        lambda folder: "~\\my model",
        lambda folder: folder.upper(),
        lambda folder: folder.upper() + "\\MODEL.SAFETENSORS.INDEX.JSON",
    ],
    ids=["slashes", "backslash", "quote", "unlimited", "no drive", "drive", "home", "upper case", "upper-case index"],
)
def test_a_path_in_each_of_its_spellings(tmp_path, monkeypatch, spell):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    save_shards(tmp_path / "my model", [{"v": X}, BROKEN])
    assert rules(spell(str(tmp_path / "my model"))) == ["nan"]


def test_one_file_in_two_spellings_is_one_file(path):
    report = run_json("scan", save(path, HEALTHY), str(path).upper())
    assert [file["path"] for file in report["files"]] == [str(path)]
    assert_refused(run("unscale", path, str(path).upper(), "--scale", 2), "over the input")


def test_a_share_is_reached_at_any_length():
    short, long = "\\\\server\\share\\model", "\\\\server\\share\\" + "\\".join(["m" * 100] * 3)
    assert (system.reachable(short), system.reachable(long)) == (short, "\\\\?\\UNC" + long[1:])


def test_every_command_takes_paths_of_over_260_characters(tmp_path):
    deep = tmp_path.joinpath(*["folder" * 15] * 3)
    good, bad, out = (deep / name for name in ("good", "bad", "out"))
    for folder, tensors in (good, HEALTHY), (bad, BROKEN):
        os.makedirs(system.reachable(str(folder)))
        with open(system.reachable(str(folder / NAME)), "wb") as file:
            file.write(pack(tensors))
    assert rules(tmp_path, "--cache", deep / "cache") == ["nan"]
    assert run("repair", bad, out, "--from", good, "-o", deep / "report.html").returncode == 0
    assert run("diff", good, seal(out)).returncode == 0
    assert rules(out, "--verify", status=0) == []


def test_a_junction_is_followed_once(tmp_path):
    import _winapi

    save(tmp_path / "model" / NAME, BROKEN)
    try:
        _winapi.CreateJunction(str(tmp_path), str(tmp_path / "model/back"))
    except OSError:
        pytest.skip("needs junctions, which Wine 8 lacks")
    assert system.is_link(str(tmp_path / "model/back"))
    assert rules(tmp_path) == ["nan"]


def test_seals_have_slashes_and_cannot_lead_out_of_their_folder(tmp_path):
    path = save(tmp_path / "unet" / NAME, HEALTHY)
    assert run_json("seal", tmp_path)["sealed"] == [f"unet/{NAME}"]
    flip(path, 5000)
    assert mismatches(tmp_path) == [(NAME, "w")]
    assert not any(map(stays_inside, ["..\\x", "a\\..\\..\\x", "C:x", "C:/x", "\\x", "//server/share/x"]))


def test_a_file_that_another_program_holds_is_named(path, tmp_path):
    with held_open(save(path, HEALTHY)):
        assert_refused(run("scan", path), f"{NAME}: another program has it open")
    (report := tmp_path / "report.txt").write_text("older")
    with held_open(report):
        assert_refused(run("scan", path, "-o", report), "report.txt", "another program has it open")
    assert (report.read_text(), len(os.listdir(tmp_path))) == ("older", 2)


def test_a_trainer_may_delete_a_file_that_is_being_read(path):
    descriptor = system.open_to_read(str(save(path, HEALTHY)))
    path.unlink()
    os.close(descriptor)
    assert not path.exists()


def test_a_rewrite_that_keeps_the_size_and_the_time_is_not_taken_from_the_cache(path, tmp_path):
    before = save(path, HEALTHY).stat()
    assert [tensorcheck.scan(path, cache=tmp_path / "cache").files[0].cached for _ in "12"] == [False, True]
    with path.open("r+b") as file:
        file.write(pack(BROKEN))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not tensorcheck.scan(path, cache=tmp_path / "cache").passed


def test_a_pipe_gets_utf_8_and_bare_line_feeds(tmp_path):
    path = save(tmp_path / "模型" / NAME, {"权重": BROKEN["w"]})
    text = run_process("scan", path, text=False).stdout
    assert ("模型" in text.decode(), "权重" in text.decode(), b"\r" in text) == (True, True, False)
    done = run_process("scan", "-", "--format", "json", text=False, input=f"{path}\r\n".encode())
    assert json.loads(done.stdout)["findings"][0]["tensor"] == "权重"


def test_a_narrow_code_page_gets_escapes(path):
    done = run_process("scan", save(path, {"权": BROKEN["w"]}), env=os.environ | {"PYTHONIOENCODING": "cp437"})
    assert (done.returncode, "\\u6743" in done.stdout) == (1, True)


def test_output_that_is_thrown_away_keeps_the_verdict(path):
    assert run_process("scan", save(path, BROKEN), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode == 1
    assert run_process("scan", path, "-o", "NUL").returncode == 1


def test_kernels_are_kept_with_the_users_local_data(path, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TENSORCHECK_CACHE_DIR"}
    environment["LOCALAPPDATA"] = str(tmp_path / "local")
    notices = [run_process("scan", save(path, HEALTHY), env=environment).stderr for _ in "12"]
    assert ("compiling" in notices[0], notices[1]) == (True, "")
    assert any((tmp_path / "local/tensorcheck").glob("*.kernel"))


INTERRUPTED = """
import signal, sys, threading
threading.Thread(target=lambda: sys.stdin.read(1) and signal.raise_signal(signal.{}), daemon=True).start()
from tensorcheck.__main__ import main
main()
"""


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGBREAK", 149)])
def test_ctrl_c_and_ctrl_break_end_a_wait_and_leave_nothing(tmp_path, name, status):
    """A console's handler too runs on a thread of its own."""
    save(tmp_path / "run/step-1" / NAME, HEALTHY)
    assert run("scan", tmp_path).returncode == 0
    command = [sys.executable, "-c", INTERRUPTED.format(name), "timeline", "run", "--watch", "-o", "out.json"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        lines = process.stdout.readline() + process.stdout.readline()
        try:
            process.communicate(b"!", timeout=20)
        finally:
            process.kill()
    assert b"step-1" in lines
    assert (process.returncode, list(tmp_path.glob(".tensorcheck-*"))) == (status, [])


def test_the_cuda_driver_is_looked_for_under_its_own_name(monkeypatch):
    from tensorcheck.interop import driver

    asked = []
    monkeypatch.setattr(ctypes, "CDLL", lambda name: asked.append(name) or ctypes.WinDLL("absent.dll"))
    with pytest.raises(tensorcheck.TensorcheckError, match="no NVIDIA driver"):
        driver._library.__wrapped__()
    assert asked == ["nvcuda.dll"]
