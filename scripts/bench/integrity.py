"""`seal`, a scan that verifies a seal, and `scan --verify`."""

import hashlib
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import HERE, TENSORCHECK, Table, checkpoint, dd, race, run, scan


def seals(table: Table, folder: Path) -> float:
    """Gives the peak memory. The link is the same file, where no seal is found."""
    path, bare = checkpoint(tempfile.mkdtemp(dir=folder), "BF16"), folder / "bare.safetensors"
    bare.hardlink_to(path)
    seal = partial(run, [*TENSORCHECK, "seal", "-q", "--force", path.parent])
    sealing, verifying, plain, read = race(seal, partial(scan, path.parent), partial(scan, bare), partial(dd, path))
    for work, ours in ("`seal` of 4 GB of BF16", sealing), ("A scan that verifies that seal", verifying):
        table.add(work, f"{ours.seconds:.3f} s; dd {read.seconds:.3f} s", ours.seconds / read.seconds, "x dd", 1.5)
    measured = f"{plain.seconds:.3f} s, {plain.seconds / read.seconds:.2f} x dd"
    table.add("The same, against a scan without the seal", measured, verifying.seconds / plain.seconds, "x")
    table.add("The seal's size", "", (path.parent / "tensorcheck.seal").stat().st_size / 1e3, "kB")
    shutil.rmtree(path.parent)
    bare.unlink()
    return max(sealing.peak_mb, verifying.peak_mb)


def sums(table: Table, folder: Path) -> float:
    shards = [folder / f"part-{number:05}-of-00002.safetensors" for number in (1, 2)]
    with (folder / "SHA256SUMS").open("w") as listing:
        for number, shard in enumerate(shards):
            run([sys.executable, HERE / "checkpoints.py", "shard", shard, str(number)])
            with shard.open("rb") as file:
                print(hashlib.file_digest(file, "sha256").hexdigest(), shard.name, sep="  ", file=listing)
    peers = [peer for peer in (["sha256sum"], ["openssl", "sha256"]) if shutil.which(peer[0])]
    entrants = partial(scan, folder, "--verify"), partial(scan, shards[0], "--verify")
    both, one, *others = race(*entrants, *(partial(run, [*peer, *shards]) for peer in peers), rounds=3)
    times = ", ".join(f"{' '.join(peer)} {other.seconds:.2f} s" for peer, other in zip(peers, others, strict=True))
    best = min(others).seconds
    table.add("`--verify` of two shards of 2 GB", f"{both.seconds:.2f} s; {times}", both.seconds / best, "x", 0.7)
    table.add("`--verify` of one of them", f"{one.seconds:.2f} s", one.seconds / (best / 2), "x")
    return max(both.peak_mb, one.peak_mb)


def main(scratch: str) -> None:
    table = Table("Seals and checksums")
    peak = max(seals(table, Path(scratch)), sums(table, Path(scratch)))
    table.add("Peak memory", "the highest of these", peak, "MB", 200)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
