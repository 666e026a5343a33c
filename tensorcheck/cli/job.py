"""What the commands that read values have in common: a device, a progress bar, and a report."""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from tensorcheck import devices
from tensorcheck.cli import npu, options
from tensorcheck.cli.output import destination, show
from tensorcheck.cli.progress import Progress, watching
from tensorcheck.records import Report

Command = Callable[..., int]
Result = TypeVar("Result", bound=Report)


@dataclass(frozen=True)
class Job:
    device: str
    npu_mode: str | None
    trace: str | None
    threads: int | None
    report_format: str
    output: str | None
    quiet: bool
    renderers: Mapping[str, str]

    def run(
        self,
        inputs: Sequence[str],
        work: Callable[[devices.Choice, Progress | None], Result],
        text: Callable[[Result, bool], Iterable[str]],
        summary: Callable[[Result, bool], Iterable[str]] | None = None,
        others: Mapping[str, str | None] | None = None,
    ) -> Result:
        """`text(report, quiet)` is the text report, and `summary` is shown if the report goes to a file.

        `others` are further files that the command names, which no output may replace.
        """
        options.keep_apart({"-o": self.output, "--trace": self.trace, **(others or {})})
        is_parsed = self.report_format != "text" and not self.output
        chosen = npu.chosen_device(self.device, self.npu_mode, self.trace, self.threads, inputs, is_parsed)
        with destination(self.output, inputs) as write:
            with chosen as choice, watching(self.quiet) as progress:
                report = work(choice, progress)
            if renderer := self.renderers.get(self.report_format):
                write(pkgutil.resolve_name(f"tensorcheck.reports.{renderer}")(report))
            else:
                write(text(report, self.quiet and not self.output))
        if self.output:
            show((summary or text)(report, self.quiet))
        return report


def as_job(**renderers: str) -> Callable[[Command], Command]:
    """Adds the shared options, which the command receives as `job`.

    Each format but text is given as "module:function" below `tensorcheck.reports`, and imported only if it is wanted.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_job(**given: Any) -> int:
            by_name = options.format_of(given["output"])
            given["report_format"] = given["report_format"] or (by_name if by_name in renderers else "text")
            job = Job(*(given.pop(field.name) for field in fields(Job)[:-1]), renderers)  # type: ignore[call-arg]
            return command(job=job, **given)

        decorated: Command = with_job
        shared = options.device, npu.mode, npu.trace, options.threads, options.report_format("text", *renderers)
        for option in reversed((*shared, options.output, options.quiet)):
            decorated = option(decorated)
        return decorated

    return decorate
