"""Results go to standard output or a file; progress and complaints go to standard error."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import click

from tensorcheck.checkpoints.names.saves import DESCRIPTIONS
from tensorcheck.checkpoints.names.seals import is_seal_name
from tensorcheck.checkpoints.names.shards import is_index_name
from tensorcheck.checkpoints.walk import is_among, is_checkpoint_name
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import Report
from tensorcheck.reports.findings import complaint
from tensorcheck.storage.files import is_binary
from tensorcheck.storage.outputs import write_atomically, write_gradually
from tensorcheck.words import printable

PASSED, FAILED, INCOMPLETE = 0, 1, 2
EXIT_STATUS = {"pass": PASSED, "fail": FAILED, "incomplete": INCOMPLETE}

Writer = Callable[[Iterable[str]], None]


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(text, err=True)


def complain(problem: str) -> None:
    say(f"tensorcheck: {printable(problem)}")


def conclude(report: Report) -> int:
    """Says why the job was not done in full, if it was not, and gives the exit status."""
    for item in report.not_checked:
        if item.blocking:
            complain(complaint(item))
    return EXIT_STATUS[report.verdict]


def show(lines: Iterable[str]) -> None:
    """A reader that has gone away, as `head` does, changes nothing about the verdict."""
    encoding = getattr(sys.stdout, "encoding", "utf-8")
    try:
        for text in _batches(lines):
            printed = text.encode(encoding, "backslashreplace").decode(encoding)
            click.echo(printed, nl=False, color=False if os.environ.get("NO_COLOR") else None)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise TensorcheckError(f"cannot write to standard output: {str(error.strerror).lower()}") from None


@contextlib.contextmanager
def destination(path: str | None, inputs: Iterable[str], is_log: bool = False) -> Iterator[Writer]:
    """Opened before the work, so that a bad `-o` is refused at once. A log keeps what an interrupted job wrote."""
    if path is None:
        yield show
        return
    names = os.path.basename(path), os.path.basename(os.path.realpath(path))
    if is_among(path, inputs) or any(is_checkpoint_name(name) or is_index_name(name) for name in names):
        raise TensorcheckError(f"will not write a report to {path}, which names a checkpoint")
    if os.path.exists(path) and names[0] in DESCRIPTIONS:
        raise TensorcheckError(f"will not write a report over {path}, which is a part of a checkpoint")
    if any(map(is_seal_name, names)):
        raise TensorcheckError(f"will not write a report to {path}, which names a seal")
    if is_binary(path):
        raise TensorcheckError(f"will not write a report over {path}, which is not text and may be a checkpoint")
    if is_log:
        with write_gradually(path) as write:
            yield lambda lines: write("".join(_batches(lines)).encode())
    else:
        with write_atomically(path, may_go_unread=True) as file:
            yield lambda lines: file.writelines(click.unstyle(text).encode() for text in _batches(lines))


def append(path: str, lines: Iterable[str]) -> None:
    """For a file that others write to as well."""
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.writelines(_batches(lines))
    except OSError as error:
        raise TensorcheckError(f"cannot write {path}: {str(error.strerror).lower()}") from None


def _batches(lines: Iterable[str]) -> Iterator[str]:
    remaining = iter(lines)
    while batch := list(islice(remaining, 1000)):
        yield "\n".join(batch) + "\n"
