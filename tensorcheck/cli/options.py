"""The options that commands share, and the layout of their `--help`."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import click

from tensorcheck import devices
from tensorcheck.cli.lists import with_globs
from tensorcheck.devices.npu import MODES
from tensorcheck.paths import as_typed
from tensorcheck.storage.files import same_file

Decorator = Callable[[Any], Any]

STANDARD_OUTPUT = 1
NPU_OPTIONS = "npu_mode", "trace"


class _Command(click.Command):
    """Lists examples before the options, and the options of the NPU apart."""

    def __init__(self, *arguments: Any, examples: Sequence[tuple[str, str]], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.examples = examples

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for arguments, purpose in self.examples:
                formatter.write(f"  # {purpose}\n  tensorcheck {arguments}\n")
        options = [option for option in self.get_params(context) if isinstance(option, click.Option)]
        for title, is_of_the_npu in ("Options", False), ("Options of the imitated AI chip (--device npu)", True):
            chosen = (option for option in options if (option.name in NPU_OPTIONS) == is_of_the_npu)
            if records := list(filter(None, (option.get_help_record(context) for option in chosen))):
                with formatter.section(title):
                    formatter.write_dl(records)


def command(examples: Sequence[tuple[str, str]], **settings: Any) -> Callable[[Callable[..., Any]], click.Command]:
    """Makes a command. `examples` are pairs of what follows `tensorcheck` and what it does."""
    return click.command(cls=_Command, examples=examples, **settings)


class _Path(click.Path):
    """A path that the shell can complete, and that click does not check, since the job says what is wrong with it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return as_typed(value)


PATH = _Path()


def complete_rule(_context: object, _parameter: object, start: str) -> list[str]:
    from tensorcheck.rules.catalog import RULES  # which only the shell's completion needs

    return [name for name in RULES if name.startswith(start)]


def together(*options: Decorator) -> Decorator:
    """Adds several options, in the order in which `--help` lists them."""
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


paths = click.argument(
    "paths", metavar="PATH...", type=PATH, nargs=-1, required=True, callback=lambda _, __, given: with_globs(given)
)
ignore = click.option(
    "--ignore",
    metavar="RULE[:GLOB]",
    multiple=True,
    shell_complete=complete_rule,
    help="Suppress a rule, or only for the tensors that match. Repeatable.",
)
strict = click.option("--strict/--no-strict", default=None, help="Fail on warnings too.")
config = click.option(
    "--config",
    metavar="FILE",
    type=PATH,
    help="The policy. Default: tensorcheck.toml or pyproject.toml, in the working directory or above it.",
)
no_config = click.option("--no-config", is_flag=True, help="Look for no policy.")
policy = together(strict, ignore, config, no_config)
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
    help="Where to compute. The default, auto, is the CPU, which is the quickest for files. npu "
    "imitates an AI chip on the CPU, to show how such chips report an overflow.",
)
npu_mode = click.option(
    "--npu-mode",
    type=click.Choice(MODES, case_sensitive=False),
    help="What the chip makes of an overflow. Default: inf-nan. With saturate, Inf becomes the largest value and "
    "NaN becomes 0.",
)
trace = click.option(
    "--trace", metavar="FILE", type=PATH, help="Save a list of its operations for Perfetto, or show it if FILE is -."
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


def in_full(name: str, meaning: str) -> Decorator:
    return click.option(name, "in_full", is_flag=True, help=meaning)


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


def checked_by(check: Callable[[float], float]) -> Callable[[object, object, float], float]:
    """Makes an option's callback of a function that raises ValueError."""

    def callback(_context: object, _option: object, value: float) -> float:
        try:
            return check(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback
