"""Results go to standard output or a file; progress and complaints go to standard error."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import click

from tensorcheck.errors import TensorcheckError
from tensorcheck.reports.words import printable
from tensorcheck.sources.folders import find_files, is_checkpoint_name
from tensorcheck.sources.outputs import same_file, write_atomically

PASSED, FAILED, INCOMPLETE = 0, 1, 2
EXIT_STATUS = {"pass": PASSED, "fail": FAILED, "incomplete": INCOMPLETE}

Writer = Callable[[Iterable[str]], None]


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(text, err=True)


def complain(problem: str) -> None:
    say(f"tensorcheck: {printable(problem)}")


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
def destination(path: str | None, inputs: Iterable[str]) -> Iterator[Writer]:
    """Opened before the work, so that a bad `-o` is refused at once."""
    if path is None:
        yield show
        return
    is_input = os.path.isfile(path) and any(same_file(path, f) for f in find_files(inputs) if isinstance(f, str))
    if is_input or any(is_checkpoint_name(os.path.basename(name)) for name in (path, os.path.realpath(path))):
        raise TensorcheckError(f"will not write a report to {path}, which names a checkpoint")
    with write_atomically(path) as file:
        yield lambda lines: file.writelines(click.unstyle(text).encode() for text in _batches(lines))


def _batches(lines: Iterable[str]) -> Iterator[str]:
    remaining = iter(lines)
    while batch := list(islice(remaining, 1000)):
        yield "\n".join(batch) + "\n"
