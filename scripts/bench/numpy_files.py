"""NumPy's formats as whole processes, with the file in the page cache."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import TENSORCHECK, Table, dd, race, run, scan

from tensorcheck.system import usable_cores

# Each runs in a process of its own, since a child's peak memory is no less than its parent's.
WRITE = """
import os, sys, numpy as np
x = np.random.default_rng(0).standard_normal((16384, 16384), np.float32)
os.chdir(sys.argv[1])
np.save("plain.npy", x)
np.save("fortran.npy", np.asfortranarray(x))
np.save("big-endian.npy", x.astype(">f4"))
np.savez("plain.npz", w=x)
np.savez_compressed("deflated.npz", w=x)
os.sync()
"""
PEER = """
import sys, numpy as np
loaded = np.load(sys.argv[1])
sys.exit(not np.isfinite(loaded["w"] if sys.argv[1].endswith("z") else loaded).all())
"""


def main(folder: str) -> None:
    table = Table(f"NumPy's formats on {usable_cores()} cores, 1.07 GB of F32")
    run([sys.executable, "-c", WRITE, folder])
    for path in sorted(Path(folder).iterdir()):
        load = partial(run, [sys.executable, "-c", PEER, path])
        ours, read, peer = race(partial(scan, path), partial(dd, path), load, rounds=3)
        measured = f"{ours.seconds:.2f} s; dd {read.seconds:.2f} s; NumPy {peer.seconds:.2f} s, {peer.peak_mb:,.0f} MB"
        table.add(f"`scan {path.name}`", measured, ours.peak_mb, "MB", 200)
    for name in ("fortran.npy", "deflated.npz"):
        (ours,) = race(partial(run, [*TENSORCHECK, "diff", "-q", f"{folder}/plain.npy", f"{folder}/{name}"]), rounds=3)
        table.add(f"`diff plain.npy {name}`", f"{ours.seconds:.2f} s", ours.peak_mb, "MB", 200)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
