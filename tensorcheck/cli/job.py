"""How every command that reads checkpoints runs: it gets a reader, and its report is rendered and judged."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic

import click

from tensorcheck.cli import npu, options
from tensorcheck.cli.output import Writer, complain, destination, show
from tensorcheck.cli.progress import watching
from tensorcheck.cli.renderers import R, Renderer, Renderers, View
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.run import Reader, reading
from tensorcheck.storage.files import same_file


@dataclass
class Job(Generic[R]):
    renderers: Renderers[R]
    device: str
    npu_mode: str | None
    trace: str | None
    threads: int | None
    report_format: str | None  # as it was asked for
    output: str | None
    quiet: bool
    cache: str | None = None
    scheduler: str | None = None
    write: Writer = show  # to where the report goes, while the work is under way

    @property
    def written_format(self) -> str:
        """GitHub's annotations belong in the log, so with those the output file's name decides what it gets."""
        by_name = options.format_of(self.output)
        if by_name in self.renderers and self.report_format in (None, "github"):
            return str(by_name)
        return self.report_format or "text"

    def run(
        self,
        inputs: Sequence[str],
        work: Callable[[Reader], R],
        in_full: bool = False,
        others: Mapping[str, str | None] | None = None,
        summary: Renderer[R] | None = None,
    ) -> R:
        """`others` are further files that the command names, which no output may replace.

        If the report goes to a file, its text is shown too, or `summary` in place of that.
        """
        if self.device == "npu" and (self.cache, self.scheduler) != (None, None):
            raise click.UsageError(
                "the NPU's register must see every value here, so --cache and --scheduler cannot be used"
            )
        options.keep_apart({"-o": self.output, "--trace": self.trace, **(others or {})})
        if self.output and any(same_file(self.output, path) for path in inputs if os.path.isfile(path)):
            raise TensorcheckError(f"will not write a report to {self.output}, which names a checkpoint")
        written, is_shown = self.written_format, not self.output
        if not self.report_format and (named := options.format_of(self.output)) not in (None, written):
            complain(f"this command has no {named} report, so {self.output} will hold plain text")
        is_parsed = is_shown and written != "text"
        chosen = npu.chosen_device(self.device, self.npu_mode, self.trace, self.threads, is_parsed)
        with destination(self.output, is_log=written == "jsonl") as self.write:
            with (
                chosen as choice,
                watching(self.quiet) as progress,
                reading(inputs, choice, self.threads, progress, self.scheduler) as reader,
            ):
                report = work(reader)
            self.write(self.renderers[written](report, View(self.quiet and is_shown, in_full)))
        if self.output:
            summary = summary or self.renderers["github" if self.report_format == "github" else "text"]
            show(summary(report, View(self.quiet, in_full, is_summary=True)))
        return report


def as_job(
    renderers: Renderers[R], *, for_stores: bool = False
) -> Callable[[Callable[Concatenate[Job[R], ...], int]], Callable[..., int]]:
    """Adds the shared options, which the command receives as its first argument. `for_stores` adds two more."""
    shared = {"device": options.device, "npu_mode": npu.mode, "trace": npu.trace, "threads": options.threads}
    if for_stores:
        shared |= {"cache": options.cache, "scheduler": options.scheduler}
    shared |= {"report_format": options.report_format(*renderers), "output": options.output, "quiet": options.quiet}

    def decorate(command: Callable[Concatenate[Job[R], ...], int]) -> Callable[..., int]:
        @functools.wraps(command)
        def with_job(**given: Any) -> int:
            return command(Job(renderers, **{name: given.pop(name) for name in shared}), **given)

        for option in reversed(shared.values()):
            option(with_job)
        return with_job

    return decorate
