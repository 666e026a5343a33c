"""What a tokenizer of 30 MB adds to a scan, and what it takes to compare two."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import TENSORCHECK, Table, race, run, scan

TOKENS = 262_144
# It runs in a process of its own, since a child's peak memory is no less than its parent's.
WRITE = f"""
import json, sys, numpy as np
from safetensors.numpy import save_file
table = np.random.default_rng(0).standard_normal(({TOKENS} + 2, 8), np.float32)
for folder in sys.argv[1:]:
    save_file({{"model.embed_tokens.weight": table}}, folder + "/model.safetensors")
vocabulary = {{f"token{{number}}": number for number in range({TOKENS})}}
merges = [[token[:3], token[3:]] for token in vocabulary] * 2
for count, folder in enumerate(sys.argv[2:]):
    added = [{{"id": {TOKENS} + number, "content": f"<tool{{number}}>"}} for number in range(2 * count)]
    tokenizer = {{"added_tokens": added, "model": {{"type": "BPE", "vocab": vocabulary, "merges": merges}}}}
    with open(folder + "/tokenizer.json", "w") as file:
        json.dump(tokenizer, file, indent=2)
"""


def main(scratch: str) -> None:
    folders = bare, whole, tuned = [Path(scratch, name) for name in ("bare", "whole", "tuned")]
    for folder in folders:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"vocab_size": TOKENS + 2}))
    run([sys.executable, "-c", WRITE, *folders])
    table = Table(f"A tokenizer of {(whole / 'tokenizer.json').stat().st_size / 1e6:.0f} MB")
    diff = [*TENSORCHECK, "diff", "-q"]
    for label, without, with_it, target in (
        ("scan", partial(scan, bare), partial(scan, whole), 0.2),
        ("scan --like", partial(scan, bare, "--like", bare), partial(scan, tuned, "--like", whole), 0.5),
        ("diff", partial(run, [*diff, bare, bare]), partial(run, [*diff, whole, tuned]), 0.5),
    ):
        before, after = race(without, with_it)
        measured = f"{after.seconds:.2f} s and {after.peak_mb:.0f} MB; {before.seconds:.2f} s without it"
        table.add(f"The time that it adds to {label}", measured, after.seconds - before.seconds, "s", target)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
