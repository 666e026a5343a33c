"""`--cache`"""

import hashlib
import json
import os
import random
import sqlite3
import struct
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import tensorcheck
from tensorcheck.dtypes import BF16
from tensorcheck.execution import cache as caching
from tensorcheck.execution import database as storing
from tensorcheck.records.tensors import Extent, Tensor
from tensorcheck.rules import roles
from tensorcheck.statistics import Measurement
from tests.files import COMMAND, assert_refused, essence, pack, planted, run, run_json, save, save_sparse, weights

HEALTHY = {"a": weights((8, 8)), "b": weights((8, 8), seed=1)}
BROKEN = HEALTHY | {"b": planted(HEALTHY["b"], (1, 2), np.nan)}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def database(cache):
    return cache / "measurements-1.sqlite"


def cached(report):
    return [file.cached for file in report.files]


@pytest.mark.parametrize("cast", [None, "fp16"])
def test_a_second_run_says_the_same_without_reading(store, cache, reads, cast):
    folders = [store / name for name in ("healthy", "large", "dead", "shards")]
    plain, first = (tensorcheck.scan(folders, cast=cast, cache=where) for where in (None, cache))
    reads.clear()
    second = tensorcheck.scan(folders, cast=cast, cache=cache)
    assert first == plain
    assert essence(second, store) == essence(plain, store)
    assert (cached(first), cached(second), reads) == ([False] * 5, [True] * 5, [])


def test_holes_and_damaged_files_are_found_again(store, cache):
    first, second = (tensorcheck.scan(store, cache=cache) for _ in range(2))
    assert essence(first, store) == essence(second, store)


def test_extreme_values_come_back_exactly(path, cache):
    save(
        path,
        {"u": np.array([2**64 - 1, 1], np.uint64), "f": np.array([1.7e308] * 4 + [5e-324]), "\ud7ff\n": weights(0)},
    )
    first, second = (tensorcheck.scan(path, cache=cache) for _ in range(2))
    assert (repr(first.files[0].tensors), cached(second)) == (repr(second.files[0].tensors), [True])


@pytest.mark.parametrize("how", ["in place", "by renaming"])
def test_a_rewrite_that_keeps_size_and_time_is_read(tmp_path, path, cache, how):
    other = save(tmp_path / "other.safetensors", HEALTHY)
    for _ in range(5):  # with no pause, so that the writes may fall in one tick of the clock
        os.utime(save(path, HEALTHY), (5, 5))
        assert tensorcheck.scan([path, other], cache=cache).passed
        draft = path if how == "in place" else tmp_path / "draft"
        draft.write_bytes(pack(BROKEN))
        os.utime(draft.replace(path), (5, 5))
        report = tensorcheck.scan([path, other], cache=cache)
        assert (report.verdict, cached(report)) == ("fail", [False, True])


def test_a_file_that_changes_while_it_is_read_is_not_kept(path, cache, database):
    save(path, HEALTHY)
    assert tensorcheck.scan(path, cache=cache, progress=lambda *_: os.utime(path, (0, 0))).verdict == "incomplete"
    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("SELECT count(*) FROM files").fetchall() == [(0,)]


def test_a_changed_policy_takes_effect(tmp_path, path, cache):
    save(path, {"w": planted(weights((8, 8)), (3, 4), 70000)})
    assert tensorcheck.scan(path, cache=cache, ignore="huge-value").passed
    report = tensorcheck.scan(path, cache=cache, ignore="huge-value", cast="fp16")
    assert (report.verdict, cached(report), report.findings[0].index) == ("fail", [True], (3, 4))


def test_a_run_that_needs_more_reads_again(path, cache):
    save(path, BROKEN)
    assert tensorcheck.scan(path, cache=cache, header_only=True).passed
    assert tensorcheck.scan(path, cache=cache, include="a").passed
    reports = [tensorcheck.scan(path, cache=cache, include=glob) for glob in ("*", "*", "a")]
    assert [(r.verdict, *cached(r)) for r in reports] == [("fail", False), ("fail", True), ("pass", True)]


