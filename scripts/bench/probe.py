"""The memory of `probe`, and its time beside a script that loads both models whole.

SMOL_GGUF names SmolLM2 in Q4_K_M, made as docs/quantisation.md shows. Without it, only the memory is measured.
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import HERE, TENSORCHECK, Table, race, run
from huggingface_hub import snapshot_download

SAMPLES = HERE.parents[1] / "tensorcheck/commands/probe/samples.txt"
WHOLE_MODELS = """
import pathlib, sys, torch, transformers
folder, gguf, text, out = map(pathlib.Path, sys.argv[1:])
transformers.logging.disable_progress_bar()
ids = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt").input_ids
load = transformers.AutoModelForCausalLM.from_pretrained
models = load(folder, dtype=torch.float32), load(gguf.parent, gguf_file=gguf.name, dtype=torch.float32)
with torch.no_grad():
    p, q = (model(ids).logits.log_softmax(-1) for model in models)
out.write_text(str((p.exp() * (p - q)).sum(-1).mean().item()))
"""


def memory(table: Table) -> None:
    for layers in (40, 80):
        with tempfile.TemporaryDirectory() as folder:
            run([sys.executable, HERE / "llamas.py", folder, "2048", str(layers)])
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            (ours,) = race(partial(run, [*TENSORCHECK, "probe", "-q", folder]), rounds=1)
        table.add(f"{layers} layers, {size / 1e9:.1f} GB", f"{ours.seconds:.1f} s", ours.peak_mb, "MB", most=2000)


def beside_a_script(table: Table, gguf: str, scratch: Path) -> None:
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    text, report, result = scratch / "text.txt", scratch / "report.json", scratch / "kl.txt"
    text.write_text(SAMPLES.read_text("utf-8").split("# ")[1].partition("\n")[2].strip())
    ours, peer, imports = race(
        partial(run, [*TENSORCHECK, "probe", gguf, "--against", folder, "--text", text, "-o", report]),
        partial(run, [sys.executable, "-c", WHOLE_MODELS, folder, gguf, text, result], TQDM_DISABLE="1"),
        partial(run, [sys.executable, "-c", "from transformers import LlamaForCausalLM"]),
        rounds=3,
    )
    measured = ", and ".join(f"{own.seconds:.1f} s in {own.peak_mb:,.0f} MB" for own in (ours, peer))
    measured += f"; importing the model's class takes {imports.seconds:.1f} s"
    table.add("SmolLM2 against its Q4_K_M, beside a script", measured, ours.seconds / peer.seconds, "x", most=0.5)
    kl, wanted = json.loads(report.read_text())["kl"]["mean"], float(result.read_text())
    table.add("The difference in the KL", f"{kl:.5f} and {wanted:.5f}", 100 * abs(kl / wanted - 1), "%", most=1)


if __name__ == "__main__":
    results = Table("probe")
    if gguf_path := os.environ.get("SMOL_GGUF"):
        with tempfile.TemporaryDirectory() as top:
            beside_a_script(results, gguf_path, Path(top))
    memory(results)
    results.exit()
