"""`tensorcheck.scan` on files and folders."""

import gzip
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorcheck
from tensorcheck.paths import below
from tests.files import assert_refused, pack, planted, run, run_json, save, save_sparse, weights

HEALTHY = {"a.weight": weights((8, 8)), "b.weight": weights((8, 8))}
BROKEN = HEALTHY | {"b.weight": planted(weights((8, 8)), (1, 2), np.nan)}


def names(report, root):
    return [below(file.path, str(root)) for file in report.files]


def reasons(report):
    return [item.reason for item in report.not_checked if item.blocking]


def test_a_folder_is_searched_in_name_order(tmp_path):
    for name in ("b/model.safetensors", "a/deep/MODEL.SafeTensors", "top.safetensors"):
        save(tmp_path / name, HEALTHY)
    (tmp_path / ".no_exist").mkdir()
    for name in ("._top.safetensors", "config.json", ".no_exist/model.safetensors"):
        (tmp_path / name).touch()
    report = tensorcheck.scan(tmp_path)
    assert names(report, tmp_path) == ["top.safetensors", "a/deep/MODEL.SafeTensors", "b/model.safetensors"]
    assert report.passed


def test_links_are_followed_without_looping(tmp_path):
    blob = save(tmp_path / "blobs/0123abc", BROKEN)
    (tmp_path / "snapshots").mkdir()
    (tmp_path / "snapshots/model.safetensors").symlink_to(blob)
    (tmp_path / "snapshots/loop").symlink_to(tmp_path)
    report = tensorcheck.scan(tmp_path)
    assert (names(report, tmp_path), report.verdict) == (["snapshots/model.safetensors"], "fail")


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint-500"])
def test_a_dangling_link_is_not_a_pass(tmp_path, name):
    save(tmp_path / "good.safetensors", HEALTHY)
    (tmp_path / name).symlink_to(tmp_path / "gone")
    assert reasons(tensorcheck.scan(tmp_path)) == ["a symbolic link whose target is missing"]


def test_an_empty_folder_with_a_checkpoints_name_is_not_a_pass(tmp_path, path):
    save(tmp_path / "good.safetensors", HEALTHY)
    path.mkdir()
    assert reasons(tensorcheck.scan(tmp_path)) == ["an empty folder in place of a file"]


def test_a_report_is_true_only_if_it_passed():
    assert [bool(tensorcheck.scan(arrays)) for arrays in (HEALTHY, BROKEN, {})] == [True, False, False]


def test_gzip_without_a_timestamp_is_named(path):
    path.write_bytes(gzip.compress(pack(HEALTHY), mtime=0))
    assert "a compressed file" in tensorcheck.scan(path).findings[0].problem


def test_an_unreadable_folder_is_not_a_pass(tmp_path, path, monkeypatch):
    save(path, HEALTHY)
    (tmp_path / "locked").mkdir()
    scandir = os.scandir

    def refusing(folder):
        if folder.endswith("locked"):
            raise PermissionError(13, "Permission denied", folder)
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    report = tensorcheck.scan(tmp_path)
    assert (reasons(report), len(report.files)) == (["permission denied"], 1)


def test_trouble_with_one_file_does_not_stop_the_rest(tmp_path):
    (tmp_path / "1.safetensors").write_text("<html>")
    paths = [tmp_path / "1.safetensors", tmp_path / "missing", save(tmp_path / "3.safetensors", BROKEN)]
    report = tensorcheck.scan(paths)
    assert [finding.rule for finding in report.findings] == ["not-safetensors", "nan"]
    assert (report.verdict, report.passed) == ("incomplete", False)


def test_the_whole_tensors_of_a_truncated_file_are_scanned(path):
    path.write_bytes(pack(BROKEN | {"c.weight": weights(8)})[:-1])
    report = tensorcheck.scan(path)
    assert [(f.rule, f.tensor) for f in report.findings] == [("truncated", "c.weight"), ("nan", "b.weight")]
    assert [tensor.nan for tensor in report.files[0].tensors] == [0, 1, None]
    assert "1 of 3 tensors" in report.not_checked[0].reason
    assert report.verdict == "fail"


