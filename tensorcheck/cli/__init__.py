"""The `tensorcheck` command. Each command parses its arguments, calls a workflow, renders, and returns its status."""

import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from types import FrameType
from typing import NoReturn, cast

import click

from tensorcheck import system
from tensorcheck.cli.output import INCOMPLETE, complain, say
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.version import __version__

GROUPS = {
    "Everyday commands": ("scan", "diff", "probe", "timeline", "show"),
    "To protect and mend": ("seal", "repair"),
    "Others": ("kl", "norm", "unscale", "rules", "devices"),
}
COMMANDS = [name for names in GROUPS.values() for name in names]


class _Commands(Mapping[str, click.Command]):
    """The commands by name. Each is imported only when it is run, or listed."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in COMMANDS:
            raise KeyError(name)
        return cast(click.Command, getattr(import_module(f"tensorcheck.cli.{name}"), name))

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _Group(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(80)) for name in names])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Shows the help if no command is given. click 8.1 would then exit with status 0, which means a pass."""
        if not args and not ctx.resilient_parsing:
            click.echo(ctx.get_help(), err=True)
            ctx.exit(INCOMPLETE)
        return super().parse_args(ctx, args)


@click.group(
    cls=_Group, commands=_Commands(), context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, message="tensorcheck %(version)s")
def cli() -> None:
    """Check model checkpoints: read every value, and say what is wrong and where.

    Start with `tensorcheck scan PATH`. Each command's --help has examples.
    """


def main() -> NoReturn:
    """Runs the command line until it ends or a signal stops it, and ends the process."""
    system.prepare_streams()
    received = [signal.SIGINT.value]

    def stop(number: int, _: FrameType | None) -> NoReturn:
        received.append(number)
        raise KeyboardInterrupt  # unwinding removes any half-written output

    for number in system.stop_signals():
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = 128 + received[-1]
    # Leaving directly skips waiting for busy threads and tearing down LLVM. All output has been flushed.
    os._exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status. Signals, and ending the process, are left to the caller."""
    try:
        return int(cli.main(arguments, prog_name="tensorcheck", standalone_mode=False) or 0)
    except click.Abort as abort:  # what click makes of an interrupt, and of any EOFError
        if not isinstance(abort.__cause__, EOFError):
            raise KeyboardInterrupt from None
        complain(f"something that it needs ends too soon: {abort.__cause__}")
    except click.ClickException as error:
        error.show()
    except ReadError as error:
        complain(f"{error.path}: {error}" if error.path else str(error))
    except TensorcheckError as error:
        complain(str(error))
    except MemoryError:
        complain("out of memory")
    except Exception:  # a bug: Python's own status, 1, would claim that a checkpoint is bad
        import traceback

        say(traceback.format_exc())
    return INCOMPLETE
