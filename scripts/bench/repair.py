"""`repair` against a copy that is synced to the disk, as whole processes, with the input in the page cache."""

import os
import tempfile
from functools import partial
from pathlib import Path

from harness import TENSORCHECK, Run, Table, checkpoint, race, run

from tensorcheck.system import usable_cores

NAN = b"\xc0\x7f"  # in BF16


def synced_copy(path: Path, out: Path) -> Run:
    return run(["sh", "-c", 'cp "$0" "$1" && sync "$1"', path, out])


def into_a_new_file(out: Path, work: partial[Run]) -> Run:
    """Deleting the last result, and the disk's work for that, are not timed."""
    for old in out.parent.iterdir():
        old.unlink()
    os.sync()
    return work()


def main(folder: str) -> None:
    good, out = checkpoint(folder, "BF16"), Path(tempfile.mkdtemp(dir=folder), "out.safetensors")
    bad, sealed, size = good.with_name("bad.safetensors"), good.with_name("sealed.safetensors"), good.stat().st_size
    synced_copy(good, bad)
    os.link(bad, sealed)
    run([*TENSORCHECK, "seal", "-q", sealed])
    with bad.open("r+b") as file:
        for tenths in (0.3, 5, 9):  # the first lies in the largest tensor
            file.seek(int(size * tenths / 10) // 2 * 2)
            file.write(NAN)
    works = {
        "`repair`, with nothing to mend": (good, out),
        "`repair --from`, 3 blocks by a seal": (sealed, out, "--from", good),
        "`repair --from`, 3 NaN without a seal": (bad, out, "--from", good),
        "`repair --fill zero`, 3 NaN": (bad, out, "--fill", "zero"),
    }
    repairs = (partial(run, [*TENSORCHECK, "repair", "-q", *words]) for words in works.values())
    entrants = (partial(into_a_new_file, out, work) for work in (partial(synced_copy, bad, out), *repairs))
    copy, *ours = race(*entrants, rounds=5, shuffled=True)
    table = Table(f"Repairs on {usable_cores()} cores, {size / 1e9:.2f} GB of BF16")
    for work, result in zip(works, ours, strict=True):
        measured = f"{result.seconds:.2f} s; cp and sync {copy.seconds:.2f} s"
        table.add(work, measured, result.seconds / copy.seconds, "x cp", 1.3)
    table.add("Peak memory of any of them", "", max(result.peak_mb for result in ours), "MB", 200)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
