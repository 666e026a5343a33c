"""Archives, Ollama's store, HDF5 and Orbax as whole processes, with the files in the page cache.

python scripts/bench/stores.py [KIND...]
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import HERE, Table, checkpoint, race, run, scan

from tensorcheck.system import usable_cores

RESTORE = """
import sys, jax, orbax.checkpoint as ocp
tree = ocp.StandardCheckpointer().restore(sys.argv[1])
sys.exit(not all([jax.numpy.isfinite(x).all() for x in tree.values()]))
"""
KINDS = {
    "tar": "A plain tar",
    "zip": "A stored zip, with its CRC",
    "ollama": "Ollama's store",
    "hdf5": "Plain HDF5",
    "tgz": "A `.tar.gz`",
    "orbax": "An Orbax save",
}


def measure(table: Table, kind: str, folder: Path, safetensors: Path) -> None:
    run([sys.executable, HERE / "containers.py", kind, safetensors, folder])
    os.sync()
    peers = {
        "tgz": ("`tar -xzO`", ["tar", "-xzOf", folder / "model.tar.gz"]),
        "orbax": ("restoring and `isfinite`", [sys.executable, "-W", "ignore", "-c", RESTORE, folder / "1"]),
    }
    if kind in peers:
        (name, command), target = peers[kind], 0.5
        ours, theirs = race(partial(scan, folder), partial(run, command), rounds=1)
    else:
        name, target = "safetensors", 1.2
        ours, theirs = race(partial(scan, folder), partial(scan, safetensors))
    measured = f"{ours.seconds:.2f} s; {name} {theirs.seconds:.2f} s, {theirs.peak_mb:,.0f} MB"
    table.add(KINDS[kind], measured, ours.seconds / theirs.seconds, "x the time", target)
    table.add("Its peak memory", "warm", ours.peak_mb, "MB", 300)


if __name__ == "__main__":
    results = Table(f"4 GB of BF16 in other containers, on {usable_cores()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        beside = checkpoint(scratch, "BF16")
        for wanted in sys.argv[1:] or KINDS:
            with tempfile.TemporaryDirectory() as place:
                measure(results, wanted, Path(place), beside)
    results.exit()