@pytest.mark.parametrize(
    ("options", "verdict", "scanned"),
    [
        ({"include": "a.*"}, "pass", ["a.weight"]),
        ({"exclude": ["a.*"]}, "fail", ["b.weight"]),
        ({"include": ["*.weight"], "exclude": "b*"}, "pass", ["a.weight"]),
        ({"include": ["a.*", "typo*"]}, "incomplete", ["a.weight"]),
        ({"include": "weight"}, "incomplete", []),
        ({"exclude": "*"}, "incomplete", []),
    ],
)
def test_selection_is_reported_and_never_passes_on_nothing(path, options, verdict, scanned):
    report = tensorcheck.scan(save(path, BROKEN), **options)
    assert (report.verdict, [tensor.name for tensor in report.files[0].tensors]) == (verdict, scanned)
    assert len(report.not_checked) >= 1


def test_a_glob_needs_to_match_in_only_one_file(tmp_path):
    save(tmp_path / "1.safetensors", {"x[0]": weights(3)})
    save(tmp_path / "2.safetensors", BROKEN)
    assert tensorcheck.scan(tmp_path, include="x[0]").passed


@pytest.mark.parametrize("nothing", [[], {}])
def test_nothing_is_not_a_pass(nothing):
    assert tensorcheck.scan(nothing).verdict == "incomplete"


@pytest.mark.parametrize("change", ["shrink", "grow", "rewrite", "rewrite unseen", "replace", "remove"])
def test_a_file_that_changes_while_it_is_read_gives_no_verdict(path, device, change):
    size = save_sparse(path, "F32", 100 << 20).stat().st_size
    os.utime(path, (0, 0))

    def meddle(done, total):
        if change.startswith("rewrite"):
            with path.open("r+b") as file:
                file.seek(1000)
                file.write(b"\xff" * 4)
            if change == "rewrite unseen":
                os.utime(path, (0, 0))
        elif change == "replace":
            os.utime(save_sparse(path.with_name("new"), "F32", 100 << 20, [(0, np.nan)]).replace(path), (0, 0))
        elif change == "remove":
            path.unlink(missing_ok=True)
        else:
            os.truncate(path, 1000 if change == "shrink" else size + 1)

    report = tensorcheck.scan(path, device=device, threads=1, progress=meddle)
    assert (report.verdict, report.files) == ("incomplete", ())
    assert "changed while it was being read" in reasons(report)[0]


def test_a_backup_that_links_to_a_file_does_not_change_it(path):
    save_sparse(path, "F32", 100 << 20)
    assert tensorcheck.scan(path, progress=lambda done, _: os.link(path, path.with_name(os.urandom(8).hex()))).passed


def test_progress_rises_to_the_total(tmp_path):
    sizes = [save_sparse(tmp_path / f"{i}.safetensors", "F32", 9 << 20).stat().st_size for i in range(2)]
    calls = []
    tensorcheck.scan(tmp_path, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert len(calls) > 4
    assert calls[-1] == (sum(sizes), sum(sizes))


def test_a_file_far_larger_than_the_memory_allowed(path):
    tensorcheck.scan(save_sparse(path, "F32", 1))  # compiles
    save_sparse(path, "F32", 1 << 29)
    script = "import sys, tensorcheck; sys.exit(not tensorcheck.scan(sys.argv[1], threads=2).passed)"
    done = subprocess.run(
        [sys.executable, "-c", script, path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
    )
    assert done.returncode == 0


def test_scans_from_several_threads_agree(path, device):
    save(path, {"x": weights(9_000_000, "BF16"), "y": weights(99)})
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda threads: tensorcheck.scan(path, threads=threads, device=device), [1, 2, 3, 5]))
    assert reports[0].passed
    assert reports == reports[:1] * 4


def test_bad_arguments_raise(path):
    with pytest.raises(ValueError, match="choose from"):
        tensorcheck.scan(path, device="tpu")
    for threads in (0, 1.5):
        with pytest.raises(ValueError, match="threads"):
            tensorcheck.scan(path, threads=threads)
    with pytest.raises(TypeError, match="an object that holds arrays"):
        tensorcheck.scan(7)


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("run[1]/step-*", ["run[1]/step-2/model.safetensors", "run[1]/step-10/model.safetensors"]),
        ("**/step-?/*.safetensors", ["run[1]/step-2/model.safetensors"]),
    ],
)
def test_a_glob_that_no_shell_has_expanded(tmp_path, pattern, found):
    for step in 10, 2:
        save(tmp_path / f"run[1]/step-{step}/model.safetensors", HEALTHY)
    report = run_json("scan", tmp_path / pattern)
    assert [below(file["path"], str(tmp_path)) for file in report["files"]] == found
    assert_refused(run("scan", tmp_path / "none-*"), "none-*")
