"""`tensorcheck scan` in a Windows Python under Wine, as a whole process."""

import tempfile
from functools import partial

from harness import HERE, Table, checkpoint, race, run

WINE = HERE.parent / "wine.sh"
READ_SCRIPT = """
import os, sys, threading

def read(start, stop):
    with open(sys.argv[1], "rb", buffering=0) as file:
        buffer = bytearray(1 << 18)
        file.seek(start)
        while start < stop:
            start += file.readinto(buffer)

size, cores = os.path.getsize(sys.argv[1]), os.cpu_count()
for part in range(cores):
    threading.Thread(target=read, args=(size * part // cores, size * (part + 1) // cores)).start()
"""

if __name__ == "__main__":
    table = Table("scan under Wine")
    with tempfile.TemporaryDirectory() as folder:
        large, tiny = (f"Z:{checkpoint(folder, kind)}" for kind in ("BF16", "tiny"))
        ours, start, peer, imports = race(
            *(partial(run, [WINE, "-m", "tensorcheck", "scan", "-q", path]) for path in (large, tiny)),
            partial(run, [WINE, "-c", READ_SCRIPT, large]),
            partial(run, [WINE, "-c", "import click"]),
        )
    measured = f"{ours.seconds:.2f} s; Python's start and a read on each core {peer.seconds:.2f} s"
    table.add("4 GB of BF16", measured, ours.seconds / peer.seconds, "x", 1.5)
    measured = f"{start.seconds:.2f} s; `import click` {imports.seconds:.2f} s"
    table.add("A tiny file", measured, start.seconds / imports.seconds, "x")
    table.exit()
