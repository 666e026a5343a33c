"""Live runs. Most tests have a clock of their own, so that a writer can stall for minutes."""

import os
import shutil
import signal
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerCallback

from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands import policy_file
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline import Follower, arrivals
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import reading
from tests.commands.timeline.saves import W, files_of, pickled, write_save
from tests.files import COMMAND, assert_refused, pack, run, strict_json, weights
from tests.in_process import TIMEOUT_SECONDS
from tests.runs import Faults, train


class Watch:
    def __init__(self, folder, scanner):
        self.follower, self.scanner, self.now, self.told = Follower(str(folder), scanner.policy), scanner, 0, []

    def update(self, **options):
        self.report = self.follower.update(self.scanner, **options)
        self.told += ((step.step, step.verdict) for step in self.follower.news)
        return self.report

    def wait(self, seconds):
        """Looks when the time begins, soon after, and twice at its end."""
        for pause in 0, min(seconds, 1), max(seconds - 1, 0), 0:
            self.now += pause
            self.update()
        return self.report


@pytest.fixture
def watch(tmp_path, monkeypatch):
    policy = policy_file.load(None, None, [])
    with closing(Cache(None)) as cache, reading([str(tmp_path)], "cpu", 1, None, None) as reader:
        watch = Watch(tmp_path, Scanner(reader, cache, Selection(), policy))
        monkeypatch.setattr(arrivals, "time", SimpleNamespace(monotonic=lambda: watch.now))
        yield watch


def write_slowly(path, data):
    """Pauses when the file is empty, half written, and whole."""
    path.parent.mkdir(exist_ok=True)
    yield
    for end in 0, len(data) // 2, len(data):
        path.write_bytes(data[:end])
        yield


def test_a_writer_may_stall_anywhere_in_a_save(tmp_path, watch):
    for step in 10, 20:
        for name, data in files_of(step).items():
            for _ in write_slowly(tmp_path / f"checkpoint-{step}" / name, data):
                assert watch.wait(250).verdict == "pass", (step, name)
    assert [(step.step, step.loss, step.resumable) for step in watch.report.steps] == [(10, 2, True), (20, 2, True)]
    assert watch.told.count((20, "pass")) == 1  # the first save is told of twice, since its weights alone look whole


def test_a_save_that_has_stalled_is_told_of_once(tmp_path, watch):
    write_save(tmp_path, 10)
    stalled, told = write_save(tmp_path, 20, without=["optimizer.pt", "trainer_state.json"]), []
    for watch.now in range(0, 100, 5):
        watch.update()
        told += ((watch.now, path) for path in watch.follower.stalled)
    assert told == [(30, str(stalled))]


def test_a_log_that_grows_condemns_a_save_that_had_passed(tmp_path, watch):
    for step in 50, 100:
        (tmp_path / f"step-{step}.safetensors").write_bytes(pack({"w": W}))
    with (tmp_path / "log.csv").open("w", buffering=1) as log:
        log.writelines(["step,loss\n", *(f"{step},0.5\n" for step in range(70))])
        assert watch.wait(2).last_good.step == 100
        log.writelines(f"{step},9\n" for step in range(70, 101))
        assert watch.wait(2).first_bad.step == 100


def test_files_that_lie_side_by_side_and_a_last_one_that_is_written_over(tmp_path, watch):
    for step, scale in (1, 1), (2, 1), (3, 9):
        data = pickled({"global_step": step, "state_dict": {"w": torch.from_numpy(W * scale)}})
        for _ in write_slowly(tmp_path / "last.ckpt", data):
            assert not watch.wait(0).first_bad
        watch.wait(2)
    assert watch.told == [(1, "pass"), (2, "pass"), (3, "fail")]
    assert watch.report.last_good is None


def test_a_file_that_is_allocated_before_it_is_filled(tmp_path, watch):
    data = pack({"fc.weight": weights((512, 512)) * 0.02})
    (tmp_path / "step-1.safetensors").write_bytes(data[: len(data) // 3].ljust(len(data), b"\0"))
    assert watch.wait(300).steps == ()
    (tmp_path / "step-1.safetensors").write_bytes(data)
    assert watch.wait(2).last_good.step == 1


@pytest.mark.parametrize(("goes_on", "seconds"), [(True, arrivals.OVERTAKEN), (False, arrivals.ABANDONED)])
def test_a_save_that_is_never_finished_fails_in_the_end(tmp_path, watch, goes_on, seconds):
    write_save(tmp_path, 10)
    write_save(tmp_path, 20, without=["rng_state.pth", "trainer_state.json"])
    if goes_on:
        write_save(tmp_path, 30)
    assert not watch.wait(seconds - 1).first_bad
    assert watch.follower.waiting == (str(tmp_path / "checkpoint-20"),)
    assert [finding.rule for finding in watch.wait(1).first_bad.findings] == ["incomplete-save"]


@pytest.mark.parametrize("order", [sorted, lambda paths: sorted(paths, reverse=True)])
def test_rotation_is_no_fault_and_hides_no_blow_up(tmp_path, watch, order):
    for step in 10, 20:
        folder = write_save(tmp_path, step)
        assert watch.wait(2).last_good.step == step
        for path in order(folder.iterdir()):
            path.unlink()
            assert watch.wait(1000).verdict == "pass"
        folder.rmdir()
        assert watch.wait(2).last_good is None
    write_save(tmp_path, 30, scale=9)
    assert [finding.rule for finding in watch.wait(2).findings] == ["blow-up"]
    assert watch.told == [(10, "pass"), (20, "pass"), (30, "fail")]


def test_a_save_that_is_deleted_while_it_is_read(tmp_path, watch):
    old, _ = write_save(tmp_path, 10), write_save(tmp_path, 20)
    watch.scanner.reader.counter.progress = lambda *_: shutil.rmtree(old, ignore_errors=True)
    assert (watch.wait(20).verdict, watch.told) == ("pass", [(20, "pass")])


def started(folder, *options):
    command = [*COMMAND, "timeline", str(folder), "--watch", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_command_follows_a_real_trainer_that_rotates_its_saves_and_diverges(tmp_path):
    class AwaitsTheVerdict(TrainerCallback):
        def on_save(self, arguments, state, control, **_):
            lines.append(process.stderr.readline())

    with started(tmp_path / "run", "--format", "json") as process:
        try:
            lines = [process.stderr.readline()]
            train(tmp_path / "run", Faults(nan=13), callbacks=[AwaitsTheVerdict()], save_total_limit=2, max_steps=15)
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert "does not exist yet" in lines[0]
    told = [" ".join(line.split()[:2]) for line in lines[1:]]
    assert (process.returncode, told) == (1, ["PASS checkpoint-5", "PASS checkpoint-10", "FAIL checkpoint-15"])
    assert os.path.basename(strict_json(output)["last_good"]) == "checkpoint-10"


def test_an_interrupted_watch_gives_its_report(tmp_path):
    write_save(tmp_path, 10)
    with started(tmp_path) as process:
        try:
            assert [process.stdout.readline().split()[0] for _ in range(2)] == ["watching", "PASS"]
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert (f"last good: {tmp_path}/checkpoint-10" in output, "Traceback" in errors) == (True, False)
    assert process.returncode in (130, -signal.SIGINT)


def test_what_cannot_be_watched(tmp_path):
    assert_refused(run("timeline", write_save(tmp_path, 1) / "optimizer.pt", "--watch"), "is a file")
    assert_refused(run("timeline", "https://example.invalid/run", "--watch"), "local folder")
