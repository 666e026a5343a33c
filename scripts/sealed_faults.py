"""Plants seeded faults in sealed copies of real models, one at a time, and counts those that are found and placed."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

import tensorcheck
from scripts import faults
from scripts.faults import Fault, Tensor, read

BIT, HEADER, WHOLE, SWAP = "Any bit flipped", "A bit of the header", "Shifted by whole values", "Two ranges swapped"
MISPLACED, APPENDED, DROPPED = "A range from elsewhere", "Bytes appended", "Bytes dropped or repeated"
DOCUMENT, GONE = "A bit of the tokenizer", "A file removed"
KINDS = *faults.KINDS, BIT, HEADER, WHOLE, SWAP, MISPLACED, APPENDED, DROPPED, DOCUMENT, GONE
WEIGHTS, TOKENIZER = "model.safetensors", "merges.txt"
LONGEST = 4_000_000


@dataclass(frozen=True)
class Damage:
    """What has changed, as a comparison of the bytes shows it."""

    kind: str
    path: Path
    places: np.ndarray  # the offsets of the bytes that differ, among those that both versions have
    sizes: tuple[int, int | None]  # before and after
    tensors: Sequence[Tensor]  # that the file held


@dataclass(frozen=True)
class Outcome:
    kind: str
    is_found: bool
    is_placed: bool
    detail: str


def draw(kind: str, path: Path, tensors: Sequence[Tensor], random: Random) -> Fault:
    if kind in faults.KINDS:
        return faults.draw(kind, path, tensors, random)
    size = path.stat().st_size
    if kind in (BIT, HEADER, DOCUMENT):
        span = range(start := random.randrange(tensors[0].span.start if kind == HEADER else size), start + 1)
        return Fault(kind, span, bytes([read(path, span)[0] ^ 1 << random.randrange(8)]))
    length = round(16 * (min(LONGEST, size // 2) / 16) ** random.random()) // 16 * 16
    if kind == APPENDED:
        return Fault(kind, range(size, size), random.randbytes(length))
    if kind == DROPPED:  # as when a download resumes at the wrong place
        return Fault(kind, range(size - length, size), read(path, range(size - length + random.choice([-8, 8]), size)))
    start, elsewhere = (random.randrange(0, size - length - 8, 8) for _ in range(2))
    span, half = range(start, start + length), length // 2
    if kind == SWAP:
        return Fault(kind, span, read(path, span[half:]) + read(path, span[:half]))
    source = start + 8 if kind == WHOLE else elsewhere
    return Fault(kind, span, read(path, range(source, source + length)))


@contextmanager
def damaged(folder: Path, kind: str, random: Random) -> Iterator[Damage]:
    """Plants one fault in a folder that `sealed_copy` made, and takes it out again."""
    path = folder / (
        TOKENIZER if kind == DOCUMENT else random.choice([TOKENIZER, WEIGHTS]) if kind == GONE else WEIGHTS
    )
    size, tensors = path.stat().st_size, faults.tensors_of(path) if path.name == WEIGHTS else []
    if kind == GONE:
        aside = path.rename(folder.with_name("aside"))
        try:
            yield Damage(kind, path, np.arange(0), (size, None), tensors)
        finally:
            aside.rename(path)
        return
    while (old := read(path, (fault := draw(kind, path, tensors, random)).span)) == fault.data:
        pass
    before, after = (np.frombuffer(data, np.uint8, min(len(old), len(fault.data))) for data in (old, fault.data))
    with faults.planted(path, fault):
        places = fault.span.start + np.flatnonzero(before != after)
        yield Damage(kind, path, places, (size, path.stat().st_size), tensors)


def named_bytes(finding: tensorcheck.Finding) -> list[range]:
    pairs = re.findall(r"(\d+) to (\d+)", finding.problem.replace(",", ""))
    return [range(int(first), int(last) + 1) for first, last in pairs]


def is_placed(report: tensorcheck.ScanReport, damage: Damage) -> bool:
    """Whether the findings name the file alone, its sizes if they differ, and the bytes and tensors that changed.

    Bytes count as named if the first that changed is, and if each named range holds a change.
    """
    findings = [finding for finding in report.findings if finding.rule == "checksum-mismatch"]
    (before, after), places = damage.sizes, damage.places

    def changes(span: range) -> bool:
        return bool(np.searchsorted(places, span.start) < np.searchsorted(places, span.stop))

    if {finding.path for finding in findings} != {str(damage.path)}:
        return False
    if after != before:
        words = f"sealed with {before:,}", "is gone" if after is None else f"has {after:,} byte"
        return any(all(word in finding.problem for word in words) for finding in findings)
    spans = [span for finding in findings for span in named_bytes(finding)]
    is_header_sound = not damage.tensors or places[0] >= damage.tensors[0].span.start
    hit = {tensor.name for tensor in damage.tensors if is_header_sound and changes(tensor.span)}
    has_the_first = any(int(places[0]) in span for span in spans)
    return has_the_first and all(map(changes, spans)) and hit <= {finding.tensor for finding in findings}


@contextmanager
def sealed_copy(model: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "model")).mkdir()
        shutil.copyfile(model, folder / WEIGHTS)
        (folder / TOKENIZER).write_text("".join(f"a{number} b{number}\n" for number in range(5000)))
        subprocess.run([sys.executable, "-m", "tensorcheck", "seal", "-q", "--no-config", folder], check=True)
        yield folder
        faults.require_clean(folder)


def study(models: Sequence[Path], count: int, seed: int) -> Iterator[Outcome]:
    """The kinds take turns, and the faults are dealt evenly among the models."""
    random, kinds = Random(seed), (KINDS[number % len(KINDS)] for number in range(count))
    for number, model in enumerate(models):
        with sealed_copy(model) as folder:
            for _ in range(number, count, len(models)):
                with damaged(folder, next(kinds), random) as damage:
                    report = tensorcheck.scan(folder)
                is_found = not report.passed and any(f.rule == "checksum-mismatch" for f in report.findings)
                detail = f"{len(damage.places):,} bytes from {damage.places[:1]} of {damage.path.name}:\n{report}"
                yield Outcome(damage.kind, is_found, is_placed(report, damage), detail)


def table(outcomes: Sequence[Outcome]) -> str:
    lines = ["| Fault | Planted | Found | Placed |", "|---|--:|--:|--:|"]
    for kind in *KINDS, "All":
        rows = [outcome for outcome in outcomes if kind in (outcome.kind, "All")]
        found, placed = sum(row.is_found for row in rows), sum(row.is_placed for row in rows)
        lines.append(f"| {kind} | {len(rows):,} | {found:,} | {placed:,} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="safetensors files; by default, five from Hugging Face")
    parser.add_argument("--count", type=int, default=1000, help="how many faults in all")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    outcomes = list(
        study(options.models or [faults.fetch(name) for name in faults.MODELS], options.count, options.seed)
    )
    print(table(outcomes))
    for outcome in (missed := [outcome for outcome in outcomes if not (outcome.is_found and outcome.is_placed)]):
        print(f"\n{outcome.kind}, {outcome.detail}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
