"""Plants seeded faults in copies of real models, one at a time, and counts those that a scan catches."""

import argparse
import json
import math
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

import tensorcheck

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "distilbert/distilbert-base-uncased",
    "timm/resnet18.a1_in1k",
)
NAN, INF, FLIP, CUT, ZEROS = "NaN", "Inf", "Top exponent bit flipped", "Truncation", "Zeroed range"
TEXT, FILL, SHIFT, LABEL = "Text in place of values", "Filled with one byte", "Shifted by a byte", "Wrong dtype label"
KINDS = NAN, INF, FLIP, CUT, ZEROS, TEXT, FILL, SHIFT, LABEL
LOG = b"step 1200 | loss 2.4312 | lr 3.0e-04 | saving checkpoint\n"
LABELS = {"F16": "BF16", "BF16": "F16", "F32": "I32", "F64": "I64"}
LONG, SHORT = f"{ZEROS}, 64 KiB or more", f"{ZEROS}, under 64 KiB"
FAILS, STRICT, MISSED = VERDICTS = "Fails", "Fails only with `--strict`", "Missed"
SHORTEST, THRESHOLD, LONGEST = 512, 64 << 10, 16_000_000
FLOATS = {"F16": ("<e", 2), "BF16": ("<f", 2), "F32": ("<f", 4), "F64": ("<d", 8)}  # BF16 is the top half of an F32


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: list[int]
    span: range  # of the file's bytes


@dataclass(frozen=True)
class Fault:
    kind: str
    span: range
    data: bytes  # what takes the span's place; if it has another length, the file ends with it
    detail: str = ""


@dataclass(frozen=True)
class Outcome:
    kind: str
    verdict: str
    located: bool
    detail: str


def read(path: Path, span: range) -> bytes:
    with path.open("rb") as file:
        file.seek(span.start)
        return file.read(len(span))


def tensors_of(path: Path) -> list[Tensor]:
    base = 8 + int.from_bytes(read(path, range(8)), "little")
    header = json.loads(read(path, range(8, base)))
    header.pop("__metadata__", None)
    rows = [Tensor(k, v["dtype"], v["shape"], range(*(base + n for n in v["data_offsets"]))) for k, v in header.items()]
    return sorted(rows, key=lambda tensor: tensor.span.start)


