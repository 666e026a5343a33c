"""Saves laid out as Trainer's are, which take no time to make."""

import io
import json

import torch

from tests.files import pack, weights

W = weights((32, 32)) * 0.02


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def files_of(step, scale=1, log=None, moments=None):
    """Gives the contents by name, in the order in which Trainer writes them."""
    moments = moments or {"exp_avg": torch.from_numpy(W), "exp_avg_sq": torch.from_numpy(W * W)}
    log = [{"step": step, "loss": 2.0}] if log is None else log
    return {
        "model.safetensors": pack({"fc.weight": W * scale}),
        "training_args.bin": pickled({"seed": 0}),
        "optimizer.pt": pickled({"state": {0: moments}, "param_groups": [{"lr": 0.1, "params": [0]}]}),
        "scheduler.pt": pickled({"last_epoch": step}),
        "rng_state.pth": pickled({"cpu": torch.get_rng_state()}),
        "trainer_state.json": json.dumps({"global_step": step, "log_history": log}).encode(),
    }


def write_save(run, step, without=(), **contents):
    folder = run / f"checkpoint-{step}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files_of(step, **contents).items():
        if name not in without:
            (folder / name).write_bytes(data)
    return folder


def write_run(run, losses, every=10, **logged):
    """Makes a save for each loss. `logged` is in every entry of the log."""
    log = [{"step": every * count, "loss": loss, **logged} for count, loss in enumerate(losses, 1)]
    return [write_save(run, entry["step"], log=log[:count]) for count, entry in enumerate(log, 1)]
