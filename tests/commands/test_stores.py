"""Folders of many files, lists of paths, and results that come as they are ready."""

import os
import subprocess
import tracemalloc

import numpy as np
import pytest

import tensorcheck
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.execution import summaries
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import reading
from tensorcheck.rules.policy import Policy
from tests.files import (
    COMMAND,
    assert_refused,
    essence,
    gaps,
    on_a_full_disk,
    pack,
    planted,
    run,
    run_process,
    save,
    save_shards,
    save_sparse,
    strict_json,
    weights,
)
from tests.servers import wait_until

HEALTHY = {"w": weights((8, 8))}
BROKEN = {"w": planted(weights((8, 8)), (1, 2), np.nan)}


def records(text):
    return [strict_json(line) for line in text.splitlines()]


def test_the_store_has_its_faults(store, device):
    report = tensorcheck.scan(store, device=device)
    rules = {"not-safetensors", "truncated", "dead-rows", "zero-hole", "nan", "huge-value", "missing-shard"}
    rules |= {"inf", "bad-config"}
    assert {finding.rule for finding in report.findings if finding.severity != "note"} == rules
    assert [f.index for f in report.findings if "large" in f.path] == [(4999, 7), (2600, 1)]


def test_files_that_share_a_job_keep_their_own_results(tmp_path, device):
    for i in range(700):
        save(
            tmp_path / f"{i}.safetensors", {"w": np.full(1 + i, i, np.float32)} | ({} if i % 97 else {"x": BROKEN["w"]})
        )
    report = tensorcheck.scan(tmp_path, device=device, threads=3)
    assert [(file.tensors[0].count, file.tensors[0].max) for file in report.files] == [(1 + i, i) for i in range(700)]
    assert [f.path for f in report.findings] == [str(tmp_path / f"{i}.safetensors") for i in range(0, 700, 97)]


def test_results_do_not_depend_on_the_threads_or_the_neighbours(store):
    together = tensorcheck.scan(store, threads=5)
    assert together == tensorcheck.scan(store, threads=1)
    assert [tensorcheck.scan(file.path).files[0] for file in together.files] == list(together.files)


def test_a_file_that_fails_half_way_leaves_the_next_intact(tmp_path):
    large = save_sparse(tmp_path / "1.safetensors", "F32", 200 << 20)
    after = save(tmp_path / "2.safetensors", BROKEN)
    report = tensorcheck.scan(tmp_path, threads=1, progress=lambda *_: os.truncate(large, 1000))
    assert (report.files, len(gaps(report))) == (tensorcheck.scan(after).files, 1)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_file_that_has_failed_is_read_no_further(path, monkeypatch, threads):
    tries, summarise = [], summaries.summarise
    monkeypatch.setattr(summaries, "summarise", lambda *arguments: tries.append(1) or summarise(*arguments))
    save_sparse(path, "F32", 1 << 32)  # 1,024 tasks
    report = tensorcheck.scan(path, threads=threads, progress=lambda *_: os.truncate(path, 1000))
    assert report.verdict == "incomplete"
    assert 1 < len(tries) < 12 * threads


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("between", [0, 900])
def test_a_file_that_is_reached_twice_is_read_once(tmp_path, reads, link, between):
    first = save(tmp_path / "a.safetensors", {"twin": planted(weights((8, 8)), (1, 2), 1e30)})
    for i in range(between):
        save(tmp_path / f"b{i}.safetensors", HEALTHY)
    for name in "cd":
        link(first, tmp_path / f"{name}.safetensors")
    report = tensorcheck.scan(tmp_path, threads=1)
    assert [(f.path[-13], f.index) for f in report.findings] == [(name, (1, 2)) for name in "acd"]
    assert reads.count("twin") == 2  # to measure it, and to find the place


def test_both_names_of_a_file_that_changes_get_no_verdict(tmp_path):
    first = save(tmp_path / "a.safetensors", HEALTHY)
    os.link(first, tmp_path / "b.safetensors")
    report = tensorcheck.scan(tmp_path, progress=lambda *_: os.utime(first, (0, 0)))
    assert (report.files, len(gaps(report))) == ((), 2)


def test_paths_that_overlap_give_each_checkpoint_once(tmp_path):
    inner = save(tmp_path / "a/b/x.safetensors", HEALTHY)
    report = tensorcheck.scan([inner, tmp_path / "a/b", tmp_path, tmp_path / "a"])
    assert ([file.path for file in report.files], report.verdict) == ([str(inner)], "pass")
    (tmp_path / "a/empty").mkdir()
    assert len(gaps(tensorcheck.scan([tmp_path, tmp_path / "a/empty", tmp_path / "a/gone.safetensors"]))) == 2


