"""Two Dask workers with half of the cores each, beside one process on them all. Start-up is left out of both."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from distributed import Client
from harness import Table, checkpoint, race, timed

import tensorcheck
from tensorcheck.system import usable_cores


def start(stack: ExitStack, *arguments: str | Path, cores: list[int]) -> None:
    command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=lambda: os.sched_setaffinity(0, cores))
    stack.callback(process.wait)
    stack.callback(process.kill)


def scan(store: Path, **options: str) -> None:
    if not tensorcheck.scan(store, **options).passed:
        sys.exit("the scan did not pass")


def main(folder: str, stack: ExitStack) -> None:
    cores, contact = sorted(os.sched_getaffinity(0))[: usable_cores()], Path(folder, "scheduler.json")
    half = max(len(cores) // 2, 1)
    start(stack, "scheduler", "--port", "0", "--scheduler-file", contact, cores=cores)
    for own in (cores[:half], cores[-half:]):
        start(stack, "worker", "--scheduler-file", contact, "--nthreads", str(half), "--no-nanny", cores=own)
    (store := Path(folder, "store")).mkdir()
    with ThreadPoolExecutor() as writers:
        files = writers.map(partial(checkpoint, str(store), "BF16"), range(min(len(cores), 6)))
    size = sum(path.stat().st_size for path in files)
    with Client(scheduler_file=str(contact)) as client:
        client.wait_for_workers(2, 60)
    spread = partial(scan, store, scheduler=json.loads(contact.read_text())["address"])

    table = Table(f"Two workers of {half} cores")
    ours, alone = race(timed(spread), timed(partial(scan, store)), rounds=5)
    measured = f"{ours.seconds:.2f} s; one process {alone.seconds:.2f} s"
    table.add(f"{size / 1e9:.0f} GB of BF16", measured, ours.seconds / alone.seconds, "x", 1.3)
    before = time.process_time()
    spread()
    table.add(
        "What the command's own process can feed",
        "by its CPU time",
        size / 1e9 / (time.process_time() - before),
        "GB/s",
    )
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as processes:
        main(scratch, processes)
