"""Inputs beside the tuned ones, each against its nearest neighbour or against torch."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import TENSORCHECK, Table, race, repeat, run, scan, timed
from torch.linalg import vector_norm

import tensorcheck
from tensorcheck import ops

CALLS = 1000


def layers(count: int) -> dict[str, torch.Tensor]:
    return {f"layers.{number}.weight": 0.02 * torch.randn(8, 8) for number in range(count)}


def saved(contents: object, *path: str) -> Path:
    Path(*path).parent.mkdir(exist_ok=True)
    torch.save(contents, Path(*path))
    return Path(*path)


def many_tensors(table: Table, folder: str) -> None:
    path = saved(layers(100_000), folder, "many.pt")
    ours, peer = race(partial(scan, path), timed(partial(torch.load, path)), rounds=3)
    measured = f"{ours.seconds:.2f} s; `torch.load`, once imported, {peer.seconds:.2f} s"
    table.add("A `.pt` of 100,000 tensors", measured, ours.seconds / peer.seconds, "x", 1)


def diverged_adam(table: Table, folder: str) -> None:
    model = layers(5000)
    for name, factor in ("sound", 1), ("diverged", torch.nan):
        optimizer = torch.optim.Adam([weight.clone() for weight in model.values()])
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad = factor * torch.randn_like(weight)
        optimizer.step()
        saved({"model": model, "optimizer": optimizer.state_dict()}, folder, name, "last.pt")
    ours, sound = race(partial(scan, Path(folder, "diverged"), status=1), partial(scan, Path(folder, "sound")))
    measured = f"{ours.seconds:.2f} s; a sound one {sound.seconds:.2f} s"
    table.add("Adam's state for 5,000 weights, all NaN", measured, ours.seconds / sound.seconds, "x", 2)


def repairs(table: Table, folder: str) -> None:
    entrants = []
    for count in 8000, 1000:
        model = layers(count)
        good = saved(model, folder, f"good-{count}", "model.pt")
        for weight in model.values():
            weight[0, 0] = torch.nan
        bad, out = saved(model, folder, f"bad-{count}", "model.pt"), Path(folder, f"mended-{count}.pt")
        entrants.append(partial(run, [*TENSORCHECK, "repair", bad, out, "--from", good, "--force", "-q"]))
    large, small = race(*entrants, rounds=3)
    measured = f"{large.seconds:.2f} s; of 1,000, {small.seconds:.2f} s"
    table.add("`repair --from` of 8,000 tensors", measured, large.seconds / small.seconds, "x", 8)


def transposed(table: Table) -> None:
    x = np.random.default_rng(0).standard_normal((8192, 4096), np.float32)
    for function in tensorcheck.scan, tensorcheck.norm:
        ours, plain = race(timed(partial(function, {"w": x.T})), timed(partial(function, {"w": x})), rounds=15)
        measured = f"{ours.seconds * 1e3:.1f} ms; of a plain one {plain.seconds * 1e3:.1f} ms"
        table.add(f"`{function.__name__}` of a transposed array", measured, ours.seconds / plain.seconds, "x", 1.5)


def small_norm(table: Table) -> None:
    x = torch.randn(131_072)
    ours, peer = race(*(timed(partial(repeat, partial(norm, x), CALLS)) for norm in (ops.p_norm, vector_norm)))
    measured = f"{ours.seconds / CALLS * 1e6:.1f} µs; torch {peer.seconds / CALLS * 1e6:.1f} µs"
    table.add("`p_norm` of 131,072 values", measured, ours.seconds / peer.seconds, "x", 1.5)


if __name__ == "__main__":
    results = Table("Beside the tuned paths")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        for part in many_tensors, diverged_adam, repairs:
            part(results, scratch)
    transposed(results)
    small_norm(results)
    results.exit()
