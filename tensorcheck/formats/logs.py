"""The series of numbers that a run has logged as rows: in CSV, in JSON Lines, or in a `trainer_state.json`."""

import csv
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from tensorcheck.formats import limits
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.trainer_state import STEP_KEYS, number_in, parse_trainer_state, step_in

START_BYTES = 1 << 20  # in which a log has shown a loss, so that a dataset is not read
STEP_NAMES = *STEP_KEYS, "steps", "iterations", "train_step"
EPOCH_NAMES = "epoch", "epochs"
SPLIT_NAMES = "split", "mode", "phase", "stage"
VALIDATION = frozenset(("val", "valid", "validation", "eval", "evaluation", "test", "dev"))

NO_KEY = "\0"  # for a column that is absent, since pandas gives its index an empty name

Wants = Callable[[str], bool]  # by a series' name
Row = Mapping[str, Any]


class Point(NamedTuple):
    step: int | None
    epoch: int | None
    value: float


@dataclass
class LossLog:
    """What one file holds. The points of each series are in the order in which they were written."""

    series: defaultdict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))
    started: float = 0  # in seconds since 1970, if the file says
    damage: str | None = None  # for which the rest of it could not be read


@lru_cache(4096)
def words_of(name: str) -> tuple[str, ...]:
    """Splits `Train/totalLoss` into train, total and loss."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name))


def is_of_validation(name: str) -> bool:
    return not VALIDATION.isdisjoint(words_of(name))


def read_csv(part: FilePart, wants: Wants) -> LossLog:
    return _read(part, wants, _csv_rows)


def read_json_lines(part: FilePart, wants: Wants) -> LossLog:
    return _read(part, wants, _json_rows)


def read_trainer_state(part: FilePart, wants: Wants) -> LossLog:
    """Reads the log of a `trainer_state.json`. A damaged one gives none, and is reported with its save."""
    with suppress(ValueError):
        return _log_of(parse_trainer_state(_bytes(part)).rows, wants)
    return LossLog()


def _read(part: FilePart, wants: Wants, rows_of: Callable[[list[str]], Iterable[Row]]) -> LossLog:
    log = _log_of(rows_of(_text(part.part(0, START_BYTES)).splitlines()), wants)
    return _log_of(rows_of(_text(part).splitlines()), wants) if log.series and part.size > START_BYTES else log


def _bytes(part: FilePart) -> bytes | bytearray:
    if part.size > limits.MAX_LOG_BYTES:
        raise limits.beyond(limits.MAX_LOG_BYTES, "bytes in a log")
    return part.read(0, part.size)


def _text(part: FilePart) -> str:
    data = _bytes(part)
    return data.decode(json.detect_encoding(data), "replace")


def _csv_rows(lines: list[str]) -> Iterator[Row]:
    """Gives the whole rows, each under the last header before it, since a run that resumes may write another."""
    lines = [line for line in lines if line.strip() and not line.startswith("#")]
    delimiter, names = max(",;\t", key=lines[0].count) if lines else ",", list[str]()
    for line in lines:
        with suppress(csv.Error):
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
            if not names or (cells and not any(map(_is_a_figure, cells)) and len(cells) > 1):
                names = cells
            elif len(cells) == len(names):
                yield {name: cell.replace(",", ".") for name, cell in zip(names, cells, strict=True) if cell}


def _is_a_figure(cell: str) -> bool:
    return cell[:1].isdigit()


def _json_rows(lines: list[str]) -> Iterator[Row]:
    """Gives the lines that are JSON objects, and passes over other output and rows that were cut short."""
    for line in lines:
        with suppress(ValueError, RecursionError):
            if line.startswith("{"):  # an indented one is part of a larger document
                yield dict(_flattened(json.loads(line)))


def _flattened(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _log_of(rows: Iterable[Row], wants: Wants) -> LossLog:
    log = LossLog()
    for row in rows:
        step_key, epoch_key, split_key, names = _columns(tuple(row), wants)
        step, epoch = step_in(number_in(row.get(step_key))), number_in(row.get(epoch_key))
        whole_epoch = step_in(math.floor(epoch)) if epoch is not None and math.isfinite(epoch) else None
        if step is None and whole_epoch is None:
            continue
        split = str(row.get(split_key, ""))
        prefix = f"{split}/" if is_of_validation(split) else ""
        # Strict JSON has null for a NaN. But beside another loss that is a number, it was just not logged.
        has_a_loss = any(row[name] is not None for name in names if "loss" in name.lower())
        for name in names:
            value = math.nan if row[name] is None and not has_a_loss else number_in(row[name])
            if value is not None:
                log.series[prefix + name].append(Point(step, whole_epoch, value))
    return log


@lru_cache(256)
def _columns(keys: tuple[str, ...], wants: Wants) -> tuple[str, str, str, list[str]]:
    """Gives the keys of a row's step, epoch and split, and those of the wanted series."""
    by_name = {"_".join(words_of(key.rpartition("/")[2])): key for key in reversed(keys)}
    step, epoch, split = (
        next((by_name[name] for name in names if name in by_name), NO_KEY)
        for names in (STEP_NAMES, EPOCH_NAMES, SPLIT_NAMES)
    )
    return step, epoch, split, list(filter(wants, keys))
