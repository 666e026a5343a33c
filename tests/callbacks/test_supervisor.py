"""The supervisor in loops of one's own."""

import math
import os
import random
import subprocess
import sys

import pytest
import torch

from tensorcheck import RunStoppedError, Supervisor
from tests.files import save, weights

W = weights((32, 32)) * 0.02


def save_step(folder, step, scale=1):
    return save(folder / f"step-{step}.safetensors", {"fc.weight": W * scale})


def steps_in(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.iterdir())


def loop(folder, steps, scale=lambda step: 1, loss=lambda step: 1, every=1, keep=1, supervisor=None):
    supervisor = supervisor or Supervisor()
    for step in steps:
        supervisor.check_loss(step, loss(step))
        if step % every == 0:
            assert supervisor.check_save(step, save_step(folder, step, scale(step)))
            for path in supervisor.deletable(keep):
                os.remove(path)


def stop_of(*arguments, **named):
    with pytest.raises(RunStoppedError) as caught:
        loop(*arguments, **named)
    return caught.value


@pytest.mark.parametrize(("keep", "left"), [(1, [8, 9]), (2, [8, 9]), (4, [6, 7, 8, 9])])
def test_a_healthy_loop_keeps_its_newest_saves(tmp_path, keep, left):
    loop(tmp_path, range(1, 10), scale=lambda step: step, keep=keep)
    assert steps_in(tmp_path) == left


@pytest.mark.parametrize("growth", [1.5, 2.5, 2.95, 1e8])
@pytest.mark.parametrize("calm", [1, 4])
def test_growing_weights_stop_it_and_a_save_from_before_is_kept(tmp_path, growth, calm):
    stop = stop_of(tmp_path, range(1, 12), scale=lambda step: growth ** max(0, step - calm))
    assert ("blow-up" in str(stop), stop.last_good) == (True, str(tmp_path / f"step-{calm}.safetensors"))
    assert calm in steps_in(tmp_path)


@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_loss_that_creeps_up_does_not_cost_the_last_good_save(tmp_path, noise):
    chance = random.Random(0)
    stop = stop_of(
        tmp_path, range(1, 900), loss=lambda step: chance.gauss(1 + max(0, step - 200) / 100, noise), every=20
    )
    assert "loss-diverged" in str(stop)
    assert os.path.exists(stop.last_good)


def test_patience_lets_a_scaler_skip_steps(tmp_path):
    def loss(step):
        return torch.tensor(math.inf if step in (3, 4, 7, 8, 9) else 1.0, requires_grad=True)

    assert "at step 3" in str(stop_of(tmp_path, range(1, 12), loss=loss))
    assert "at step 9" in str(stop_of(tmp_path, range(1, 12), loss=loss, supervisor=Supervisor(patience=3)))


def test_bad_gradients_name_the_last_save(tmp_path):
    supervisor, model = Supervisor(), torch.nn.Linear(4, 4)
    supervisor.check_save(1, path := save_step(tmp_path, 1))
    model(torch.full((4,), math.nan)).sum().backward()
    with pytest.raises(RunStoppedError, match="at step 2: the gradients of weight") as caught:
        supervisor.check_gradients(2, model)
    assert caught.value.last_good == str(path)


def test_saves_that_cannot_be_read_do_not_pass_or_replace_a_good_one(tmp_path, caplog):
    supervisor = Supervisor()
    supervisor.check_save(1, save_step(tmp_path, 1))
    for step in 2, 3, 4:
        save(tmp_path / f"step-{step}/model.safetensors", {"fc.weight": W})
        (tmp_path / f"step-{step}/ema.safetensors").mkdir()
        assert not supervisor.check_save(step, tmp_path / f"step-{step}")
    assert not supervisor.check_save(5, tmp_path / "absent")
    assert supervisor.deletable() == [str(tmp_path / "step-2"), str(tmp_path / "step-3")]
    assert supervisor.deletable() == []
    assert "not checked" in caplog.text


def test_a_save_that_has_gone_is_not_named(tmp_path):
    supervisor = Supervisor()
    loop(tmp_path, [1, 2], supervisor=supervisor)
    os.remove(tmp_path / "step-2.safetensors")
    stop = stop_of(tmp_path, [3], scale=lambda step: math.nan, supervisor=supervisor)
    assert stop.last_good == str(tmp_path / "step-1.safetensors")


def test_a_restart_does_not_take_a_blown_up_save_for_normal(tmp_path):
    stop = stop_of(tmp_path, range(1, 12), scale=lambda step: 2.5 ** max(0, step - 4))
    saves = {step: tmp_path / f"step-{step}.safetensors" for step in steps_in(tmp_path)}
    with pytest.raises(RunStoppedError) as caught:
        Supervisor().check_resumed(max(saves), saves[max(saves)], saves)
    assert caught.value.last_good == stop.last_good


def test_a_loop_can_go_back_to_the_last_good_save(tmp_path):
    supervisor = Supervisor()
    stop = stop_of(tmp_path, range(1, 9), scale=lambda step: 1 if step < 5 else 9, supervisor=supervisor)
    assert supervisor.check_resumed(4, stop.last_good)
    loop(tmp_path, range(5, 9), supervisor=supervisor)
    assert steps_in(tmp_path) == [7, 8]


def test_a_damaged_earlier_save_does_not_spoil_a_resumed_run(tmp_path):
    supervisor = Supervisor()
    assert supervisor.check_resumed(2, save_step(tmp_path, 2), {1: save_step(tmp_path, 1, math.nan)})
    stop = stop_of(tmp_path, range(3, 9), scale=lambda step: 1 if step < 5 else 9, supervisor=supervisor)
    assert stop.last_good == str(tmp_path / "step-4.safetensors")


@pytest.mark.parametrize(("folder", "is_kept"), [("run", False), ("other", True)])
def test_a_resumed_save_is_deletable_only_beside_the_runs_own(tmp_path, folder, is_kept):
    supervisor = Supervisor()
    supervisor.check_resumed(1, resumed := save_step(tmp_path / folder, 1))
    loop(tmp_path / "run", range(2, 6), supervisor=supervisor)
    assert resumed.exists() == is_kept


def test_it_does_without_torch(tmp_path):
    script = "import sys, tensorcheck; s = tensorcheck.Supervisor(); s.check_loss(1, 2.0)\n"
    script += "print(s.check_save(1, sys.argv[1]), s.deletable(), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, save_step(tmp_path, 1)], capture_output=True, text=True)
    assert done.stdout == "True [] False\n", done.stderr


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="keep"):
        Supervisor().deletable(0)
    with pytest.raises(ValueError, match="patience"):
        Supervisor(patience=0)


def test_a_save_whose_folder_holds_later_ones_is_not_given_for_deleting(tmp_path):
    supervisor, given = Supervisor(), []
    for step in range(1, 6):
        folder = tmp_path if step == 1 else tmp_path / f"checkpoint-{step}"
        save(folder / "model.safetensors", {"fc.weight": W})
        assert supervisor.check_save(step, folder)
        given += supervisor.deletable()
    assert given == [str(tmp_path / f"checkpoint-{step}") for step in (2, 3)]
