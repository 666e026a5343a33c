"""`tensorcheck scan` on the CPU, as a whole process."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import Run, Table, checkpoint, dd, dd_in_parts, race, run, scan

from tensorcheck.system import usable_cores

TORCH_SCRIPT = """
import sys, safetensors
with safetensors.safe_open(sys.argv[1], "pt") as file:
    sys.exit(not all([file.get_tensor(name).isfinite().all() for name in file.keys()]))
"""


BESIDE_ALL_CORES = {"BF16": 1.9, "F16": 1.9, "F32": 1.9}  # times the time of a dd on each core
BESIDE_ONE_CORE = {"F8_E4M3": 1.3, "nan": 3}


def beside_others(table: Table, path: Path, ours: Run) -> None:
    (torch,) = race(partial(run, [sys.executable, "-c", TORCH_SCRIPT, path]), rounds=1)
    measured = f"torch {torch.seconds:.1f} s, {torch.peak_mb:,.0f} MB"
    table.add("The same, against torch's `isfinite`", measured, torch.seconds / ours.seconds, "x as fast")
    npu, cpu = race(partial(scan, path, "--device", "npu"), partial(scan, path), rounds=3)
    measured = f"{npu.seconds:.2f} s; the CPU {cpu.seconds:.2f} s"
    table.add("The same, on the virtual NPU", measured, npu.seconds / cpu.seconds, "x the CPU", 5)
    table.add("The NPU's peak memory", "warm", npu.peak_mb, "MB", 300)
    (first,) = race(lambda: scan(path, TENSORCHECK_CACHE_DIR=tempfile.mkdtemp(dir=path.parent)), rounds=3)
    table.add("The same, first run ever", f"with its compile, {first.peak_mb:.0f} MB", first.seconds, "s", 5)
    if "avx512" in Path("/proc/cpuinfo").read_text():
        haswell = partial(scan, path, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+f16c,+fma")
        narrow, plain = race(haswell, partial(dd, path))
        table.add("The same, without AVX-512", f"{narrow.seconds:.3f} s", narrow.seconds / plain.seconds, "x dd")


def from_a_cold_disk(table: Table, path: Path) -> None:
    def cold(entrant: Callable[[], Run]) -> Run:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return entrant()

    readers = {
        f"{parts} dd {' '.join(options)}".strip(): partial(dd_in_parts, path, parts, *options)
        for parts in (1, 8)
        for options in ((), ("iflag=direct",))
    }
    entrants = (partial(cold, entrant) for entrant in (partial(scan, path), *readers.values()))
    ours, *plain = race(*entrants, rounds=21, shuffled=True)  # a cold read's time depends on what ran before it
    others = ", ".join(f"{name} {result.seconds:.2f} s" for name, result in zip(readers, plain, strict=True))
    ratio = ours.seconds / min(plain).seconds
    table.add("The same, from a cold disk", f"{ours.seconds:.2f} s; {others}", ratio, "x the best", 1.1)


def main(folder: str) -> None:
    cores = usable_cores()
    table, tiny, peak = Table(f"scan on {cores} cores"), checkpoint(folder, "tiny"), 0.0
    for kind, most in (BESIDE_ALL_CORES | BESIDE_ONE_CORE).items():
        path = checkpoint(folder, kind)
        ours, plain, shared, start = race(
            partial(scan, path, status=int(kind == "nan")),
            partial(dd, path),
            partial(dd_in_parts, path, cores),
            partial(scan, tiny),
        )
        work = "4 GB of BF16, all NaN" if kind == "nan" else f"4 GB of {kind}"
        peer, name = (shared, "a dd on each core") if kind in BESIDE_ALL_CORES else (plain, "one dd")
        measured = f"{ours.seconds:.3f} s; {name} {peer.seconds:.3f} s"
        table.add(work, measured, ours.seconds / peer.seconds, f"x {name}", most)
        peak = max(peak, ours.peak_mb)
        if kind == "BF16":
            measured = f"start-up {start.seconds:.3f} s; a dd on each core {shared.seconds:.3f} s"
            table.add(
                "Its floor, with no arithmetic", measured, (start.seconds + shared.seconds) / peer.seconds, f"x {name}"
            )
            beside_others(table, path, ours)
            from_a_cold_disk(table, path)
        path.unlink()
    table.add("Peak memory", "the highest of the warm 4 GB runs", peak, "MB", 200)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