def draw(kind: str, path: Path, tensors: Sequence[Tensor], random: Random) -> Fault:
    size = path.stat().st_size
    if kind == CUT:
        return Fault(CUT, range(random.randrange(size), size), b"")
    while kind == ZEROS:
        length = min(size, round(SHORTEST * (min(LONGEST, size) / SHORTEST) ** random.random()))
        span = range(start := random.randint(0, size - length), start + length)
        if any(read(path, span)):  # zeros over zeros are no fault
            return Fault(LONG if length >= THRESHOLD else SHORT, span, bytes(length))
    floats = [tensor for tensor in tensors if tensor.dtype in FLOATS]
    (tensor,) = random.choices(floats, [math.prod(tensor.shape) for tensor in floats])
    code, width = FLOATS[tensor.dtype]
    if kind == LABEL:
        return relabelled(path, tensor, tensors[0].span.start)
    span = range(start := random.choice(tensor.span[::width]), start + width)
    if kind in (TEXT, FILL, SHIFT):
        least = THRESHOLD if kind == FILL else SHORTEST
        length = min(round(least * (LONGEST / 16 / least) ** random.random()), size - tensors[0].span.start - 1)
        span = range(start := min(start, size - length - 1), start + length)
        if kind == SHIFT:  # as when a resumed copy loses a byte
            return Fault(kind, span, read(path, range(span.start + 1, span.stop + 1)))
        pattern = LOG if kind == TEXT else bytes([random.randrange(1, 256)])
        return Fault(kind, span, (pattern * (length // len(pattern) + 1))[:length], f", with {pattern[:4]!r}")
    old = read(path, span).rjust(struct.calcsize(code), b"\0")
    if kind == FLIP:
        new = old[:-1] + bytes([old[-1] ^ 0x40])  # the bit below the sign
    else:
        new = struct.pack(code, math.nan if kind == NAN else random.choice([math.inf, -math.inf]))
    return Fault(kind, span, new[-width:], f", {struct.unpack(code, old)[0]:g} became {struct.unpack(code, new)[0]:g}")


def relabelled(path: Path, tensor: Tensor, data_start: int) -> Fault:
    """F16 becomes BF16 and the reverse, and wider floats become integers. The header keeps its length."""
    header = json.loads(read(path, span := range(8, data_start)))
    header[tensor.name]["dtype"] = LABELS[tensor.dtype]
    header.pop("__metadata__", None)  # which makes room
    text = json.dumps(header, separators=(",", ":")).encode().ljust(len(span))
    assert len(text) == len(span)
    return Fault(LABEL, span, text, tensor.name)


@contextmanager
def planted(path: Path, fault: Fault) -> Iterator[None]:
    def write(data: bytes) -> None:
        with path.open("r+b") as file:
            file.seek(fault.span.start)
            file.write(data)
            if len(fault.data) != len(fault.span):
                file.truncate()

    original = read(path, fault.span)
    try:
        write(fault.data)
        yield
    finally:
        write(original)


def points_at(finding: tensorcheck.Finding, fault: Fault, hit: Sequence[Tensor]) -> bool:
    """Whether it names the first tensor that is cut off, or else a value that holds a planted byte."""
    if fault.kind == CUT:
        return finding.rule == "truncated" and hit[0].name in finding.message
    if fault.kind == LABEL:
        return finding.tensor == fault.detail
    tensor = next((tensor for tensor in hit if tensor.name == finding.tensor), None)
    if tensor is None or finding.index is None:
        return False
    width = len(tensor.span) / math.prod(tensor.shape)
    start = tensor.span.start + width * int(np.ravel_multi_index(finding.index, tensor.shape))
    return fault.span.start - width < start < fault.span.stop


def trial(path: Path, tensors: Sequence[Tensor], fault: Fault) -> Outcome:
    with planted(path, fault):
        report = tensorcheck.scan(path)
        if report.verdict == "incomplete":
            raise SystemExit(f"{path} was not scanned in full: {report.not_checked}")
        is_warned = any(finding.severity == "warning" for finding in report.findings)
        verdict = FAILS if not report.passed else STRICT if is_warned else MISSED
    hit = [t for t in tensors if max(t.span.start, fault.span.start) < min(t.span.stop, fault.span.stop)]
    located = any(points_at(finding, fault, hit) for finding in report.findings if finding.severity != "note")
    place = f"{len(fault.span):,} bytes at {fault.span.start:,} of {path.name} ({', '.join(t.name for t in hit)})"
    said = ", ".join(f"{finding.severity} {finding.rule}" for finding in report.findings) or "no finding"
    what = f"{fault.detail} of {path.name}" if fault.kind == LABEL else place + fault.detail
    return Outcome(fault.kind, verdict, located, f"{what}: {said}")


def require_clean(path: Path) -> None:
    if (report := tensorcheck.scan(path)).findings or not report.passed:
        raise SystemExit(f"{path.name} is not clean: {report.findings or report.not_checked}")


def study(models: Sequence[Path], each: int, seed: int) -> Iterator[Outcome]:
    """`each` faults of each kind, dealt evenly among the models."""
    random = Random(seed)
    for number, model in enumerate(models):
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copyfile(model, Path(folder, f"model{number + 1}.safetensors"))
            require_clean(copy)
            tensors = tensors_of(copy)
            for kind in KINDS * len(range(number, each, len(models))):
                yield trial(copy, tensors, draw(kind, copy, tensors, random))
            require_clean(copy)


def table(outcomes: Sequence[Outcome]) -> str:
    lines = [f"| Fault | Planted | {' | '.join(VERDICTS)} | Right place |", "|---" + "|--:" * 5 + "|"]
    for kind in NAN, INF, FLIP, CUT, LONG, SHORT, TEXT, FILL, SHIFT, LABEL:
        if rows := [outcome for outcome in outcomes if outcome.kind == kind]:
            fails, strict, missed = (sum(row.verdict == verdict for row in rows) for verdict in VERDICTS)
            place = f"{sum(row.located for row in rows)} of {fails + strict}"
            share = fails / len(rows)
            lines.append(f"| {kind} | {len(rows)} | {fails} ({share:.1%}) | {strict} | {missed} | {place} |")
    return "\n".join(lines)


def fetch(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "model.safetensors"))


def in_f16(path: Path, folder: str) -> Path:
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {name: x.to(torch.float16) if x.is_floating_point() else x for name, x in load_file(path).items()}
    save_file(tensors, copy := Path(tempfile.mkdtemp(dir=folder), path.name), {"format": "pt"})
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="safetensors files; by default, five from Hugging Face")
    parser.add_argument("--each", type=int, default=200, help="how many faults of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--f16", action="store_true", help="cast the models to F16 first")
    options = parser.parse_args()
    models = options.models or [fetch(name) for name in MODELS]
    with tempfile.TemporaryDirectory() as folder:
        models = [in_f16(model, folder) for model in models] if options.f16 else models
        outcomes = list(study(models, options.each, options.seed))
    print(table(outcomes), end="\n\n")
    for outcome in sorted(outcomes, key=lambda outcome: outcome.kind):
        if (outcome.verdict == MISSED or not outcome.located) and (outcome.kind, outcome.verdict) != (SHORT, MISSED):
            print(f"- {outcome.verdict}. {outcome.kind}: {outcome.detail}")


if __name__ == "__main__":
    main()
