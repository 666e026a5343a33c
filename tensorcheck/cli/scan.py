"""`tensorcheck scan`"""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.lists import expanded
from tensorcheck.cli.output import append, conclude, show
from tensorcheck.commands.scan.scanner import Scanner, check_options
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import Reader
from tensorcheck.records import CheckpointReport, ScanReport
from tensorcheck.reports import View, text


@options.command(
    short_help="Check every value and every rule of files, folders or URLs.",
    examples=[
        ("scan model/", "Is this model sound, and will it load?"),
        ("scan hf://openai-community/gpt2 --header-only", "Judge a model before downloading it."),
        ("scan model/ --strict --verify", "Gate a release: warnings fail too, and checksums must hold."),
        ("scan /store --cache cache/ -o tonight.jsonl", "Audit a store, and read only what has changed."),
    ],
    epilog="Exit status: 0 passed, 1 a fault was found, 2 not everything could be checked.",
)
@options.paths
@options.in_full("--stats", "Show each tensor's statistics. JSON always has them.")
@options.include
@options.exclude
@options.skip_files
@click.option("--header-only", is_flag=True, help="Check the files' structure, and read no values.")
@click.option(
    "--verify", is_flag=True, help="Check the SHA-256 sums that are there, and require a checksum of each file."
)
@options.strict
@options.ignore
@click.option("--cast", metavar="DTYPE", help="Fail on values that this dtype, such as fp16, cannot hold.")
@click.option(
    "--like", metavar="REFERENCE", type=options.PATH, help="Fail unless names and shapes are those of this checkpoint."
)
@click.option("--base", metavar="MODEL", type=options.PATH, help="Fail unless each adapter fits this model.")
@options.config
@options.no_config
@as_job(text.scan_lines, "json", "jsonl", "csv", "junit", "sarif", "github", "html", for_stores=True)
def scan(job: Job[ScanReport], paths: tuple[str, ...], header_only: bool, verify: bool, **settings: Any) -> int:
    """Check weights files, indexes, folders and URLs: every value, and every rule.

    A PATH of - stands for a list of paths on standard input.
    """
    check_options(header_only, verify, settings["cast"])
    policy, inputs = job.policy(**settings), expanded(paths)
    on_github, is_log = job.report_format == "github", job.is_log
    tally, is_tallied = text.Tally(), is_log and bool(job.output) and not on_github  # then the summary grows too

    def logged(checkpoints: Iterable[CheckpointReport]) -> Iterator[CheckpointReport]:
        from tensorcheck.reports.json import checkpoint_record

        for checkpoint in checkpoints:
            job.write([checkpoint_record(checkpoint)])
            if is_tallied:
                tally.add(checkpoint)
                show(text.checkpoint_lines(checkpoint, not header_only, False, job.quiet))
            yield checkpoint

    def work(reader: Reader) -> ScanReport:
        with closing(Cache(job.cache)) as cache:
            scanner = Scanner(reader, cache, job.selection(), policy, header_only, verify)
            checkpoints = scanner.scan_paths(inputs)
            return scanner.report(logged(checkpoints) if is_log else checkpoints, keeps_all=on_github or not is_log)

    def closing_lines(report: ScanReport, view: View) -> Iterable[str]:
        return text.closing_lines(report, tally, view.quiet)

    report = job.run(inputs, work, summary=closing_lines if is_tallied else None)
    if on_github and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        from tensorcheck.reports.github import summary_lines

        append(summary, summary_lines(report))
    return conclude(report)
