"""Plants faults in published models, and probes each copy against its original. Sound roundings must pass.

python scripts/sweeps/probed_faults.py [MODEL...]
"""

import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import tensorcheck

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai/whisper-tiny",
    "google/vit-base-patch16-224",
)
TEXT = Path(__file__).parents[2].joinpath("README.md").read_text("utf-8")[:700]
BLOCK = re.compile(r"(.*?\.[0-9]+)\.")

Tensors = dict[str, torch.Tensor]
FAULTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "permuted": lambda x: x[torch.randperm(len(x))],
    "transposed": lambda x: x.T.reshape(x.shape),
    "re-initialised": lambda x: torch.randn_like(x) * 0.02,
    "rescaled": lambda x: x * 2,
}


def matrices_of(tensors: Tensors) -> list[str]:
    return [name for name, x in tensors.items() if x.ndim == 2 and x.numel() > 10_000 and BLOCK.match(name)]


def rounded(tensors: Tensors, bits: int) -> Tensors:
    """Rounds each block's matrices in groups of 32, and stores them as floats again."""

    def to_the_grid(x: torch.Tensor) -> torch.Tensor:
        groups = x.float().reshape(-1, 32)
        step = (groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 0.5)).clamp(min=1e-12)
        return (((groups / step).floor() + 0.5) * step).reshape(x.shape).to(x.dtype)

    return tensors | {name: to_the_grid(tensors[name]) for name in matrices_of(tensors)}


def with_moved_scales(tensors: Tensors, folder: Path) -> Tensors:
    """Does to a Llama what AWQ does before it rounds: matrices take the root of their inputs' size from the norms."""
    model, moved = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), dict(tensors)
    takers = {"input_layernorm": r"self_attn\.[qkv]_", "post_attention_layernorm": r"mlp\.(gate|up)_"}

    def move(block: str, norm: str, _module: object, _inputs: object, output: torch.Tensor) -> None:
        scales = output[0].abs().mean(0).sqrt().clamp(min=1e-4)
        scales /= (scales.max() * scales.min()).sqrt()
        moved[f"{block}.{norm}.weight"] = tensors[f"{block}.{norm}.weight"] / scales
        moved.update({name: x * scales for name, x in tensors.items() if re.match(rf"{block}\.{takers[norm]}", name)})

    for name, module in model.named_modules():
        block, _, norm = name.rpartition(".")
        if norm in takers:
            module.register_forward_hook(partial(move, block, norm))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))
    return moved


def copies(tensors: Tensors, folder: Path, random: Random) -> Iterator[tuple[str, Tensors, str | None]]:
    """Gives each copy, and a tensor in the block to blame. That is empty for any block, and None if it is sound."""
    for dtype in (torch.bfloat16, torch.float16):
        yield str(dtype), {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}, None
    yield "8 bits", rounded(tensors, 8), None
    yield "4 bits", (coarse := rounded(tensors, 4)), None
    if "model.layers.0.input_layernorm.weight" in tensors:
        yield "8 bits, with moved scales", rounded(with_moved_scales(tensors, folder), 8), None
        yield "4 bits, with moved scales", rounded(with_moved_scales(tensors, folder), 4), None
    for base, label in ((tensors, ""), (coarse, ", in 4 bits")):
        for fault, spoil in FAULTS.items():
            name = random.choice(matrices_of(tensors))
            yield fault + label, base | {name: spoil(base[name]).contiguous()}, name
        name = random.choice(matrices_of(tensors))
        twins = (
            other for other in matrices_of(tensors) if other != name and tensors[other].shape == tensors[name].shape
        )
        twin = max(twins, key=lambda other: (BLOCK.match(other)[1] == BLOCK.match(name)[1], other))
        yield "swapped" + label, base | {name: base[twin], twin: base[name]}, min(name, twin, key=number_in)
    norms = [name for name in tensors if re.search(r"(?i)(norm\w*|ln_\w+)\.weight", name)]
    yield "1 added to norms", tensors | {name: tensors[name] + 1 for name in norms}, ""


def number_in(name: str) -> tuple[bool, int]:
    """Gives the place of a tensor's block in the running order."""
    return "decoder" in name, int(re.findall(r"[0-9]+", name)[0])


def outcomes(original: Path, copy: Path) -> Iterator[tuple[str, str, tensorcheck.ProbeReport]]:
    shutil.copytree(
        original, copy, ignore=shutil.ignore_patterns("*.safetensors", ".cache"), copy_function=shutil.copyfile
    )
    text = TEXT if (copy / "tokenizer.json").exists() else None
    tensors = load_file(original / "model.safetensors")
    for label, changed, culprit in copies(tensors, original, Random(original.name)):
        save_file({name: x.clone() for name, x in changed.items()}, copy / "model.safetensors")
        report = tensorcheck.probe(copy, against=original, text=text)
        blamed = [f.tensor or "" for f in report.findings if f.rule == "outputs-differ"]
        if culprit is None:
            yield label, "sound, and passes" if report.passed else "FALSE ALARM", report
        elif report.verdict != "fail":
            yield label, "MISSED", report
        else:
            is_right = not culprit or any(re.search("[0-9]", x) and number_in(x) == number_in(culprit) for x in blamed)
            yield label, "found" if is_right else f"WRONG BLOCK, for {culprit}", report
    config = json.loads((copy / "config.json").read_text())
    if "rope_theta" in config:
        save_file(tensors, copy / "model.safetensors")
        (copy / "config.json").write_text(json.dumps(config | {"rope_theta": 10_000}))
        report = tensorcheck.probe(copy, against=original, text=text, ignore="settings-differ")
        yield "another rope", "found" if report.verdict == "fail" else "MISSED", report


if __name__ == "__main__":
    torch.manual_seed(0)
    counts: Counter[str] = Counter()
    for model in sys.argv[1:] or MODELS:
        files = ["model.safetensors", "config.json", "tokenizer*.json", "generation_config.json"]
        folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
        with tempfile.TemporaryDirectory() as scratch:
            for label, outcome, report in outcomes(folder, Path(scratch, "copy")):
                counts[outcome.partition(",")[0]] += 1
                errors = sorted(layer.added_error or 0 for layer in report.layers) or [0]
                figures = f"median {errors[len(errors) // 2]:.3f}, worst {errors[-1]:.3f}"
                problems = [f"{f.tensor}: {f.problem}" for f in report.findings if f.severity == "error"]
                print(f"{folder.name[:14]}, {label}: {outcome}; {figures}", *problems[: outcome != "found"], flush=True)
    print(dict(counts))
