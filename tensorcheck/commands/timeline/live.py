"""A timeline of objects in memory, such as copies of a module's state."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from tensorcheck import devices
from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.live import load_live
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.judge import RunJudge
from tensorcheck.records.comparisons import TimelineReport
from tensorcheck.rules import roles


def timeline_of_objects(objects: Mapping[Any, Any], scanner: Scanner, choice: devices.Choice) -> TimelineReport:
    """Judges objects by their steps. It holds two at a time, so a mapping may load each when it is asked for."""
    if not objects:
        raise ValueError("the mapping holds no steps")
    for step in objects:
        if not isinstance(step, Integral) or int(step) < 0:
            raise TypeError(f"the keys must be steps, as in {{100: state, 200: later_state}}, and {step!r} is none")
    judge, before = RunJudge(scanner.policy), None
    for step in sorted(objects):
        live = _load(step, objects[step], scanner)
        if before and _addresses(live) and _addresses(live) == _addresses(before):
            raise ValueError(
                f"step {step} shares its tensors with the step before it; keep copy.deepcopy(model.state_dict()), "
                "since training changes them in place"
            )
        judge.readings.append(judge.reader.read_live(int(step), live, scanner.scan_arrays(live, choice)))
        before = live
    return judge.verdicts().report("memory", scanner, ())


def _load(step: int, target: Any, scanner: Scanner) -> Checkpoint:
    if isinstance(target, str | bytes | os.PathLike):
        raise TypeError(f"step {step} is a path; for saves in files, pass the folder that holds them")
    live = load_live(target, scanner.selection)
    if not live.tensors:
        raise ValueError(f"step {step} holds no arrays")
    return live


def _addresses(live: Checkpoint) -> set[int]:
    return {tensor.extents[0].offset for tensor in live.tensors.values() if tensor.count and roles.is_learned(tensor)}
