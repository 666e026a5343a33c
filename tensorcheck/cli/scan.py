"""`tensorcheck scan`"""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import click

from tensorcheck import __version__
from tensorcheck.cli import npu, options, policy
from tensorcheck.cli.lists import expanded
from tensorcheck.cli.output import Writer, append, conclude, destination, show
from tensorcheck.cli.progress import watching
from tensorcheck.records import CheckpointReport, ScanReport
from tensorcheck.reports import json, text
from tensorcheck.rules.catalog import SCAN_RULES
from tensorcheck.workflows import policy_file
from tensorcheck.workflows.scan import scanning
from tensorcheck.workflows.selection import Selection

FORMATS = ("text", "json", "jsonl", "csv", "junit", "sarif", "github", "html")


@click.command(epilog="Exit status: 0 passed, 1 a fault was found, 2 not everything could be checked.")
@options.paths
@click.option("--stats", is_flag=True, help="Show each tensor's statistics. JSON always has them.")
@options.include
@options.exclude
@click.option("--header-only", is_flag=True, help="Check the files' structure, and read no values.")
@policy.strict
@policy.ignore
@click.option("--cast", metavar="DTYPE", help="Fail on values that this dtype, such as fp16, cannot hold.")
@click.option(
    "--like", metavar="REFERENCE", type=options.PATH, help="Fail unless names and shapes are those of this checkpoint."
)
@policy.config
@policy.no_config
@options.device
@npu.mode
@npu.trace
@options.threads
@click.option("--cache", metavar="DIR", type=options.PATH, help="Keep measurements here, and read only what changed.")
@click.option("--scheduler", metavar="ADDRESS", help="Have the workers of this Dask cluster read the values.")
@options.report_format(*FORMATS)
@options.output
@options.quiet
def scan(
    paths: tuple[str, ...],
    stats: bool,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    header_only: bool,
    cache: str | None,
    scheduler: str | None,
    config: str | None,
    no_config: bool,
    device: str,
    npu_mode: str | None,
    trace: str | None,
    threads: int | None,
    report_format: str | None,
    output: str | None,
    quiet: bool,
    **settings: Any,
) -> int:
    """Check safetensors files, indexes, folders and URLs: every value, and every rule.

    A PATH of - stands for a list of paths on standard input.
    """
    if header_only and settings["cast"]:
        raise click.UsageError("--cast needs the values, so it cannot go with --header-only")
    if device == "npu" and (cache, scheduler) != (None, None):
        raise click.UsageError(
            "the NPU's register must see every value here, so --cache and --scheduler cannot be used"
        )
    config = policy.chosen(config, no_config)
    options.keep_apart({"-o": output, "--trace": trace, "the policy": config})
    on_github, by_name = report_format == "github", options.format_of(output)
    report_format = (by_name or report_format if on_github else report_format or by_name) or "text"
    decided, inputs, is_log = policy_file.load(config, **settings), expanded(paths), report_format == "jsonl"
    chosen = npu.chosen_device(device, npu_mode, trace, threads, inputs, report_format != "text" and not output)
    tally = text.Tally() if is_log and output and not on_github else None  # of a summary that is shown as it grows
    with destination(output, inputs, is_log) as write:
        with chosen as choice, watching(quiet) as progress:
            terms = Selection(include, exclude), decided, header_only, choice, threads, progress, cache, scheduler
            with scanning(inputs, *terms) as scanner:
                checkpoints = scanner.scan_paths(inputs)
                if is_log:
                    checkpoints = _logged(checkpoints, write, tally, not header_only, quiet)
                report = scanner.report(checkpoints, is_whole=on_github or not is_log)
        write(_lines(report, report_format, stats, quiet and not output))
    if tally:
        show(text.closing_lines(report, tally, quiet))
    elif output:
        show(_lines(report, "github" if on_github else "text", False, quiet))
    if on_github and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        from tensorcheck.reports import github

        append(summary, github.summary_lines(report))
    return conclude(report)


def _logged(
    checkpoints: Iterable[CheckpointReport], write: Writer, tally: text.Tally | None, values_read: bool, quiet: bool
) -> Iterator[CheckpointReport]:
    for checkpoint in checkpoints:
        write([json.checkpoint_record(checkpoint)])
        if tally:
            tally.add(checkpoint)
            show(text.checkpoint_lines(checkpoint, values_read, False, quiet))
        yield checkpoint


def _lines(report: ScanReport, report_format: str, stats: bool, quiet: bool) -> Iterable[str]:
    """Each format's module is imported only if it is wanted."""
    match report_format:
        case "json":
            return json.scan_lines(report)
        case "jsonl":
            return [json.summary_record(report)]
        case "csv":
            from tensorcheck.reports import csv

            return csv.tensor_lines(report) if stats else csv.finding_lines(report)
        case "junit":
            from tensorcheck.reports import junit

            return junit.scan_lines(report)
        case "sarif":
            from tensorcheck.reports import sarif

            return sarif.scan_lines(report, SCAN_RULES.values(), __version__)
        case "html":
            from tensorcheck.reports import html

            return html.scan_lines(report)
        case "github":
            from tensorcheck.reports import github

            return chain(github.annotation_lines(report), text.scan_lines(report, stats=stats, quiet=quiet))
    return text.scan_lines(report, stats=stats, quiet=quiet)
