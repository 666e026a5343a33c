"""`tensorcheck scan`"""

from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import conclude, destination, show
from tensorcheck.cli.progress import watching
from tensorcheck.reports import json, text
from tensorcheck.workflows.scan import scan as run_scan


@click.command(epilog="Exit status: 0 passed, 1 an error was found, 2 not everything could be checked.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--stats", is_flag=True, help="Show each tensor's statistics. JSON always has them.")
@options.include
@options.exclude
@click.option("--header-only", is_flag=True, help="Check the files' structure, and read no values.")
@options.device
@options.threads
@options.report_format
@options.output
@options.quiet
def scan(
    paths: tuple[str, ...], stats: bool, report_format: str | None, output: str | None, quiet: bool, **settings: Any
) -> int:
    """Find NaN, Inf and damage in safetensors files and folders."""
    with destination(output, paths) as write:
        with watching(quiet) as progress:
            report = run_scan(paths, progress=progress, **settings)
        if options.wants_json(report_format, output):
            write(json.scan_lines(report))
        else:
            write(text.scan_lines(report, stats=stats, quiet=quiet and not output))
    if output:
        show(text.scan_lines(report, quiet=quiet))
    return conclude(report)
