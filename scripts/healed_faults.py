"""Plants seeded faults in sealed copies of real models, and counts those that `repair --from` heals bit for bit."""

import argparse
import filecmp
import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from scripts import faults
from scripts.sealed_faults import KINDS, Damage, damaged, sealed_copy
from tensorcheck import cli

MODELS = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"  # small, since each repair is a whole copy


@dataclass(frozen=True)
class Outcome:
    kind: str
    is_healed: bool
    is_frugal: bool  # it took the blocks that had changed, and no others
    detail: str


def are_equal(a: Path, b: Path) -> bool:
    names = sorted(os.listdir(a))
    filecmp.clear_cache()
    return names == sorted(os.listdir(b)) and filecmp.cmpfiles(a, b, names, shallow=False)[0] == names


def damaged_bytes(damage: Damage, seal: Path) -> int:
    """Gives the size of the sealed blocks that hold a changed byte, or lack one."""
    (block,) = (f["block_bytes"] for f in json.loads(seal.read_text())["files"] if f["name"] == damage.path.name)
    before, after = damage.sizes[0], damage.sizes[1] or 0
    lacking = range(after // block, -(-before // block)) if after < before else ()
    return sum(min(block, before - number * block) for number in {*np.unique(damage.places // block), *lacking})


def trial(folder: Path, source: Path, damage: Damage) -> Outcome:
    out, report = folder.with_name("out"), folder.with_name("report.json")
    shutil.rmtree(out, ignore_errors=True)  # the last copy, which even --force keeps if it has a file that was removed
    arguments = "repair", folder, out, "--from", source, "--no-config", "-q", "-o", report
    if status := cli.run(list(map(str, arguments))):
        return Outcome(damage.kind, False, False, f"the exit status was {status}")
    changes = json.loads(report.read_text())["changes"]
    taken = sum(change["count"] for change in changes if change["action"] == "restored")
    needed = damaged_bytes(damage, source / "tensorcheck.seal")
    return Outcome(damage.kind, are_equal(out, source), taken == needed, f"{needed:,} bytes were needed: {changes}")


def study(models: Sequence[Path], count: int, seed: int) -> Iterator[Outcome]:
    """The kinds take turns, and the faults are dealt evenly among the models."""
    random, kinds = Random(seed), (KINDS[number % len(KINDS)] for number in range(count))
    for number, model in enumerate(models):
        with sealed_copy(model) as folder:
            source = shutil.copytree(folder, folder.with_name("source"))
            for _ in range(number, count, len(models)):
                with damaged(folder, next(kinds), random) as damage:
                    yield trial(folder, source, damage)


def table(outcomes: Sequence[Outcome]) -> str:
    lines = ["| Fault | Planted | Healed | With only the damaged blocks |", "|---|--:|--:|--:|"]
    for kind in *KINDS, "All":
        rows = [outcome for outcome in outcomes if kind in (outcome.kind, "All")]
        healed, frugal = sum(row.is_healed for row in rows), sum(row.is_frugal for row in rows)
        lines.append(f"| {kind} | {len(rows):,} | {healed:,} | {frugal:,} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="safetensors files; by default, two from Hugging Face")
    parser.add_argument("--count", type=int, default=1000, help="how many faults in all")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    outcomes = list(study(options.models or [faults.fetch(name) for name in MODELS], options.count, options.seed))
    print(table(outcomes))
    for outcome in (missed := [outcome for outcome in outcomes if not (outcome.is_healed and outcome.is_frugal)]):
        print(f"\n{outcome.kind}: {outcome.detail}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
