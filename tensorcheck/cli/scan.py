"""`tensorcheck scan`"""

import os
from collections.abc import Iterable
from itertools import chain
from typing import Any

import click

from tensorcheck import __version__
from tensorcheck.cli import npu, options, policy
from tensorcheck.cli.output import append, conclude, destination, show
from tensorcheck.cli.progress import watching
from tensorcheck.records import ScanReport
from tensorcheck.reports import json, text
from tensorcheck.rules.catalog import SCAN_RULES
from tensorcheck.workflows.scan import scan as run_scan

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
@options.report_format(*FORMATS)
@options.output
@options.quiet
def scan(
    paths: tuple[str, ...],
    stats: bool,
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
    """Check safetensors files, indexes and folders: every value, and every rule."""
    if settings["header_only"] and settings["cast"]:
        raise click.UsageError("--cast needs the values, so it cannot go with --header-only")
    config = policy.chosen(config, no_config)
    options.keep_apart({"-o": output, "--trace": trace, "the policy": config})
    on_github, by_name = report_format == "github", options.format_of(output)
    report_format = (by_name or report_format if on_github else report_format or by_name) or "text"
    chosen = npu.chosen_device(device, npu_mode, trace, threads, paths, report_format != "text" and not output)
    with destination(output, paths) as write:
        with chosen as choice, watching(quiet) as progress:
            report = run_scan(paths, config=config, device=choice, threads=threads, progress=progress, **settings)
        write(_lines(report, report_format, stats, quiet and not output))
    if output:
        show(_lines(report, "github" if on_github else "text", False, quiet))
    if on_github and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        from tensorcheck.reports import github

        append(summary, github.summary_lines(report))
    return conclude(report)


def _lines(report: ScanReport, report_format: str, stats: bool, quiet: bool) -> Iterable[str]:
    """Each format's module is imported only if it is wanted."""
    match report_format:
        case "json":
            return json.scan_lines(report)
        case "jsonl":
            return json.scan_records(report)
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
