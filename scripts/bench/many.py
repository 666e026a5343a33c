"""The work that is bound by Python: starting, and models of very many tensors."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import TENSORCHECK, Table, checkpoint, race, run, scan

LOAD_SCRIPT = "import sys, safetensors.numpy; safetensors.numpy.load_file(sys.argv[1])"


def start(table: Table, folder: str) -> None:
    entrants = partial(scan, checkpoint(folder, "tiny")), partial(run, [sys.executable, "-c", "import click"])
    ours, click = race(*entrants, rounds=25)
    measured = f"{ours.seconds:.3f} s; `import click` {click.seconds:.3f} s"
    table.add("A tiny file", measured, ours.seconds / click.seconds, "x", 1.7)


def many(table: Table, folder: str) -> None:
    a, b = (checkpoint(folder, "many", step).rename(Path(folder, "run", f"step-{step}.safetensors")) for step in (0, 1))
    text, as_json, peer, diff, timeline, cached, cast = race(
        partial(run, [*TENSORCHECK, "scan", a]),
        partial(scan, a, "--format", "json"),
        partial(run, [sys.executable, "-c", LOAD_SCRIPT, a]),
        partial(run, [*TENSORCHECK, "diff", a, b], 1),
        partial(run, [*TENSORCHECK, "timeline", a.parent]),
        partial(scan, a, "--cache", Path(folder, "cache")),
        partial(scan, a, "--cast", "fp16"),
        rounds=5,
    )
    for label, ours, most in ("text", text, 1), ("JSON", as_json, 1.5):
        measured = f"{ours.seconds:.2f} s, {ours.peak_mb:.0f} MB; `load_file` {peer.seconds:.2f} s"
        table.add(f"100,000 small tensors, as {label}", measured, ours.seconds / peer.seconds, "x", most)
    for label, ours, most in ("The same from a warm `--cache`", cached, 1.2), ("The same with `--cast`", cast, 2):
        table.add(label, f"{ours.seconds:.2f} s, {ours.peak_mb:.0f} MB", ours.seconds / text.seconds, "x `scan`", most)
    for label, ours, most in ("`diff` of two such files", diff, 2), ("`timeline` of them", timeline, 2.2):
        measured = f"{ours.seconds:.2f} s, {ours.peak_mb:.0f} MB"
        table.add(label, measured, ours.cpu_seconds / text.cpu_seconds, "x `scan`'s CPU time", most)


if __name__ == "__main__":
    results = Table("Start-up, and many tensors")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "run").mkdir()
        start(results, scratch)
        many(results, scratch)
    results.exit()
