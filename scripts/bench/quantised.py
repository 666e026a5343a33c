"""Quantised models as whole processes, with every value decoded and the files in the page cache."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import HERE, TENSORCHECK, Run, Table, dd, race, run, scan, timed

from tensorcheck.system import usable_cores

TARGETS = dict.fromkeys(("Q4_K", "Q6_K", "Q4_0", "GPTQ", "AWQ", "NF4", "NVFP4", "NVFP4_GGUF", "MXFP6"), 3.5)
TARGETS |= {"Q8_0": 2.5, "FP8": 2.5}
LAYERS = 10  # of 4 GB in BF16
PACKAGE_SCRIPT = """
import sys, gguf, numpy as np
tensors = gguf.GGUFReader(sys.argv[1]).tensors
sys.exit(not all([np.isfinite(gguf.quants.dequantize(t.data, t.tensor_type)).all() for t in tensors]))
"""


def write(kind: str, parent: str, layers: int = 0) -> Path:
    (folder := Path(parent, kind)).mkdir()
    run([sys.executable, HERE / "quantised_models.py", kind, folder, str(layers)])
    return next(folder.glob("model.*"))


def beside_others(table: Table, path: Path, ours: Run) -> None:
    peer = run([sys.executable, "-c", PACKAGE_SCRIPT, path])
    measured = f"{peer.seconds:.1f} s, {peer.peak_mb:,.0f} MB"
    table.add("The same, against the gguf package", measured, peer.seconds / ours.seconds, "x as fast")
    if llama := shutil.which("llama-batched-bench"):  # which needs no tokenizer
        load = [llama, "-m", path, "--no-repack", "-fit", "off", "-c", "64", "--verbose"]
        checked, plain = race(
            timed(partial(until_loaded, *load, "--check-tensors")), timed(partial(until_loaded, *load))
        )
        measured = f"{checked.seconds:.2f} s, and {plain.seconds:.2f} s without; it decodes no value"
        table.add(
            "The same, against llama.cpp's load with `--check-tensors`", measured, ours.seconds / checked.seconds, "x"
        )


def until_loaded(*command: str | Path) -> None:
    """Stops llama.cpp once it has the weights. Its warm-up, which cannot be turned off, takes far longer."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        has_loaded = any(b"constructing llama_context" in line for line in process.stderr)
        process.kill()
    if not has_loaded:
        sys.exit("llama.cpp did not load the model")


def first_run(table: Table) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = write("Q4_K_M", scratch, LAYERS)
        first, warm = race(
            lambda: scan(path, TENSORCHECK_CACHE_DIR=tempfile.mkdtemp(dir=scratch)), partial(scan, path), rounds=3
        )
        measured = (
            f"{path.stat().st_size / 1e9:.2f} GB; {first.cpu_seconds:.1f} s of CPU time; warm {warm.seconds:.2f} s"
        )
        table.add("The first `scan` ever, of Q4_K_M", measured, first.seconds, "s", 5)


def main(kinds: list[str]) -> None:
    table = Table(f"Quantised weights on {usable_cores()} cores")
    first_run(table)
    for kind in kinds:
        with tempfile.TemporaryDirectory() as scratch:
            path = write(kind, scratch)
            ours, read = race(partial(scan, path), partial(dd, path), rounds=5)
            measured = f"{path.stat().st_size / 1e9:.2f} GB in {ours.seconds:.2f} s; dd {read.seconds:.2f} s"
            table.add(f"`scan` of {kind}", measured, ours.seconds / read.seconds, "x dd", TARGETS[kind])
            table.add("Its peak memory", "warm", ours.peak_mb, "MB", 200)
            if kind == "Q4_K":
                beside_others(table, path, ours)
    with tempfile.TemporaryDirectory() as scratch:
        original = write("BF16", scratch, LAYERS)
        for kind in "Q4_K", "GPTQ", "NF4":
            path = write(kind, scratch, LAYERS)
            diff = partial(run, [*TENSORCHECK, "diff", "-q", "--max-rel-l2", "1000", original, path])
            ours, read = race(diff, partial(dd, original, path), rounds=3)
            measured = f"{ours.seconds:.2f} s; dd {read.seconds:.2f} s"
            table.add(f"`diff` of 4 GB of BF16 and its {kind}", measured, ours.seconds / read.seconds, "x dd", 3)
            table.add("Its peak memory", "warm", ours.peak_mb, "MB", 200)
    table.exit()


if __name__ == "__main__":
    main(sys.argv[1:] or list(TARGETS))
