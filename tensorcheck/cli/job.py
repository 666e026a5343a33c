"""How every command that reads checkpoints runs: it gets a reader, and its report is rendered and written."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import TYPE_CHECKING, Any, Concatenate, Generic, TypeVar

import click

from tensorcheck import devices, system
from tensorcheck.checkpoints.select import Selection
from tensorcheck.cli import options
from tensorcheck.cli.output import Writer, complain, destination, show
from tensorcheck.cli.progress import watching
from tensorcheck.errors import OptionError, TensorcheckError
from tensorcheck.execution.run import Reader, reading
from tensorcheck.paths import absolute, is_url
from tensorcheck.records import Report
from tensorcheck.reports import View
from tensorcheck.reports.trace import chrome_lines, table_lines
from tensorcheck.storage.files import same_file
from tensorcheck.storage.urls import public

if TYPE_CHECKING:
    from tensorcheck.rules.policy import Policy

R = TypeVar("R", bound=Report)
Renderer = Callable[[R, View], Iterable[str]]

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


@dataclass(eq=False, repr=False)
class Job(Generic[R]):
    """One run of a command. The fields from `device` on are the options that commands share."""

    command: str
    text: Renderer[R]
    formats: Sequence[str]  # besides text
    device: str
    npu_mode: str | None
    trace: str | None
    threads: int | None
    report_format: str | None  # as it was asked for
    output: str | None
    quiet: bool
    in_full: bool = False
    cache: str | None = None
    scheduler: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    skip_files: Sequence[str] = ()
    strict: bool | None = None
    ignore: Sequence[str] = ()
    config: str | None = None
    no_config: bool = False
    policy_path: str | None = field(default=None, init=False)  # once it has been read; no output may replace it
    write: Writer = field(default=show, init=False)  # to where the report goes, while the work is under way

    @property
    def is_log(self) -> bool:
        """Whether the report grows as the job goes on."""
        return self.written_format == "jsonl"

    @property
    def written_format(self) -> str:
        """The format of the report. GitHub's annotations belong in the log, so with those the file's name decides."""
        by_name = _format_of(self.output)
        if by_name in self.formats and self.report_format in (None, "github"):
            return str(by_name)
        return self.report_format or "text"

    @property
    def report_files(self) -> dict[str, str]:
        """The files to which it will write reports, by the options that name them."""
        return {option: path for option, path in (("-o", self.output), ("--trace", self.trace)) if path and path != "-"}

    def selection(self) -> Selection:
        return Selection(self.include, self.exclude, skip_files=self.skip_files)

    def policy(self, cast: str | None = None, like: str | None = None, base: str | None = None) -> "Policy":
        """Reads the policy that is named or found, and applies the options that win over it."""
        from tensorcheck.commands import policy_file  # which imports every rule

        if self.config is not None and self.no_config:
            raise click.UsageError("--config cannot go with --no-config")
        source = policy_file.discover() if self.config is None and not self.no_config else self.config
        policy = policy_file.load(source, self.strict, self.ignore, cast, like, base)
        self.policy_path = policy.path
        return policy

    def run(
        self,
        inputs: Sequence[str],
        work: Callable[[Reader], R],
        others: Mapping[str, str | None] | None = None,
        summary: Renderer[R] | None = None,
    ) -> R:
        """Does the work and writes its report. No output may replace an input, or one of the `others`.

        If the report goes to a file, its text is shown too, or `summary` in place of that.
        """
        if self.device == "npu" and (self.cache, self.scheduler) != (None, None):
            raise click.UsageError(
                "the NPU's register must see every value here, so --cache and --scheduler cannot be used"
            )
        _keep_apart({**self.report_files, **(others or {}), "the policy": self.policy_path})
        if self.output and any(same_file(self.output, path) for path in inputs if os.path.isfile(path)):
            raise TensorcheckError(f"will not write a report to {self.output}, which names a checkpoint")
        written, by_name = self.written_format, _format_of(self.output)
        if not self.report_format and by_name not in (None, written):
            complain(f"this command has no {by_name} report, so {self.output} will hold plain text")
        with destination(self.output, is_log=self.is_log) as self.write:
            with (
                self._chosen_device() as choice,
                watching(self.quiet) as progress,
                reading(inputs, choice, self.threads, progress, self.scheduler) as reader,
            ):
                report = work(reader)
            self.write(self._renderer(written)(report, View(self.quiet and not self.output, self.in_full)))
        if self.output:
            summary = summary or self._renderer("github" if self.report_format == "github" else "text")
            show(summary(report, View(self.quiet, self.in_full, is_summary=True)))
        return report

    def _renderer(self, name: str) -> Renderer[R]:
        """Gives a format's renderer, and imports no other."""
        if name == "text":
            return self.text
        renderer: Renderer[R] = getattr(import_module(f"tensorcheck.reports.{name}"), f"{self.command}_lines")
        return renderer

    @contextmanager
    def _chosen_device(self) -> Iterator[devices.Choice]:
        """Gives the device's name, or a virtual NPU whose trace is written at the end of the block."""
        if self.device != "npu":
            if self.npu_mode or self.trace is not None:
                raise click.UsageError(f"{'--npu-mode' if self.npu_mode else '--trace'} goes only with --device npu")
            yield self.device
            return
        from tensorcheck.npu import VirtualNPU

        is_shown = self.trace == "-"
        if is_shown and not self.output and self.written_format != "text":
            raise click.UsageError(
                "--trace - would mix a table into the JSON or other report; give a file to --trace or to -o"
            )
        npu = VirtualNPU(self.npu_mode or "inf-nan", threads=self.threads)
        with destination(None if is_shown else self.trace) as write:
            yield npu
            if self.trace is not None:
                trace = npu.trace
                write((table_lines if is_shown else chrome_lines)(trace.events, trace.first_set))