def test_a_named_file_that_a_search_would_skip_is_still_read(tmp_path):
    save(tmp_path / "good.safetensors", HEALTHY)
    in_a_draft = ".tensorcheck-01234567-0123456789ab.part/new/x.safetensors"
    hidden = [save(tmp_path / name, BROKEN) for name in ("blob.jpg", in_a_draft)]
    assert tensorcheck.scan(tmp_path).passed
    assert [f.path for f in tensorcheck.scan([tmp_path, *hidden]).findings] == list(map(str, hidden))


def test_only_empty_files_are_taken_for_the_markers_of_the_hugging_face_cache(tmp_path):
    save(tmp_path / "good.safetensors", HEALTHY)
    broken = save(tmp_path / ".no_exist/a/x.safetensors", BROKEN)
    assert [f.path for f in tensorcheck.scan(tmp_path).findings] == [str(broken)]
    broken.write_bytes(b"")
    assert tensorcheck.scan(tmp_path).passed
    assert [f.path for f in tensorcheck.scan([tmp_path, broken]).findings] == [str(broken)]


def test_a_save_whose_weights_lie_behind_a_link_has_weights(tmp_path):
    save(tmp_path / "checkpoint-1/unet/model.safetensors", HEALTHY)
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2/unet").symlink_to("../checkpoint-1/unet")
    assert tensorcheck.scan(tmp_path).passed


@pytest.mark.parametrize(
    ("link", "target"),
    [("run/best", "run/checkpoint-2"), ("run/checkpoint-2/previous", "run/checkpoint-1"), ("run/a", "checkpoint-3")],
)
def test_a_link_does_not_hide_a_save_without_weights(tmp_path, link, target):
    save(tmp_path / "run/checkpoint-1/model.safetensors", HEALTHY)
    (tmp_path / (empty := target if target == "checkpoint-3" else "run/checkpoint-2")).mkdir()
    (tmp_path / link).symlink_to(tmp_path / target)
    found = [(f.rule, os.path.realpath(f.path)) for f in tensorcheck.scan(tmp_path / "run").findings]
    assert found == [("missing-weights", str(tmp_path / empty))]


def test_a_link_to_the_base_model_is_not_an_adapters_weights(tmp_path):
    base = save(tmp_path / "base/model.safetensors", HEALTHY).parent
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text("{}")
    (tmp_path / "lora/base").symlink_to(base)
    assert [f.rule for f in tensorcheck.scan(tmp_path / "lora").findings] == ["missing-weights"]


def test_each_of_two_indexes_is_checked_against_the_file_that_they_share(tmp_path, reads):
    save(tmp_path / "one.safetensors", HEALTHY)
    (tmp_path / "a.safetensors.index.json").write_text('{"weight_map": {"w": "one.safetensors"}}')
    (tmp_path / "b.safetensors.index.json").write_text('{"weight_map": {"gone": "one.safetensors"}}')
    assert (sorted(one.verdict for one in tensorcheck.scan(tmp_path).checkpoints), reads) == (["fail", "pass"], ["w"])


def test_an_index_that_names_a_file_with_a_slash_after_it(tmp_path):
    save(tmp_path / "one.safetensors", HEALTHY)
    (tmp_path / "a.safetensors.index.json").write_text('{"weight_map": {"w": "one.safetensors/"}}')
    assert [f.rule for f in tensorcheck.scan(tmp_path).findings] == ["index-mismatch"]


def test_shards_in_a_subfolder_belong_to_their_index_alone(tmp_path):
    save(tmp_path / "parts/one.safetensors", HEALTHY)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "./parts/one.safetensors"}}')
    assert [(c.path, c.verdict, len(c.files)) for c in tensorcheck.scan(tmp_path).checkpoints] == [
        (str(tmp_path), "pass", 1)
    ]


def test_a_log_keeps_no_results_in_memory(tmp_path):
    def peak(folders):
        paths = [str(tmp_path / str(i)) for i in range(folders)]
        tracemalloc.start()
        with reading(paths, "cpu", 1, None) as reader:
            scanner = Scanner(reader, Cache(None), Selection(), Policy())
            assert scanner.report(scanner.scan_paths(paths), keeps_all=False).verdict == "fail"
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    data = pack({f"{i}": BROKEN["w"] for i in range(30)})
    for i in range(8):
        (tmp_path / str(i)).mkdir()
        for j in range(50):
            (tmp_path / f"{i}/{j}.safetensors").write_bytes(data)
    assert tensorcheck.scan(tmp_path / "0").verdict == "fail"  # compiles
    assert peak(8) < peak(4) + 1_500_000  # the results of four folders take 4 MB


