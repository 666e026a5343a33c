"""`diff`, `kl` and `show` on the CPU, with the files in the page cache."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import HERE, TENSORCHECK, Table, checkpoint, dd, race, run, scan, timed

from tensorcheck.system import usable_cores


def weights(table: Table, folder: str) -> None:
    sides = [checkpoint(folder, "BF16", seed) for seed in (0, 1)]
    diff = [*TENSORCHECK, "diff", *sides]
    ours, plain = race(partial(run, diff, 1), partial(dd, *sides), rounds=5)
    measured = f"{ours.seconds:.2f} s; dd {plain.seconds:.2f} s"
    table.add("`diff` of two 4 GB files of BF16", measured, ours.seconds / plain.seconds, "x dd", 2.5)
    table.add("Its peak memory", "warm", ours.peak_mb, "MB", 200)
    kl = [*TENSORCHECK, "kl", "--input", "histogram", *sides]
    ours, plain = race(partial(run, kl), partial(dd, *sides), rounds=3)
    measured = f"{ours.seconds:.2f} s; dd {plain.seconds:.2f} s"
    table.add("`kl --input histogram` of the same", measured, ours.seconds / plain.seconds, "x dd", 2)
    table.add("Its peak memory", "warm", ours.peak_mb, "MB", 200)
    for side in sides:
        side.unlink()


def one_tensor(table: Table, folder: str) -> None:
    path = checkpoint(folder, "one")
    for work, status in ("`show` of 2^32 values of BF16", 0), ("The same with a NaN, and so with a map", 1):
        show = partial(run, [*TENSORCHECK, "show", path, "fc.weight"], status)
        ours, plain = race(show, partial(scan, path, status=status), rounds=3)
        measured = f"{ours.cpu_seconds:.2f} s of CPU time; scan {plain.cpu_seconds:.2f} s"
        table.add(work, measured, ours.cpu_seconds / plain.cpu_seconds, "x scan", 3)
        table.add("Its peak memory", "warm", ours.peak_mb, "MB", 200)
        with path.open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"\xff\xff")
    path.unlink()


def logits_as_processes(table: Table, sides: list[Path]) -> None:
    commands = [*TENSORCHECK, "kl", *sides, "--max-mean", "inf"], [sys.executable, HERE / "torch_kl.py", *sides]
    ours, peer = race(*(partial(run, command) for command in commands), rounds=5)
    measured = f"{ours.seconds:.2f} s; torch {peer.seconds:.2f} s"
    table.add("`kl` of 1024 x 131072 BF16 logits", measured, peer.seconds / ours.seconds, "x as fast", least=4)
    table.add("Its peak memory", f"torch {peer.peak_mb:,.0f} MB", ours.peak_mb, "MB", 200)


def logits_in_memory(table: Table, sides: list[Path]) -> None:
    """It comes last, because importing torch raises the peak memory of every process that this one starts."""
    from torch_kl import agree, in_batches, load

    from tensorcheck import ops

    x, y = (load(side).clone() for side in sides)
    agree(ops.logits_kl(x, y), x, y)
    ours, peer = race(timed(partial(ops.logits_kl, x, y)), timed(partial(in_batches, x, y)))
    measured = f"{ours.seconds:.3f} s; torch {peer.seconds:.3f} s"
    table.add("The kernel alone", measured, peer.seconds / ours.seconds, "x as fast", least=5)


if __name__ == "__main__":
    results = Table(f"compare on {usable_cores()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        weights(results, scratch)
        one_tensor(results, scratch)
        logits_as_processes(results, logits := [checkpoint(scratch, "logits", seed) for seed in (0, 1)])
        logits_in_memory(results, logits)
    results.exit()
