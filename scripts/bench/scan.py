"""`tensorcheck scan` on the CPU, as a whole process, with the file in the page cache."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import TENSORCHECK, Run, Table, checkpoint, dd, race, run

from tensorcheck.devices.cores import usable_cores

TORCH_SCRIPT = """
import sys, safetensors
with safetensors.safe_open(sys.argv[1], "pt") as file:
    sys.exit(not all([file.get_tensor(name).isfinite().all() for name in file.keys()]))
"""


def scan(path: Path, *options: str, status: int = 0, **environment: str) -> Run:
    return run([*TENSORCHECK, "scan", "-q", path, *options], status, **environment)


def main(folder: str) -> None:
    cores = usable_cores()
    table = Table(f"scan on {cores} cores")
    peak = 0.0
    for kind, most in (("BF16", 2), ("F16", 2), ("F32", 2), ("F8_E4M3", 3), ("nan", 3)):
        path = checkpoint(folder, kind)
        ours, plain = race(partial(scan, path, status=int(kind == "nan")), partial(dd, path))
        work = "4 GB of BF16, all NaN" if kind == "nan" else f"4 GB of {kind}"
        limit = 0.5 if cores >= 16 and most == 2 else most
        table.add(work, f"{ours.seconds:.3f} s; dd {plain.seconds:.3f} s", ours.seconds / plain.seconds, "x dd", limit)
        peak = max(peak, ours.peak_mb)
        if kind == "BF16":
            (torch,) = race(partial(run, [sys.executable, "-c", TORCH_SCRIPT, path]), rounds=1)
            measured = f"torch {torch.seconds:.1f} s, {torch.peak_mb:,.0f} MB"
            table.add("The same, against torch's `isfinite`", measured, torch.seconds / ours.seconds, "x as fast")
            npu, cpu = race(partial(scan, path, "--device", "npu"), partial(scan, path), rounds=3)
            measured = f"{npu.seconds:.2f} s; the CPU {cpu.seconds:.2f} s"
            table.add("The same, on the virtual NPU", measured, npu.seconds / cpu.seconds, "x the CPU", 5)
            table.add("The NPU's peak memory", "warm", npu.peak_mb, "MB", 300)
            (first,) = race(lambda: scan(path, TENSORCHECK_CACHE_DIR=tempfile.mkdtemp(dir=folder)), rounds=3)  # noqa: B023
            table.add("The same, first run ever", f"with its compile, {first.peak_mb:.0f} MB", first.seconds, "s", 5)
        path.unlink()
    table.add("Peak memory", "the highest of the warm 4 GB runs", peak, "MB", 200)

    ours, numba = race(partial(scan, checkpoint(folder, "tiny")), partial(run, [sys.executable, "-c", "import numba"]))
    measured = f"{ours.seconds:.3f} s; `import numba` {numba.seconds:.3f} s"
    table.add("A tiny file", measured, ours.seconds / numba.seconds, "x", 0.75)

    path = checkpoint(folder, "many")
    results = race(partial(scan, path), partial(scan, path, "--format", "json"), rounds=3)
    for label, result in zip(("text", "JSON"), results, strict=True):
        table.add(f"100,000 small tensors, {label}", f"{result.peak_mb:.0f} MB", result.seconds, "s", 3)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
