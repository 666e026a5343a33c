"""`--scheduler`, with real processes."""

import hashlib
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

import tensorcheck
from tensorcheck.execution import cluster as clustering
from tests.archives import write_archive
from tests.files import (
    assert_refused,
    bytes_read,
    essence,
    gaps,
    mismatches,
    pack,
    planted,
    run,
    run_json,
    run_process,
    run_without,
    save,
    save_sparse,
    seal,
    weights,
)
from tests.servers import Dask, Web, free_port


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with ExitStack() as stack:
        cluster = Dask(stack, tmp_path_factory.mktemp("dask"))
        for _ in range(2):
            cluster.add_worker()
        yield cluster


@pytest.fixture
def bare(tmp_path):
    """A scheduler that the test may harm, with no workers yet."""
    with ExitStack() as stack:
        yield Dask(stack, tmp_path)


@pytest.fixture
def huge(path):
    return save_sparse(path, "F32", 1 << 30, [(7, 2.5), (600_000_000, np.nan), ((1 << 30) - 1, -np.inf)])


@pytest.mark.parametrize("cast", [None, "fp16"])
def test_the_report_equals_the_local_one(dask, store, cast):
    assert tensorcheck.scan(store, cast=cast, scheduler=dask.address) == tensorcheck.scan(store, cast=cast)


def test_workers_verify_seals_and_sums(dask, path, monkeypatch):
    seal(save_sparse(path, "I32", 40 << 20, [(7, 1)]).parent, "--force")
    with path.open("r+b") as file:
        path.with_name("SHA256SUMS").write_text(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}")
        file.seek(100 << 20)
        file.write(b"\1")
    monkeypatch.chdir(path.parent.parent)
    local = [tensorcheck.scan(path.parent, verify=verify) for verify in (False, True)]
    assert mismatches(path.parent, verify=True) == [(path.name, "x"), (path.name, None)]
    assert bytes_read(lambda: tensorcheck.scan(path.parent.name, scheduler=dask.address)) < 2 << 20
    assert [tensorcheck.scan(path.parent, verify=v, scheduler=dask.address) for v in (False, True)] == local


def test_the_command_with_a_relative_path_and_a_cache(dask, store, tmp_path):
    arguments = "scan", "large", "--scheduler", dask.address.removeprefix("tcp://"), "--cache", tmp_path
    first, second = (run_process(*arguments, cwd=store) for _ in range(2))
    assert (first.returncode, first.stdout, first.stderr) == (1, run("scan", "large", cwd=store).stdout, "")
    assert "from the cache" in second.stdout


def test_timeline_with_workers_and_a_cache(dask, tmp_path, reads):
    for step, growth in ((1, 1), (2, 1), (3, 10)):
        save(tmp_path / f"run/checkpoint-{step}/model.safetensors", {"fc.weight": weights((64, 64)) * growth})
    local = run_json("timeline", tmp_path / "run", status=1)
    reads.clear()
    for options in (["--scheduler", dask.address], []):  # the second run has only the cache
        assert run_json("timeline", tmp_path / "run", "--cache", tmp_path / "cache", *options, status=1) == local
    assert (reads, local["last_good"]) == ([], str(tmp_path / "run/checkpoint-2"))
    assert_refused(run("timeline", tmp_path / "run", "--cache", tmp_path, "--device", "npu"), "register")


def test_workers_read_archives_and_their_checksums(dask, tmp_path):
    x = planted(planted(weights((5000, 4000)).round(1), (4000, 7), np.nan), (9, 9), 1e31)
    np.savez(tmp_path / "fortran.npz", w=np.asfortranarray(x))
    np.savez_compressed(tmp_path / "deflated.npz", w=np.zeros(20_000_000, np.float32))
    flipped = bytearray((tmp_path / "fortran.npz").read_bytes())
    flipped[70_000_000] ^= 1
    (tmp_path / "flipped.npz").write_bytes(flipped)
    report = tensorcheck.scan(tmp_path, scheduler=dask.address)
    assert report == tensorcheck.scan(tmp_path)
    assert [f.path for f in report.findings if f.rule == "checksum-mismatch"] == [str(tmp_path / "flipped.npz")]


def test_the_workers_share_a_huge_file_and_this_process_reads_none_of_it(dask, huge, reads):
    def jobs_done():
        return dask.ask(lambda client: client.run(lambda dask_worker: dask_worker.state.executed_count))

    before = jobs_done()
    report = tensorcheck.scan(huge, scheduler=dask.address)
    assert ([finding.index for finding in report.findings], reads) == ([(600_000_000,), ((1 << 30) - 1,)], [])
    assert all(count > before[worker] + 2 for worker, count in jobs_done().items())


def test_workers_read_urls(dask, store):
    with Web() as web:
        web.files["model.safetensors"] = (store / "large/model.safetensors").read_bytes()
        report = tensorcheck.scan(f"{web.url}/model.safetensors", scheduler=dask.address)
        web.shutdown()
    assert essence(report, web.url) == essence(tensorcheck.scan(store / "large"), store / "large")


def test_a_file_that_changes_gives_no_verdict(dask, huge):
    report = tensorcheck.scan(huge, scheduler=dask.address, progress=lambda *_: os.utime(huge, (0, 0)))
    assert [reason.startswith("the file changed") for reason in gaps(report)] == [True]


def test_a_device_that_the_workers_lack(dask, store):
    if run_json("devices")["devices"][1]["available"]:
        pytest.skip("there is a GPU")
    assert_refused(run("scan", store, "--scheduler", dask.address, "--device", "cuda"), "CUDA is not available")


