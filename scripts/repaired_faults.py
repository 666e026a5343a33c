"""Plants seeded faults in real models that have no seal, and counts the repairs that pass although they are wrong."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

import tensorcheck
from scripts import faults, sealed_faults
from scripts.faults import Fault, Tensor, read
from tensorcheck import cli

MODELS = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"  # small, since each repair is a whole copy
REPEATED, INSERTED, LOST, ADDED = "A range repeated", "Bytes inserted", "A range lost", "Text or zeros appended"
IN_PLACE = sealed_faults.HEADER, sealed_faults.SWAP, sealed_faults.MISPLACED, sealed_faults.APPENDED
KINDS = *faults.KINDS, *IN_PLACE, REPEATED, INSERTED, LOST, ADDED
WAYS = "No option", "`--from` a copy", "`--from` an earlier save", "`--fill zero`"
EXACT, AS_ASKED, NO_PASS, WRONG = RESULTS = "The original", "Only the values that were asked for", "No pass", "Wrong"


@dataclass(frozen=True)
class Outcome:
    kind: str
    way: str
    result: str
    detail: str


def draw(kind: str, path: Path, tensors: Sequence[Tensor], random: Random) -> Fault:
    if kind not in (REPEATED, INSERTED, LOST, ADDED):
        return sealed_faults.draw(kind, path, tensors, random)
    size = path.stat().st_size
    length = round(min(4_000_000, size // 4) ** random.random())
    length = random.choice([length, 1 << length.bit_length()])
    at = size if kind == ADDED else random.randrange(length, size - length)
    foreign = [(faults.LOG * length)[:length], bytes(length), *([random.randbytes(length)] if kind == INSERTED else [])]
    extra = {REPEATED: read(path, range(at - length, at)), LOST: b""}.get(kind, random.choice(foreign))
    rest = read(path, range(at + length if kind == LOST else at, size))
    return Fault(kind, range(at, size), extra + rest, f"{length:,} bytes, such as {extra[:4]!r}")


def floats_of(path: Path, tensor: Tensor, mode: str = "r") -> np.ndarray:
    """Gives the bits of each value."""
    width = faults.FLOATS[tensor.dtype][1]
    return np.memmap(path, f"<u{width}", mode, tensor.span.start, len(tensor.span) // width)


def write_earlier_save(model: Path, path: Path, tensors: Sequence[Tensor]) -> None:
    """Changes the last bits of most values. Round numbers, as in masks, stay."""
    shutil.copyfile(model, path)
    random = np.random.default_rng(0)
    for tensor in (tensor for tensor in tensors if tensor.dtype in faults.FLOATS and tensor.span):
        bits = floats_of(path, tensor, "r+")
        bits ^= random.integers(0, 4, len(bits), bits.dtype) * (bits & 0x7F > 0)


def judge(out: Path, model: Path, tensors: Sequence[Tensor], earlier: Path | None, fills: bool) -> str:
    if out.read_bytes() == model.read_bytes():
        return EXACT
    if out.stat().st_size != model.stat().st_size or faults.tensors_of(out) != list(tensors):
        return WRONG
    for tensor in (tensor for tensor in tensors if read(out, tensor.span) != read(model, tensor.span)):
        if tensor.dtype not in faults.FLOATS or not (earlier or fills):
            return WRONG
        found, asked_for = floats_of(out, tensor), floats_of(earlier, tensor) if earlier else 0
        if not ((found == floats_of(model, tensor)) | (found == asked_for)).all():
            return WRONG
    return AS_ASKED


def study(models: Sequence[Path], each: int, seed: int) -> Iterator[Outcome]:
    """Each model gets so many faults of each kind. Those that its scan misses are left out."""
    random = Random(seed)
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            given, earlier, out = (Path(folder, f"{name}.safetensors") for name in ("given", "earlier", "out"))
            shutil.copyfile(model, given)
            write_earlier_save(model, earlier, tensors := faults.tensors_of(model))
            ways = dict(zip(WAYS, ([], ["--from", model], ["--from", earlier], ["--fill", "zero"]), strict=True))
            for kind in KINDS * each:
                with faults.planted(given, fault := draw(kind, given, tensors, random)):
                    for way, options in () if tensorcheck.scan(given).passed else ways.items():
                        result = NO_PASS
                        if repairs(given, out, *options):
                            result = judge(
                                out, model, tensors, earlier if earlier in options else None, "zero" in options
                            )
                        yield Outcome(kind, way, result, f"{model}: from byte {fault.span.start:,}; {fault.detail}")


def repairs(*arguments: object) -> bool:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        return not cli.run(["repair", *map(str, arguments), "--force", "--no-config"])


def table(outcomes: Sequence[Outcome]) -> str:
    counts = Counter((outcome.way, outcome.result) for outcome in outcomes)
    rows = (f"| {way} | {' | '.join(f'{counts[way, result]:,}' for result in RESULTS)} |" for way in WAYS)
    return "\n".join([f"| Repair | {' | '.join(RESULTS)} |", "|---|--:|--:|--:|--:|", *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="safetensors files; by default, two from Hugging Face")
    parser.add_argument("--each", type=int, default=10, help="how many faults of each kind in each model")
    parser.add_argument("--f16", action="store_true", help="cast the models to F16 first")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = options.models or [faults.fetch(name) for name in MODELS]
        models = [faults.in_f16(model, folder) for model in models] if options.f16 else models
        outcomes = list(study(models, options.each, options.seed))
    print(table(outcomes))
    for outcome in (wrong := [outcome for outcome in outcomes if outcome.result == WRONG]):
        print(f"\n{outcome.kind}, with {outcome.way}: {outcome.detail}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
