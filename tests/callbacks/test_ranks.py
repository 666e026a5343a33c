"""Runs on two ranks, of which one sees each fault. Two processes do all the cases, since they are slow to start."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import lightning
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import tensorcheck
from tensorcheck.callbacks import lightning as for_lightning
from tensorcheck.callbacks import transformers as for_trainer
from tests.callbacks.test_lightning import ONLY_LAST, SpoilSave, step_of
from tests.callbacks.test_transformers import AfterSave, spoil_optimizer, steps_in
from tests.commands.timeline.saves import write_save
from tests.runs import HEALTHY, Faults, fit, spoil_gradient_in_mlp, tiny_llama, train


def spoil_gradient(model, step):
    """On the second rank alone, as happens where each rank has its own part of the gradients."""
    if step == 12 and torch.distributed.get_rank() == 1:
        next(model.parameters()).grad[0, 0] = math.inf


class TrainerGradient(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        spoil_gradient(model, state.global_step)


class LightningGradient(lightning.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        spoil_gradient(module, trainer.global_step)


def by_trainer(folder, *callbacks, faults=HEALTHY):
    callbacks = [*callbacks, for_trainer.TensorcheckCallback(gradients=True)]
    train(folder, faults, callbacks=callbacks, save_total_limit=1, ddp_backend="gloo")


def by_lightning(folder, *callbacks, faults=HEALTHY):
    callbacks = [*callbacks, for_lightning.TensorcheckCallback(gradients=True)]
    fit(folder, faults, callbacks=callbacks, saving=ONLY_LAST | {"dirpath": folder}, devices=2, strategy="ddp")


def with_a_broken_check(folder):
    with mock.patch("tensorcheck.commands.timeline.logbook.save_at", side_effect=MemoryError("no room")):
        by_trainer(folder)


def of_a_dtensor(folder):
    whole = torch.arange(12.0).reshape(4, 3) / 7
    whole[3, 1] = math.nan
    pieces = {"w": distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])}
    return [[finding.index for finding in tensorcheck.scan(pieces).findings], tensorcheck.Guard(pieces).check().bad]


def resumed_from_elsewhere(folder):
    train(folder / "old", max_steps=10, ddp_backend="gloo")
    if torch.distributed.get_rank() == 0:
        spoil_optimizer(folder / "old/checkpoint-10")
    torch.distributed.barrier()
    train(
        folder, resume=folder / "old/checkpoint-10", callbacks=[for_trainer.TensorcheckCallback()], ddp_backend="gloo"
    )


def in_a_loop(folder):
    """Only the second rank's loss goes wrong."""
    supervisor, rank, model = tensorcheck.Supervisor(), torch.distributed.get_rank(), torch.nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    for step in range(1, 30):
        supervisor.check_gradients(step, model)
        supervisor.check_loss(step, math.nan if rank == 1 and step == 13 else 1.0)
        if step % 5 == 0:
            if rank == 0:
                write_save(folder, step)
            supervisor.check_save(step, folder / f"checkpoint-{step}")
            for path in supervisor.deletable():
                shutil.rmtree(path)


def traced(wrap):
    """Gives what each rank's tracer says of a sound step, and then of one that goes wrong on the second rank."""
    model, supervisor, found = tiny_llama(), tensorcheck.Supervisor(), []
    wrapped, tokens = wrap(model), torch.arange(8)[None]
    with tensorcheck.Tracer(model, statistics=True) as tracer:
        for step in (1, 2, 3):
            if step == 3 and torch.distributed.get_rank() == 1:
                spoil_gradient_in_mlp(model)
            wrapped(input_ids=tokens, labels=tokens).loss.backward()
            result = tracer.check()
            found.append(result.origin and not result.origin.is_inherited and result.origin.module)
            try:
                supervisor.check_gradients(step, model, result)
            except tensorcheck.RunStoppedError as stop:
                found.append(str(stop).splitlines()[0].rpartition(". ")[2])
    return found


def sharded(model):
    fully_shard(model.model.layers[0])
    return fully_shard(model)


CASES = {
    "trainer": by_trainer,
    "trainer-save": lambda folder: by_trainer(folder, AfterSave(15, spoil_optimizer)),
    "trainer-loss": lambda folder: by_trainer(folder, faults=Faults(forgets=13)),
    "trainer-gradient": lambda folder: by_trainer(folder, TrainerGradient()),
    "trainer-resumed": resumed_from_elsewhere,
    "loop": in_a_loop,
    "broken": with_a_broken_check,
    "dtensor": of_a_dtensor,
    "ddp-traced": lambda _: traced(torch.nn.parallel.DistributedDataParallel),
    "fsdp-traced": lambda _: traced(sharded),
    "lightning": by_lightning,
    "lightning-save": lambda folder: by_lightning(folder, SpoilSave()),
    "lightning-loss": lambda folder: by_lightning(folder, faults=Faults(forgets=13)),
    "lightning-gradient": lambda folder: by_lightning(folder, LightningGradient()),
}


def outcome_of(case, folder):
    try:
        return case(folder)
    except tensorcheck.RunStoppedError as stop:
        if not stop.last_good:
            return str(stop)
        return step_of(stop.last_good) if stop.last_good.endswith(".ckpt") else os.path.basename(stop.last_good)
    except MemoryError as error:
        return str(error)


def test_both_ranks_end_alike_and_neither_hangs(tmp_path):
    command = "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    command += "--local-addr=127.0.0.1", "-m", "tests.callbacks.test_ranks", tmp_path
    subprocess.run([sys.executable, "-m", *command], cwd=Path(__file__).parents[2], check=True, timeout=600)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert (first.pop("dtensor"), second.pop("dtensor")) == ([[], []], [[[1, 1]], ["w"]])
    for case in ("ddp-traced", "fsdp-traced"):
        message = "It began in model.layers.0.mlp.up_proj on rank 1."
        assert second.pop(case) == [None, None, "model.layers.0.mlp.up_proj", message]
        assert first.pop(case) == [None, None, False, message]
    assert first.pop("broken") == "no room"
    assert "a check broke down on another rank: no room" in second.pop("broken")
    assert first == second
    assert first == {
        **dict.fromkeys(["trainer", "lightning"]),
        **dict.fromkeys(["trainer-save", "trainer-loss", "trainer-gradient", "loop"], "checkpoint-10"),
        "trainer-resumed": "checkpoint-5",
        **dict.fromkeys(["lightning-save", "lightning-loss", "lightning-gradient"], 10),
    }
    assert steps_in(tmp_path / "trainer") == [30]


if __name__ == "__main__":
    top = Path(sys.argv[1])
    outcomes = {name: outcome_of(case, top / name) for name, case in CASES.items()}
    (top / f"{os.environ['RANK']}.json").write_text(json.dumps(outcomes))
    torch.distributed.destroy_process_group()
