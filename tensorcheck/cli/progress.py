"""What standard error shows while the work goes on."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensorcheck.cli.output import complain
from tensorcheck.execution.run import Progress

PATIENCE = 0.4  # seconds of reading before a bar appears; quicker jobs never import rich


class _Notices(logging.Handler):
    """Shows each of the library's notices once."""

    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        notice = record.getMessage()
        if notice not in self.shown:
            self.shown.add(notice)
            complain(notice)


@contextmanager
def watching(quiet: bool) -> Iterator[Progress | None]:
    log = logging.getLogger("tensorcheck")
    notices = _Notices()
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        stack.callback(log.removeHandler, notices)
        log.addHandler(notices)
        log.setLevel(logging.ERROR if quiet else logging.INFO)
        yield None if quiet or not os.isatty(2) else _late_bar(stack)


def _late_bar(stack: ExitStack) -> Progress:
    started: float | None = None
    bar: Progress | None = None

    def update(done: int, total: int) -> None:
        nonlocal started, bar
        started = started or time.monotonic()
        if bar is None and done < total and time.monotonic() - started > PATIENCE:
            bar = _bar(stack, done, total)
        if bar:
            bar(done, total)

    return update


def _bar(stack: ExitStack, done: int, total: int) -> Progress:
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    display = progress.Progress(
        "reading",
        *columns,
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=os.isatty(1),  # results that come early appear above the bar
    )
    task = display.add_task("", completed=done, total=total)
    stack.enter_context(display)
    return lambda done, total: display.update(task, completed=done, total=total)
