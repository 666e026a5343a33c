"""PyTorch, distributed, ONNX and Paddle checkpoints as whole processes, with the files in the page cache."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import HERE, Table, checkpoint, dd, race, run, scan

from tensorcheck.system import usable_cores

TORCH_SCRIPT = """
import sys, torch
sys.exit(not all([x.isfinite().all() for x in torch.load(sys.argv[1]).values()]))
"""
KINDS = {  # each with its target, in times dd's time on 2 cores
    "pt": ("A `.pt`, with its CRCs", 1.5),
    "distributed": ("A distributed save of two ranks, with its CRCs", 1.5),
    "external": ("ONNX with external data", 1.5),
    "inline": ("ONNX in one file", None),
    "pdparams": ("A `.pdparams`", None),
}


def measure(table: Table, kind: str, folder: Path, safetensors: Path) -> None:
    run([sys.executable, HERE / "saves.py", kind, folder])
    (work, target), files = KINDS[kind], sorted(folder.iterdir())
    ours, read, plain = race(partial(scan, folder), partial(dd, *files), partial(scan, safetensors))
    measured = f"{sum(file.stat().st_size for file in files) / 1e9:.2f} GB in {ours.seconds:.2f} s"
    measured += f"; dd {read.seconds:.2f} s; 4 GB of safetensors {plain.seconds:.2f} s"
    table.add(work, measured, ours.seconds / read.seconds, "x dd", target)
    table.add("Its peak memory", "warm", ours.peak_mb, "MB", 200)
    if kind == "pt":
        (torch,) = race(partial(run, [sys.executable, "-c", TORCH_SCRIPT, *files]), rounds=1)
        measured = f"torch {torch.seconds:.1f} s, {torch.peak_mb:,.0f} MB"
        table.add("The same, against `torch.load` and `isfinite`", measured, torch.seconds / ours.seconds, "x as fast")


if __name__ == "__main__":
    results = Table(f"The other formats on {usable_cores()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        beside = checkpoint(scratch, "BF16")
        for name in KINDS:
            with tempfile.TemporaryDirectory() as place:
                measure(results, name, Path(place), beside)
    results.exit()
