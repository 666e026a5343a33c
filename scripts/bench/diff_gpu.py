"""`diff` on a GPU: its kernel beside a plain read, and the command beside the CPU."""

import os
import sys
import tempfile
from functools import partial

import torch
from harness import TENSORCHECK, Table, checkpoint, race, repeat, run, timed

from tensorcheck import devices
from tensorcheck.commands.diff.drifts import DRIFT
from tensorcheck.interop.arrays import as_array

CALLS, ROW = 20, 1 << 20
FILE_GB = os.environ.get("FILE_GB", "14")


def kernel(table: Table) -> None:
    both = torch.empty(2, 1024 * ROW, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)
    records = torch.empty(1024 * DRIFT.size, dtype=torch.uint8, device="cuda")
    x, y, out = map(as_array, (*both, records))

    def compare() -> None:
        with (workspace := devices.select("cuda").workspace(1)):
            workspace.compare("drift", x, y, ROW, out, (0.0, 0.0))

    entrants = compare, both.view(torch.float32).sum
    ours, plain = race(*(timed(partial(repeat, work, CALLS), torch.cuda.synchronize) for work in entrants))
    if DRIFT.column(records.cpu().numpy(), "changed")[-1] != (both[0, -ROW:] != both[1, -ROW:]).sum():
        sys.exit("the counts differ")
    rates = [f"{CALLS * both.nbytes / result.seconds / 1e9:,.0f} GB/s" for result in (ours, plain)]
    share = 100 * plain.seconds / ours.seconds
    table.add("The kernel, on 4.3 GB of BF16", f"{rates[0]}; a plain read {rates[1]}", share, "%", least=85)


def command(table: Table, folder: str) -> None:
    os.environ["FILE_GB"] = FILE_GB
    diff = [*TENSORCHECK, "diff", "-q", checkpoint(folder, "BF16", 0), checkpoint(folder, "BF16", 1), "--device"]
    gpu, cpu = race(*(partial(run, [*diff, device], 1) for device in ("cuda", "cpu")), rounds=3)
    measured = f"{gpu.seconds:.2f} s; the CPU {cpu.seconds:.2f} s"
    table.add(
        f"The command, on two files of {FILE_GB} GB", measured, gpu.seconds / cpu.seconds, "x the CPU's time", 1.5
    )


if __name__ == "__main__":
    results = Table(f"diff on {torch.cuda.get_device_name()}")
    kernel(results)
    with tempfile.TemporaryDirectory() as scratch:
        command(results, scratch)
    results.exit()
