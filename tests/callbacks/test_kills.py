"""Runs that get SIGKILL at each of their file operations in turn, and are then restarted by the usual script.

Each is forked from one process that has warmed up, since a new one takes seconds to start.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers.trainer_utils import get_last_checkpoint

import tensorcheck
from tensorcheck.callbacks import lightning as for_lightning
from tensorcheck.callbacks import transformers as for_trainer
from tests.runs import fit, train

STEPS = 3  # with a save after each
CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.utime", "os.chmod", "open"}
SAVINGS = {
    "last": {"save_top_k": 0, "save_last": True},
    "newest-and-last": {"save_top_k": 1, "save_last": True},
}


class ByTrainer:
    def run(self, folder):
        callbacks = [for_trainer.TensorcheckCallback()]
        resume = get_last_checkpoint(folder)
        return train(folder, resume=resume, callbacks=callbacks, max_steps=STEPS, save_steps=1, save_total_limit=1)

    def newest(self, folder):
        """Gives the step of the newest save that was finished, which must be sound."""
        states = [path for path in folder.glob("*/trainer_state.json") if path.stat().st_size]
        newest = max(states, key=lambda path: path.parent.name, default=None)
        assert not newest or tensorcheck.scan(newest.parent)
        return json.loads(newest.read_text())["global_step"] if newest else 0


class ByLightning:
    def __init__(self, saving):
        self.saving = saving | {"every_n_train_steps": 1}

    def run(self, folder):
        callbacks, saving = [for_lightning.TensorcheckCallback()], self.saving | {"dirpath": folder}
        return fit(folder, resume="last", callbacks=callbacks, saving=saving, max_steps=STEPS, logger=False)

    def newest(self, folder):
        """Gives the step of `last.ckpt`. All the files that a restart could take must be whole."""
        steps = {path.name: torch.load(path)["global_step"] for path in folder.glob("*.ckpt")}
        return steps.get("last.ckpt", 0)


def in_a_child(job, *arguments):
    """Gives the exit status."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        job(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def run_until_killed(library, folder, moment):
    """Dies before a change to the files, counted from the first save's end."""
    changes = itertools.count()

    def before(event, arguments):
        if event not in CHANGES or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        is_of_a_folder = event in ("os.remove", "os.rmdir")  # which are given names within it
        if (is_of_a_folder or str(folder) in str(arguments)) and has_saved() and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def has_saved():
        return any(folder.glob("last*.ckpt")) or any(
            path.stat().st_size for path in folder.glob("*/trainer_state.json")
        )

    sys.addaudithook(before)
    library.run(folder)


def restart(library, folder):
    """Runs to the end, which must take just the steps that were lost."""
    steps, lost = [], STEPS - library.newest(folder)
    register_optimizer_step_post_hook(lambda *_: steps.append(1))
    library.run(folder)
    assert len(steps) == lost or not lost  # a Trainer that has finished takes one more


def kill_everywhere(library, top):
    (top / "whole").mkdir()
    library.run(top / "whole")
    outcomes = []
    for moment in itertools.count():
        (folder := top / str(moment)).mkdir()
        status = in_a_child(run_until_killed, library, folder, moment)
        if status == 0:
            break
        saved = library.newest(folder)
        restarted = in_a_child(restart, library, folder)
        outcomes.append([status, saved, restarted, library.newest(folder), sorted(os.listdir(folder))])
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    top = tmp_path_factory.mktemp("kills")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(top)}  # so that Lightning's own write is atomic
    command = sys.executable, "-m", "tests.callbacks.test_kills", top
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)
    return json.loads((top / "outcomes.json").read_text())


@pytest.mark.parametrize("name", ["trainer", *SAVINGS])
def test_a_kill_at_any_moment_leaves_the_newest_save_and_the_restart_takes_it(outcomes, name):
    statuses, saved, restarted, finally_saved, left = zip(*outcomes[name], strict=True)
    assert len(statuses) > 12
    assert set(statuses) == {-signal.SIGKILL}
    assert list(saved) == sorted(saved)
    assert set(saved) == {1, 2, 3}
    assert set(restarted) == {0}
    assert {last for step, last in zip(saved, finally_saved, strict=True) if step < STEPS} == {STEPS}
    ours = [name for names in left for name in names if name.startswith(("last-", "."))]
    assert ours == []


if __name__ == "__main__":
    top = Path(sys.argv[1])
    libraries = {"trainer": ByTrainer()} | {name: ByLightning(saving) for name, saving in SAVINGS.items()}
    found = {}
    for name, library in libraries.items():
        (top / name).mkdir()
        found[name] = kill_everywhere(library, top / name)
    (top / "outcomes.json").write_text(json.dumps(found))
