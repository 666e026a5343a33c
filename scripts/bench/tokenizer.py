"""What a tokenizer of 30 MB adds to a scan."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import Table, race, run, scan

TOKENS = 262_144
# It runs in a process of its own, since a child's peak memory is no less than its parent's.
WRITE = f"""
import json, sys, numpy as np
from safetensors.numpy import save_file
table = np.random.default_rng(0).standard_normal(({TOKENS}, 8), np.float32)
for folder in sys.argv[1:]:
    save_file({{"model.embed_tokens.weight": table}}, folder + "/model.safetensors")
vocabulary = {{f"token{{number}}": number for number in range({TOKENS})}}
merges = [[token[:3], token[3:]] for token in vocabulary] * 2
tokenizer = {{"added_tokens": [], "model": {{"type": "BPE", "vocab": vocabulary, "merges": merges}}}}
with open(folder + "/tokenizer.json", "w") as file:
    json.dump(tokenizer, file, indent=2)
"""


def main(scratch: str) -> None:
    folders = bare, whole = Path(scratch, "bare"), Path(scratch, "whole")
    for folder in folders:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"vocab_size": TOKENS}))
    run([sys.executable, "-c", WRITE, *folders])
    without, with_it = race(partial(scan, bare), partial(scan, whole))
    size = (whole / "tokenizer.json").stat().st_size / 1e6
    table = Table(f"A tokenizer of {size:.0f} MB")
    measured = f"{with_it.seconds:.2f} s; {without.seconds:.2f} s without it"
    table.add("The time that it adds", measured, with_it.seconds - without.seconds, "s", 0.3)
    table.add("Peak memory", f"{without.peak_mb:.0f} MB without it", with_it.peak_mb, "MB", 200)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
