"""IN is never written to, and OUT appears whole or not at all."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

from tests.files import assert_refused, on_a_full_disk, planted, run, run_process, save, weights
from tests.repairs import repair, snapshot

TENSORS = {"x": planted(weights(30_000), 5, np.nan)}
FILL = "--fill", "zero", "--force"
# The process sends itself a signal at one of its calls that write, or else ends as usual.
MORTAL = """
import itertools, os, sys
from tensorcheck.__main__ import main
number, fatal, calls = int(sys.argv.pop(1)), int(sys.argv.pop(1)), itertools.count()

def hook(event, arguments):
    writes = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and ".tensorcheck-" in str(arguments[0]) + str(arguments[1]) and next(calls) == fatal:
        os.kill(os.getpid(), number)

sys.addaudithook(hook)
main()
"""


@pytest.fixture
def top(tmp_path):
    save(tmp_path / "store/in/model.safetensors", TENSORS)
    save(tmp_path / "blobs/1", TENSORS)
    save(tmp_path / "source/model.safetensors", {"x": weights(30_000)})
    (tmp_path / "hops").mkdir()
    (tmp_path / "hops/1").symlink_to("../blobs/1")
    (tmp_path / "store/in/linked.safetensors").symlink_to("../../hops/1")
    (tmp_path / "link").symlink_to("store/in")
    (tmp_path / "soft.safetensors").symlink_to("store/in/model.safetensors")
    os.link(tmp_path / "store/in/model.safetensors", tmp_path / "hard.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    ("given", "out"),
    [
        *(("store/in", out) for out in ("store/in", "store/in/", "store/in/.", "store/in/new", "store", "link")),
        *(("store/in", out) for out in ("link/new", "blobs", "hops", "store/../store/in")),
        *(("store/in/model.safetensors", out) for out in ("soft.safetensors", "hard.safetensors")),
        ("store/in/model.safetensors", "link/model.safetensors"),
        ("store/in/linked.safetensors", "blobs/1"),
        ("soft.safetensors", "store/in/model.safetensors"),
        ("link", "store/in"),
    ],
)
def test_the_input_is_not_written_to_by_any_name(top, given, out):
    before = snapshot(top)
    assert_refused(run("repair", given, out, *FILL, cwd=top), "will not")
    assert snapshot(top) == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("store/in", "source", "--from", "source", "--force"), "would change SOURCE"),
        (("store/in", "source", "--from", "source/model.safetensors", "--force"), "would change SOURCE"),
        (("store/in", "source"), "--force"),
        (("store/in", "out", "-o", "store/in/report.json"), "inside the input"),
        (("store/in", "source", "--force", "-o", "source/report.json"), "report inside"),
        (("store/in", "out", "--from", "absent"), "absent: no such file"),
        (("store/in", "absent/out"), "cannot write absent/out"),
        (("store/in", "s3://bucket/out"), "local path"),
        (("source", "store", "--force"), "what the input lacks: in"),
        (("source", "hard.safetensors", "--force"), "a folder over"),
        (("soft.safetensors", "source", "--force"), "is a folder"),
        (("soft.safetensors", "out.gguf"), "stays a safetensors file"),
        (("absent", "out"), "absent: no such file"),
    ],
)
def test_what_is_refused_changes_nothing(top, arguments, words):
    before = snapshot(top)
    assert_refused(run("repair", *arguments, cwd=top), words)
    assert snapshot(top) == before


@pytest.mark.parametrize("name", [".git/HEAD", "train.py"])
def test_force_loses_nothing_that_the_input_lacks(top, name):
    (kept := top / "source" / name).parent.mkdir(exist_ok=True)
    kept.touch()
    assert_refused(run("repair", "store/in", "source", *FILL, cwd=top), f"lacks: {name.split('/')[0]}")
    assert kept.exists()


def test_a_file_that_still_fails_its_sum_is_no_pass(top):
    (top / "source/SHA256SUMS").write_text(f"{'0' * 64}  model.safetensors\n")
    assert run("repair", "source", "out", cwd=top).returncode == 1


def test_links_to_files_become_files_and_those_to_its_own_folders_stay(top):
    given, out = top / "store/in", top / "out"
    save(given / "step-1/model.safetensors", TENSORS)
    (given / "best").symlink_to(given / "step-1")
    (given / "outside").symlink_to(top / "source")
    (top / "source/back").symlink_to(top / "source")
    blob = (top / "blobs/1").read_bytes()
    repair(given, out, *FILL)
    assert [name for name in sorted(os.listdir(out)) if (out / name).is_symlink()] == ["best"]
    assert [os.readlink(out / name) for name in ("best", "outside/back")] == ["step-1", "."]
    assert (top / "blobs/1").read_bytes() == blob != (out / "linked.safetensors").read_bytes()


def test_a_link_that_leads_nowhere_is_not_dropped_in_silence(top):
    (top / "blobs/1").unlink()
    (gap,) = repair(top / "store/in", top / "out", *FILL, status=2)["not_checked"]
    assert gap["path"].endswith("linked.safetensors")


def test_an_out_that_is_a_link_is_replaced_and_not_followed(top):
    blob = (top / "blobs/1").read_bytes()
    repair(top / "source/model.safetensors", top / "hops/1", "--force")
    assert ((top / "hops/1").is_symlink(), (top / "blobs/1").read_bytes()) == (False, blob)


@pytest.mark.unix
def test_the_copy_is_as_private_as_the_input(top):
    (top / "source").chmod(0o700)
    (top / "source/model.safetensors").chmod(0o400)
    repair(top / "source", top / "out")
    assert [stat.S_IMODE((top / name).stat().st_mode) for name in ("out", "out/model.safetensors")] == [0o700, 0o600]


@pytest.mark.unix
@pytest.mark.parametrize("given", ["store/in", "store/in/model.safetensors"])
def test_a_full_disk_leaves_the_older_copy_and_nothing_else(top, given):
    assert run("repair", given, "out", cwd=top).returncode == 1
    before, names = snapshot(top), os.listdir(top)
    done = run_process("repair", given, "out", *FILL, cwd=top, preexec_fn=on_a_full_disk)
    assert_refused(done, "cannot write out: file too large")
    assert (snapshot(top), os.listdir(top)) == (before, names)


@pytest.mark.unix
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_kill_at_any_write_leaves_a_whole_copy_or_none(top, name):
    number = signal.Signals[name]
    assert run("repair", "source", "out", cwd=top).returncode == 0
    assert run("repair", "store/in", "whole", *FILL, cwd=top).returncode == 0
    older, whole, before = snapshot(top / "out"), snapshot(top / "whole"), snapshot(top / "store")
    for fatal in range(1, 20):
        command = [sys.executable, "-c", MORTAL, str(number.value), str(fatal), "repair", "store/in", "out", *FILL]
        if not subprocess.run(command, cwd=top, capture_output=True).returncode:
            break
        if number == signal.SIGKILL:  # each run removes the draft of the one before
            assert (snapshot(top / "out") in (older, None), len(list(top.glob(".tensorcheck-*")))) == (True, 1)
        else:
            assert (snapshot(top / "out"), list(top.glob(".tensorcheck-*"))) == (older, [])
    assert fatal > 5
    assert (snapshot(top / "out"), snapshot(top / "store"), list(top.glob(".tensorcheck-*"))) == (whole, before, [])


def test_the_text_lists_each_change_and_then_the_scan(top):
    save(top / "odd.safetensors", {"a\x1b[2J\n": TENSORS["x"]})
    lines = run("repair", "odd.safetensors", "out.safetensors", "--fill", "zero", cwd=top).stdout.splitlines()
    assert lines[:3] == [
        "wrote out.safetensors, with 1 change",
        "  zeroed    a\\x1b[2J\\n  in out.safetensors",
        "            1 value not finite, at [5]",
    ]
    assert (lines[3].split()[:2], lines[4:]) == (
        ["PASS", "out.safetensors"],
        ["the safetensors library can open 1 file"],
    )


def test_a_refusal_by_the_safetensors_library_fails_the_repair(top, monkeypatch):
    import safetensors

    def refuse(*_):
        raise safetensors.SafetensorError("no")

    monkeypatch.setattr(safetensors, "safe_open", refuse)
    (finding,) = repair(top / "source", top / "out", status=1)["findings"]
    assert "library refuses it: no" in finding["message"]


@pytest.mark.parametrize("dtype", ["F4", "F8_E8M0", "C64"])
def test_a_dtype_that_an_old_safetensors_library_lacks_is_no_fault(path, tmp_path, dtype):
    assert (
        repair(save(path, TENSORS | {"new": weights(8, dtype)}), tmp_path / "out.safetensors", *FILL)["verdict"]
        == "pass"
    )


@pytest.mark.parametrize("source", [(), ("--from", "source")], ids=["alone", "from"])
def test_force_loses_nothing_in_a_subfolder(top, source):
    save(top / "pipeline/unet/model.safetensors", TENSORS)
    assert run("repair", "pipeline", "out", *FILL, cwd=top).returncode == 0
    mine = save(top / "out/unet/lora/mine.safetensors", TENSORS)
    assert_refused(run("repair", "pipeline", "out", *FILL, *source, cwd=top), "lacks: unet/lora")
    assert mine.exists()


def test_a_seal_beside_out_needs_force_and_its_loss_is_listed(top):
    (older := top / "out.safetensors.tensorcheck.seal").write_text("of a file that is gone")
    assert_refused(run("repair", "source/model.safetensors", "out.safetensors", cwd=top), older.name, "--force")
    (change,) = repair(top / "source/model.safetensors", top / "out.safetensors", "--force")["changes"]
    assert (change["action"], change["path"], older.exists()) == ("dropped", str(older), False)