def as_job(
    text: Renderer[R], *formats: str, for_stores: bool = False
) -> Callable[[Callable[Concatenate[Job[R], ...], int]], Callable[..., int]]:
    """Adds the options that every job has, and `for_stores` two more.

    The command's first argument is a `Job`, which takes each option that is one of its fields.
    """
    shared = [options.device, options.npu_mode, options.trace, options.threads]
    shared += [options.cache, options.scheduler] if for_stores else []
    shared += [options.report_format("text", *formats), options.output, options.quiet]
    names = {own.name for own in fields(Job) if own.init}

    def decorate(command: Callable[Concatenate[Job[R], ...], int]) -> Callable[..., int]:
        @functools.wraps(command)
        def with_job(**given: Any) -> int:
            taken = {name: given.pop(name) for name in given.keys() & names}
            try:
                return command(Job(command.__name__, text, formats, **taken), **given)
            except OptionError as error:
                raise click.UsageError(error.args[0]) from None

        options.together(*shared)(with_job)
        return with_job

    return decorate


def _format_of(output: str | None) -> str | None:
    """Gives the format that a file's name calls for."""
    return next((name for suffix, name in FORMATS_BY_SUFFIX.items() if (output or "").lower().endswith(suffix)), None)


def _keep_apart(files: Mapping[str, str | None]) -> None:
    """Refuses files that are not local, or are the same as another or as standard output."""
    seen: dict[str, str] = {}
    for name, path in files.items():
        if not path:
            continue
        if is_url(path):
            raise click.UsageError(f"{name} must be a local path, and not {public(path)}")
        if same_file(path, options.STANDARD_OUTPUT) and not same_file(path, os.devnull):
            raise click.UsageError(f"{name} cannot be standard output, where the report goes")
        other = seen.setdefault(system.real_path(absolute(path)), name)
        if other != name:
            raise click.UsageError(f"{other} and {name} name the same file")