def test_an_adaptive_cluster_scales_up_from_zero(store, tmp_path):
    from distributed import LocalCluster

    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=0, threads_per_worker=1, processes=False, protocol="tcp://", **places) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        assert tensorcheck.scan(store, scheduler=cluster.scheduler_address) == tensorcheck.scan(store)


def test_a_scheduler_that_never_gets_a_worker(bare, store, monkeypatch):
    monkeypatch.setattr(clustering, "DESERTED_SECONDS", 2)
    assert_refused(run("scan", store, "--scheduler", bare.address), "waiting up to 2 s", "has had no workers for 2 s")


def test_the_first_worker_is_probed_though_it_comes_late(bare, tmp_path):
    (unseen := tmp_path / "unseen").touch()
    with closing(clustering.Cluster(bare.address, [str(unseen)])) as cluster:
        unseen.unlink()
        bare.add_worker()
        with pytest.raises(tensorcheck.TensorcheckError, match="cannot see"):
            list(cluster.map(abs, [-1]))


def test_a_worker_is_killed_mid_job(bare, huge):
    victim, _ = bare.add_worker(), bare.add_worker()
    report = tensorcheck.scan(huge, scheduler=bare.address, progress=lambda done, _: done > 1e8 and victim.kill())
    assert victim.wait(5) == -9
    assert report == tensorcheck.scan(huge)


@pytest.mark.parametrize(("victim", "words"), [("worker", "no workers"), ("scheduler", "stopped answering")])
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM])
def test_a_cluster_that_dies_mid_job(bare, huge, monkeypatch, victim, words, blow):
    monkeypatch.setattr(clustering, "DESERTED_SECONDS", 1)
    doomed = {"worker": bare.add_worker(), "scheduler": bare.scheduler}[victim]
    with pytest.raises(tensorcheck.TensorcheckError, match=words):
        tensorcheck.scan(huge, scheduler=bare.address, progress=lambda *_: doomed.send_signal(blow))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM])
def test_a_lost_scheduler_leaves_no_traceback(bare, blow):
    bare.add_worker()
    script = f"""
import contextlib, gc, os, time, tensorcheck.execution.cluster
def jobs():
    yield from [50] * 30
    os.kill({bare.scheduler.pid}, {int(blow)})
with contextlib.closing(tensorcheck.execution.cluster.Cluster({bare.address!r}, [])) as cluster:
    try:
        list(cluster.map(time.sleep, jobs()))
    except tensorcheck.TensorcheckError as error:
        print(error)
gc.collect()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "stopped answering" in done.stdout
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("source", "words"), [("__version__ = '0.0.1'", "tensorcheck 0.0.1"), ("1 / 0", "no tensorcheck")]
)
def test_a_worker_with_another_version(bare, store, tmp_path, source, words):
    (tmp_path / "site/tensorcheck").mkdir(parents=True)
    (tmp_path / "site/tensorcheck/__init__.py").write_text(source)
    bare.add_worker(PYTHONPATH=str(tmp_path / "site"))
    assert_refused(run("scan", store, "--scheduler", bare.address), "the worker tcp://", words, tensorcheck.__version__)


def test_a_worker_that_joins_late_refuses_another_version(dask, store, monkeypatch):
    monkeypatch.setattr(clustering.Cluster, "_probe", lambda *_: None)
    monkeypatch.setattr(clustering, "__version__", "9.0")
    with pytest.raises(tensorcheck.TensorcheckError, match=r"this job needs 9\.0"):
        tensorcheck.scan(store, scheduler=dask.address)


def test_a_workers_own_copy_does_not_count(dask, tmp_path):
    for folder, value in ((tmp_path, np.nan), (dask.folder, 1)):
        os.utime(save(folder / "copy.safetensors", {"w": np.float32([value])}), (5, 5))
        time.sleep(0.05)  # a tick of the file system's clock
    assert_refused(run("scan", "/proc/self/cwd/copy.safetensors", "--scheduler", dask.address, cwd=tmp_path), "worker")


def test_a_worker_that_cannot_see_the_path(dask, tmp_path):
    """/proc/self/cwd leads elsewhere in each process, as a local disk does on each machine."""
    save(tmp_path / "only-here/model.safetensors", {"w": weights(4)})
    done = run("scan", "/proc/self/cwd/only-here", "--scheduler", dask.address, cwd=tmp_path)
    assert_refused(done, "cannot see /proc/self/cwd/only-here")
    done = run("scan", "/proc/self/cwd", "--scheduler", dask.address, cwd=tmp_path)
    assert_refused(done, "model.safetensors", "on a worker: no such file")


@pytest.mark.parametrize(
    "address", ["tcp://127.0.0.1:{closed}", "127.0.0.1:{mute}", "nonsense://x", "127.0.0.1:port", ""]
)
def test_a_scheduler_that_cannot_be_reached(store, address):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        done = run_process("scan", store, "--scheduler", address.format(closed=free_port(), mute=mute.getsockname()[1]))
    assert_refused(done, "cannot reach a Dask scheduler")
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.deflated.zip"])
def test_workers_read_archives(dask, tmp_path, name):
    path = write_archive(tmp_path / name, {"model.safetensors": pack({"w": planted(weights((99, 99)), 7, np.nan)})})
    assert essence(tensorcheck.scan(path, scheduler=dask.address), path) == essence(tensorcheck.scan(path), path)


def test_the_missing_extra_is_named(store):
    done = run_without("distributed", "scan", store, "--scheduler", "127.0.0.1:1")
    assert_refused(done, "pip install 'tensorcheck-cli[cluster]'")
