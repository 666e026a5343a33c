"""Results go to standard output or a file; progress and complaints go to standard error."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import click

from tensorcheck import system
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import Report
from tensorcheck.reports.findings import why_incomplete
from tensorcheck.storage.files import same_file
from tensorcheck.storage.outputs import partial_of, write_file, write_log
from tensorcheck.words import printable

PASSED, FAILED, INCOMPLETE = 0, 1, 2  # these never change, so each command's help spells out what they mean for it
EXIT_STATUS = {"pass": PASSED, "fail": FAILED, "incomplete": INCOMPLETE}

STANDARD_INPUT = 0
Writer = Callable[[Iterable[str]], None]


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(text, err=True)


def complain(problem: str) -> None:
    say(f"tensorcheck: {printable(problem)}")


def conclude(report: Report) -> int:
    """Says why the job was not done in full, if it was not, and gives the exit status."""
    for cause in why_incomplete(report):
        complain(cause)
    return EXIT_STATUS[report.verdict]


def show(lines: Iterable[str]) -> None:
    """Prints results. A reader that has gone away, as `head` does, changes nothing about the verdict."""
    encoding = getattr(sys.stdout, "encoding", "utf-8")
    try:
        for text in _batches(lines):
            printed = text.encode(encoding, "backslashreplace").decode(encoding)
            click.echo(printed, nl=False, color=False if os.environ.get("NO_COLOR") else None)
    except OSError as error:
        if not system.is_a_closed_pipe(error):
            raise TensorcheckError(f"cannot write to standard output: {system.explain(error)}") from None


@contextlib.contextmanager
def destination(path: str | None, is_log: bool = False) -> Iterator[Writer]:
    """Opens a report's file before the work, to refuse a bad `-o` at once. A log keeps what a stopped job wrote."""
    if path is None:
        yield show
        return
    for place in (path, partial_of(path)) if is_log else (path,):
        if reason := _against_a_report(place):
            raise TensorcheckError(f"will not write a report to {place}, which {reason}")
    if is_log:
        with write_log(path) as write:
            yield lambda lines: write("".join(_batches(lines)).encode())
    else:
        with write_file(path, may_go_unread=True) as file:
            yield lambda lines: file.writelines(click.unstyle(text).encode() for text in _batches(lines))


def _against_a_report(path: str) -> str | None:
    from tensorcheck.checkpoints import protected

    is_the_input = same_file(path, STANDARD_INPUT) and protected.start_of(path)
    return protected.against_a_report(path) or ("is this command's input" if is_the_input else None)


def append(path: str, lines: Iterable[str]) -> None:
    """Adds to a file that others write to as well."""
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.writelines(_batches(lines))
    except OSError as error:
        raise TensorcheckError(f"cannot write {path}: {system.explain(error)}") from None


def _batches(lines: Iterable[str]) -> Iterator[str]:
    remaining = iter(lines)
    while batch := list(islice(remaining, 1000)):
        yield "\n".join(batch) + "\n"
