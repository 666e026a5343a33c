"""`scan` on many files, and from its cache."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from harness import Table, checkpoint, race, scan

from tensorcheck.system import usable_cores

FILES_IN_A_FOLDER = 1000


def many_files(table: Table, folder: str) -> None:
    data, store = checkpoint(folder, "small").read_bytes(), Path(folder, "small")
    for i in range(100_000):
        path = store / str(i // 10_000) / str(i // FILES_IN_A_FOLDER) / f"{i}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    os.sync()
    jsonl = partial(scan, "--format", "jsonl")
    text, few, many = race(partial(scan, store / "0"), partial(jsonl, store / "0"), partial(jsonl, store), rounds=3)
    table.add(f"10,000 files of {len(data) / 1000:.0f} kB", f"{few.seconds:.2f} s as jsonl", text.seconds, "s", 5)
    table.add("Their peak memory", f"{few.peak_mb:.0f} MB as jsonl", text.peak_mb, "MB", 300)
    table.add("100,000 such files, as jsonl", f"{many.seconds:.1f} s", many.seconds / few.seconds, "x the time", 10)
    table.add("Their peak memory", f"{many.peak_mb:.0f} MB", many.peak_mb / few.peak_mb, "x that of 10,000", 1.2)
    shutil.rmtree(store)


def from_the_cache(table: Table, folder: str) -> None:
    store, cache = Path(folder, "large"), Path(folder, "cache")
    store.mkdir()
    size = sum(checkpoint(str(store), "BF16", seed).stat().st_size for seed in range(10))
    first = scan(store, "--cache", cache)
    (again,) = race(partial(scan, store, "--cache", cache))
    measured = (
        f"the first run {first.seconds:.1f} s; the cache {sum(f.stat().st_size for f in cache.iterdir()) / 1e6:.1f} MB"
    )
    table.add(f"An unchanged store of {size / 1e9:.0f} GB", measured, again.seconds, "s", 1)


if __name__ == "__main__":
    results = Table(f"Whole stores on {usable_cores()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        many_files(results, scratch)
        from_the_cache(results, scratch)
    results.exit()