def test_row_norms_that_were_not_taken_are_read(store, cache, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(roles, "is_token_table", lambda tensor: False)
        assert not tensorcheck.scan(store / "dead", cache=cache).findings
    assert [f.rule for f in tensorcheck.scan(store / "dead", cache=cache).findings] == ["dead-rows"]


def test_the_report_says_what_came_from_the_cache(tmp_path, cache):
    for i in (1, 2):
        shard = save(tmp_path / f"m/model-{i}-of-2.safetensors", {f"{i}": weights(4)})
    assert "cache" not in run("scan", ".", "--cache", cache, cwd=shard.parent).stdout
    assert "(from the cache)" in run("scan", shard.parent, "--cache", cache).stdout
    shard.touch()
    assert "(1 from the cache)" in run("scan", shard.parent, "--cache", cache).stdout
    shard.touch()
    assert [file["cached"] for file in run_json("scan", shard.parent, "--cache", cache)["files"]] == [True, False]


def test_a_killed_run_resumes(tmp_path, cache):
    save(tmp_path / "store/1.safetensors", BROKEN)
    slow = save_sparse(tmp_path / "store/2.safetensors", "F32", 1 << 38)
    command = [*COMMAND, "scan", slow.parent, "--cache", cache, "--format", "jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        job.kill()
    save(slow, HEALTHY)
    assert cached(tensorcheck.scan(slow.parent, cache=cache)) == [True, False]


def test_jobs_share_it(tmp_path, cache):
    for i in range(300):
        save(tmp_path / f"store/{i}.safetensors", BROKEN if i == 150 else HEALTHY)
    assert run("scan", tmp_path / "store").returncode == 1  # compiles
    command = [*COMMAND, "scan", tmp_path / "store", "--cache", cache]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(4)]
    for job in jobs:
        output, complaints = job.communicate()
        assert (job.returncode, output.splitlines()[-1], complaints) == (1, "299 passed, 1 failed", "")
    assert all(cached(tensorcheck.scan(tmp_path / "store", cache=cache)))


def test_any_damage_is_a_miss(path, cache, database):
    truth = essence(tensorcheck.scan(save(path, BROKEN), cache=cache), "")
    whole, chance = database.read_bytes(), random.Random(0)
    used = [place for place, byte in enumerate(whole) if byte]
    damaged = [b"not a database" * 99, whole[:5000], whole.replace(b'"F32 b"', b'"F32 c"')]
    for place in chance.sample(used, 150):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1 << chance.randrange(8)]) + whole[place + 1 :])
    for number, data in enumerate(damaged):
        assert data != whole
        database.write_bytes(data)
        assert essence(tensorcheck.scan(path, cache=cache), "") == truth
        if number < 3:
            assert cached(tensorcheck.scan(path, cache=cache)) == [True]


def test_a_cache_that_stays_locked_is_left_alone(path, cache, database, monkeypatch, caplog):
    tensorcheck.scan(save(path, BROKEN), cache=cache)
    monkeypatch.setattr(storing, "PATIENCE", 0.01)
    with closing(sqlite3.connect(database)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert tensorcheck.scan(path, cache=cache).verdict == "fail"
    assert "going on without it" in caplog.text
    assert cached(tensorcheck.scan(path, cache=cache)) == [True]


def test_what_cannot_be_a_cache_is_refused(path):
    assert_refused(run("scan", save(path, HEALTHY), "--cache", path), "not a folder")
    assert_refused(run("scan", path, "--cache", path.parent, "--device", "npu"), "register")
    with pytest.raises(ValueError, match="not for arrays"):
        tensorcheck.scan(HEALTHY, cache=path.parent)


def test_an_entry_of_version_1_comes_back_to_the_last_bit(cache, database):
    """Built as release 0.2.0 wrote it."""
    x = np.array([[0, 0, 3], [-1.5, np.nan, 1]], np.float32)
    (found,) = tensorcheck.scan({"lm_head.weight": x}).files[0].tensors
    place, label = ["lm_head.weight", "BF16", [2, 3], 88], ("/store/model.safetensors", "12 100 5 6")
    figures = [1, 0, 0, 2, -1.5, 3.0, found.mean, found.std, found.l1, found.l2]
    measured = [place, figures, [4, None, None, 2, 0], [0, 0], 2]
    record = json.dumps({"tensors": [measured], "matches": [[place, [2.0, 9.0, True], [1, 2]]]}).encode()
    norms = struct.pack("<2d", 1.5, 3.25)
    digest = hashlib.sha256(json.dumps([*label, len(record)]).encode() + record + norms).digest()
    cache.mkdir()
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("CREATE TABLE files (name BLOB PRIMARY KEY, digest BLOB, record BLOB, row_norms BLOB)")
        connection.execute("INSERT INTO files VALUES (?, ?, ?, ?)", (label[0].encode(), digest, record, norms))
    with closing(storing.Database(str(cache))) as opened:
        entry = caching.CacheEntry.decode(*opened.load(label), {})
    tensor = Tensor("lm_head.weight", BF16, (2, 3), (Extent(None, 88),))
    migrated = entry.recall([tensor]).measurement(0)
    assert migrated == Measurement(replace(found, dtype="BF16"), 4, None, None, 2, 0, range(0), migrated.row_norms, -1)
    assert list(migrated.row_norms) == [1.5, 3.25]
    assert caching.CachedValues(None, entry, None).find(tensor, 2.0, 9.0, True) == (1, 2)
    assert entry.covers([tensor], {tensor})


def test_a_new_version_of_the_measurements_expires_the_entries(path, cache, monkeypatch):
    runs = [cached(tensorcheck.scan(save(path, BROKEN), cache=cache)), cached(tensorcheck.scan(path, cache=cache))]
    monkeypatch.setattr(caching, "VERSION", caching.VERSION + 1)
    runs += [cached(tensorcheck.scan(path, cache=cache)) for _ in range(2)]
    assert runs == [[False], [True], [False], [True]]
