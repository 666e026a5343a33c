"""The options that commands share."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import click

from tensorcheck import devices
from tensorcheck.storage.files import same_file
from tensorcheck.storage.urls import is_url, public
from tensorcheck.words import absolute

Decorator = Callable[[Any], Any]

FORMATS_BY_SUFFIX = {
    ".sarif.json": "sarif",
    ".json": "json",
    ".jsonl": "jsonl",
    ".html": "html",
    ".htm": "html",
    ".csv": "csv",
    ".xml": "junit",
    ".sarif": "sarif",
}
STANDARD_OUTPUT = 1
PATH = click.Path(readable=False)  # for the shell's completion; the job says what is wrong with a path

paths = click.argument("paths", metavar="PATH...", type=PATH, nargs=-1, required=True)
decoded = click.option("--decoded", is_flag=True, help="Take each quantised weight in place of its codes and scales.")
include = click.option("--include", metavar="GLOB", multiple=True, help="Only tensors whose names match. Repeatable.")
exclude = click.option("--exclude", metavar="GLOB", multiple=True, help="Skip tensors whose names match. Repeatable.")
skip_files = click.option(
    "--skip-files", metavar="GLOB", multiple=True, help="Leave out files whose names or paths match. Repeatable."
)
device = click.option(
    "--device",
    type=click.Choice(devices.NAMES, case_sensitive=False),
    default="auto",
    help="Where to compute. The default, auto, is the CPU, which is the quickest for files. npu is a model.",
)
threads = click.option("--threads", metavar="N", type=click.IntRange(1, 1024), help="Default: all usable cores.")
cache = click.option("--cache", metavar="DIR", type=PATH, help="Keep measurements here, and read only what changed.")
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Have the workers of this Dask cluster read the values."
)
output = click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=PATH,
    callback=lambda _context, _option, path: (
        None if path == "-" or (path and same_file(path, STANDARD_OUTPUT)) else path
    ),
    help="Write the report to a file, and still show the summary.",
)
quiet = click.option("-q", "--quiet", is_flag=True, help="Show problems and nothing else.")


def report_format(*formats: str) -> Decorator:
    return click.option(
        "--format",
        "report_format",
        type=click.Choice(formats, case_sensitive=False),
        help="Default: what the output file's name calls for, or else text.",
    )


def bound(name: str, meaning: str, *, may_be_inf: bool = False) -> Decorator:
    def check(_context: object, _option: object, value: float | None) -> float | None:
        if value is not None and not (0 <= value < math.inf or (may_be_inf and value == math.inf)):
            raise click.BadParameter(f"{value} is not a finite number from 0 up")
        return value

    return click.option(name, metavar="X", type=float, callback=check, help=meaning)


def _split_renames(_context: object, _option: object, values: Sequence[str]) -> list[tuple[str, str]]:
    if bad := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{bad[0]!r} is not OLD=NEW")
    return [value.partition("=")[::2] for value in values]


rename = click.option(
    "--rename",
    metavar="OLD=NEW",
    multiple=True,
    callback=_split_renames,
    help="Pair names as if those of the first side had NEW in place of OLD. Repeatable.",
)


def format_of(output: str | None) -> str | None:
    """The format that a file's name calls for."""
    return next((name for suffix, name in FORMATS_BY_SUFFIX.items() if (output or "").lower().endswith(suffix)), None)


def checked_by(check: Callable[[float], float]) -> Callable[[object, object, float], float]:
    def callback(_context: object, _option: object, value: float) -> float:
        try:
            return check(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def keep_apart(outputs: dict[str, str | None]) -> None:
    seen: dict[str, str] = {}
    for name, path in outputs.items():
        if path and is_url(path):
            raise click.UsageError(f"{name} must be a local path, and not {public(path)}")
        if path and same_file(path, STANDARD_OUTPUT) and not same_file(path, os.devnull):
            raise click.UsageError(f"{name} cannot be standard output, where the report goes")
        if path and (other := seen.setdefault(os.path.realpath(absolute(path)), name)) != name:
            raise click.UsageError(f"{other} and {name} name the same file")