@pytest.mark.parametrize(
    "text", ["{0}\n{1}\n", "{0}\r\n\r\n{1}", "\ufeff{0}\n{1}\n", "{0}\0{1}\0", "{0}\n{1}\n{0}\n"], ids=repr
)
def test_paths_on_standard_input(tmp_path, text):
    paths = save(tmp_path / "z é.safetensors", HEALTHY), save(tmp_path / "a/model.safetensors", BROKEN).parent
    done = run_process("scan", "-", "--format", "json", input=text.format(*paths), encoding="utf-8")
    found = [(one["path"], one["verdict"]) for one in strict_json(done.stdout)["checkpoints"]]
    assert (done.returncode, found) == (1, [(str(paths[0]), "pass"), (str(paths[1]), "fail")])


def test_listed_shards_are_one_checkpoint(tmp_path):
    paths = save_shards(tmp_path, [{f"{i}": weights(4)} for i in range(3)], index=None)
    done = run("scan", "-", input="\n".join(map(str, paths[:2])))
    assert (done.returncode, "2 of 3" in done.stdout) == (0, True)
    paths[2].unlink()
    assert "missing-shard" in run("scan", "-", input="\n".join(map(str, paths[:2]))).stdout


@pytest.mark.parametrize(
    ("data", "word"),
    [(b"", "empty"), (b" \n", "empty"), (pack(HEALTHY), "checkpoint"), ("a".encode("utf-16"), "UTF-16")],
)
def test_what_is_no_list_is_refused(data, word):
    assert_refused(run("scan", "-", input=data.decode("latin-1"), encoding="latin-1"), "standard input", word)


@pytest.fixture
def endless(tmp_path):
    """Two quick checkpoints, and one that takes minutes."""
    for i, tensors in enumerate([HEALTHY, BROKEN]):
        save(tmp_path / f"store/{i}.safetensors", tensors)
    return save_sparse(tmp_path / "store/2.safetensors", "F32", 1 << 38).parent


def test_lines_come_while_the_job_goes_on(endless):
    with subprocess.Popen([*COMMAND, "scan", endless, "--format", "jsonl"], stdout=subprocess.PIPE) as job:
        lines = [strict_json(job.stdout.readline()) for _ in range(2)]
        job.kill()
    assert [line["verdict"] for line in lines] == ["pass", "fail"]


@pytest.mark.parametrize("stop", [subprocess.Popen.kill, subprocess.Popen.terminate])
@pytest.mark.parametrize("is_there", [False, True])
def test_a_stopped_job_keeps_its_lines_and_the_older_log(endless, tmp_path, stop, is_there):
    log = tmp_path / "log.jsonl"
    growing = tmp_path / "log.jsonl.partial" if is_there else log
    if is_there:
        log.write_text("older\n")
    with subprocess.Popen([*COMMAND, "scan", endless, "-o", log], stdout=subprocess.DEVNULL) as job:
        wait_until(lambda: growing.exists() and growing.read_text().count("\n") == 2)
        stop(job)
    assert [line["type"] for line in records(growing.read_text())] == ["checkpoint"] * 2
    assert not is_there or log.read_text() == "older\n"

    (endless / "2.safetensors").unlink()
    done = run("scan", endless, "-o", log)
    assert [line["verdict"] for line in records(log.read_text())] == ["pass", "fail", "fail"]
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 passed, 1 failed")
    assert sorted(os.listdir(tmp_path)) == ["log.jsonl", "store"]


@pytest.mark.unix
def test_a_log_on_a_full_disk_ends_with_a_whole_line(tmp_path):
    for i in range(300):
        save(tmp_path / f"store/{i}.safetensors", HEALTHY)
    assert run("scan", tmp_path / "store").returncode == 0  # compiles
    assert_refused(
        run_process("scan", tmp_path / "store", "-o", tmp_path / "log.jsonl", preexec_fn=on_a_full_disk), "cannot write"
    )
    assert {line["type"] for line in records((tmp_path / "log.jsonl").read_text())} == {"checkpoint"}


def test_a_log_says_what_the_json_says(store, tmp_path):
    arguments = "scan", store, tmp_path / "gone", "--ignore", "truncated", "--format"
    *lines, summary = records(run(*arguments, "jsonl").stdout)
    whole = strict_json(run(*arguments, "json").stdout)
    for member in ("files", "findings"):
        assert [item for line in lines for item in line[member]] == whole[member]
    assert all(summary[member] == whole[member] for member in ("verdict", "not_checked", "suppressed"))
    assert summary["verdict"] == "incomplete"


def test_the_npu_agrees(store):
    assert essence(tensorcheck.scan(store, device="npu"), store) == essence(tensorcheck.scan(store), store)
