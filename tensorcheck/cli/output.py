"""Results go to standard output or a file; progress and complaints go to standard error."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import click

from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.reports.words import printable
from tensorcheck.sources.files import open_file
from tensorcheck.sources.folders import is_among, is_checkpoint_name
from tensorcheck.sources.outputs import write_atomically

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
    if is_among(path, inputs) or any(is_checkpoint_name(os.path.basename(n)) for n in (path, os.path.realpath(path))):
        raise TensorcheckError(f"will not write a report to {path}, which names a checkpoint")
    if _is_binary(path):
        raise TensorcheckError(f"will not write a report over {path}, which is not text and may be a checkpoint")
    with write_atomically(path) as file:
        yield lambda lines: file.writelines(click.unstyle(text).encode() for text in _batches(lines))


def _is_binary(path: str) -> bool:
    """Every format of weights has a zero byte near its start, and no report has one."""
    with contextlib.suppress(ReadError), open_file(path) as file:
        return 0 in file.read(0, 4096)
    return False


def _batches(lines: Iterable[str]) -> Iterator[str]:
    remaining = iter(lines)
    while batch := list(islice(remaining, 1000)):
        yield "\n".join(batch) + "\n"
