"""`probe` of a 7B model against its copy in 4 bits, on a GPU."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import HERE, Table, race, run

# A process of its own, on as many tokens as a text would have. It writes the most that torch took of the GPU.
PROBE = """
import pathlib, sys, tensorcheck, torch
copy, original, out = sys.argv[1:]
tokens = torch.randint(32000, (1, 1024), generator=torch.Generator().manual_seed(0))
inputs = {"input_ids": tokens, "use_cache": False}
tensorcheck.probe(copy, against=original, inputs=inputs, device="cuda").raise_on_failure()
pathlib.Path(out).write_text(str(torch.cuda.max_memory_reserved()))
"""

if __name__ == "__main__":
    table = Table("probe on a GPU")
    with tempfile.TemporaryDirectory() as top:
        original, copy, peak = (Path(top, name) for name in ("original", "copy", "peak"))
        run([sys.executable, HERE / "llamas.py", original, "4096", "32", copy])
        (ours,) = race(partial(run, [sys.executable, "-c", PROBE, copy, original, peak]), rounds=1)
        imports = run([sys.executable, "-c", "from transformers import LlamaForCausalLM"])
        measured = f"importing the model's class takes {imports.seconds:.1f} s"
        table.add("7B against its copy in 4 bits, 1,024 tokens", measured, ours.seconds, "s", most=30)
        table.add("The same, the GPU's memory that torch reserves", "", int(peak.read_text()) / 1e9, "GB", most=8)
    table.exit()
