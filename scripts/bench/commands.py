"""`norm` and `unscale` as whole processes, with the file in the page cache."""

import tempfile
from functools import partial
from pathlib import Path

from harness import TENSORCHECK, Table, checkpoint, race, run

from tensorcheck.system import usable_cores


def main(folder: str) -> None:
    table = Table(f"commands on {usable_cores()} cores")
    path, out = checkpoint(folder, "BF16"), Path(folder, "out")
    read = ["dd", f"if={path}", "of=/dev/null", "bs=1M", "status=none"]
    copy = ["dd", f"if={path}", f"of={out}.copy", "bs=4M", "conv=fsync", "status=none"]
    for work, more, plain in (
        ("norm", [], read),
        ("norm --axis 0", ["--write", f"{out}.norms"], read),
        ("norm -p 2.5 --axis -1", [], read),
        ("unscale --scale 1024", [out], copy),
    ):
        command = [*TENSORCHECK, *work.split(), "-q", path, *more]
        ours, dd = race(partial(run, command), partial(run, plain), rounds=3)
        table.add(f"`{work}`, 4 GB of BF16", f"{ours.seconds:.2f} s; dd {dd.seconds:.2f} s", ours.peak_mb, "MB", 200)
        if "-p" in work.split():
            table.add("The same, against `dd`", f"{ours.seconds:.2f} s", ours.seconds / dd.seconds, "x dd", 3)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
