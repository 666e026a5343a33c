"""`tensorcheck scan`"""

from typing import Any

import click

from tensorcheck.cli import npu, options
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
@npu.mode
@npu.trace
@options.threads
@options.report_format
@options.output
@options.quiet
def scan(
    paths: tuple[str, ...],
    stats: bool,
    device: str,
    npu_mode: str | None,
    trace: str | None,
    threads: int | None,
    report_format: str | None,
    output: str | None,
    quiet: bool,
    **settings: Any,
) -> int:
    """Find NaN, Inf and damage in safetensors files and folders."""
    options.keep_apart({"-o": output, "--trace": trace})
    as_json = options.wants_json(report_format, output)
    chosen = npu.chosen_device(device, npu_mode, trace, threads, paths, as_json and not output)
    with destination(output, paths) as write:
        with chosen as choice, watching(quiet) as progress:
            report = run_scan(paths, device=choice, threads=threads, progress=progress, **settings)
        write(json.scan_lines(report) if as_json else text.scan_lines(report, stats=stats, quiet=quiet and not output))
    if output:
        show(text.scan_lines(report, quiet=quiet))
    return conclude(report)
