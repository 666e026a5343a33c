"""What a save records of its training: its step, and the log in a `trainer_state.json`."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tensorcheck.formats.documents import parse_json
from tensorcheck.records.documents import Logged

# In a file's metadata, the surest first. The `ss_` keys are kohya's, and `num_updates` is fairseq's.
STEP_KEYS = "global_step", "global_steps", "ss_steps", "num_updates", "iteration", "iter_num", "step", "iter"
EPOCH_KEYS = "epoch", "ss_epoch"
_WHOLE = re.compile(r"([0-9]{1,18})(\.0*)?")


class Recorded(NamedTuple):
    """When a save says that it was made."""

    step: int
    epoch: int | None = None


class TrainerState(NamedTuple):
    recorded: Recorded | None
    log: list[Logged]  # in the order of its steps
    unusable: int  # entries whose step or loss is not a number
    rows: list[dict[str, Any]]  # all entries as they were written, with those of evaluations


def recorded_in(metadata: Mapping[str, str]) -> Recorded | None:
    step = _first_whole_number(metadata, STEP_KEYS)
    return None if step is None else Recorded(step, _first_whole_number(metadata, EPOCH_KEYS))


def _first_whole_number(metadata: Mapping[str, str], keys: tuple[str, ...]) -> int | None:
    matches = (_WHOLE.fullmatch(metadata.get(key, "")) for key in keys)
    return next((int(match[1]) for match in matches if match), None)


def parse_trainer_state(data: bytes | bytearray) -> TrainerState:
    """Gives the step and the entries that have a loss, which evaluations lack. Raises ValueError with a phrase."""
    state = parse_json(data, is_a_config=False)
    step, history = state.get("global_step"), state.get("log_history") or []
    if step is not None and step_in(step) is None:
        raise ValueError("has a global_step that is not a whole number")
    if not isinstance(history, list):
        raise ValueError("has a log_history that is not a list")
    entries = [_entry(entry) for entry in history if not isinstance(entry, dict) or "loss" in entry]
    log = {entry.step: entry for entry in entries if entry}
    recorded = None if step is None else Recorded(int(step))
    rows = [entry for entry in history if isinstance(entry, dict)]
    return TrainerState(recorded, sorted(log.values()), entries.count(None), rows)


def _entry(entry: Any) -> Logged | None:
    """Reads an entry of the log. A writer of strict JSON puts null in place of a NaN."""
    if not isinstance(entry, dict):
        return None
    step, loss = step_in(entry.get("step")), math.nan if entry["loss"] is None else number_in(entry["loss"])
    if step is None or loss is None:
        return None
    return Logged(step, loss, number_in(entry.get("grad_norm")), number_in(entry.get("learning_rate")))


def step_in(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value < 1e18 and value == int(value) else None


def number_in(value: Any) -> float | None:
    """Reads a number, which some loggers write as a string."""
    with suppress(ValueError, OverflowError):
        return float(value) if type(value) in (float, int, str) else None
    return None
