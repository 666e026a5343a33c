"""`tensorcheck timeline`"""

import os
import time
from collections.abc import Iterable
from contextlib import closing

import click

from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import FAILED, PASSED, Writer, complain, conclude, say, show
from tensorcheck.commands import timeline as command
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.arrivals import ABANDONED, STALLED
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import Reader
from tensorcheck.records.comparisons import TimelineReport
from tensorcheck.reports import View
from tensorcheck.reports import timeline as text
from tensorcheck.words import printable

SHORTEST_PAUSE, LONGEST_PAUSE = 0.5, 30  # seconds between looks at a live run


@options.command(
    short_help="Find where a run went wrong, and its last good save.",
    examples=[
        ("timeline runs/7b", "Show each save with its verdict, norm and loss."),
        ("timeline runs/7b --last-good", "Print the path to resume from."),
        ("timeline runs/7b --watch", "Follow a live run until a save is bad."),
    ],
    epilog="Exit status: 0 every checkpoint is good, 1 one is bad, 2 not everything could be checked.",
)
@click.argument("run", type=options.PATH)
@click.option(
    "--last-good", is_flag=True, help="Print only the path of the save to resume from, and exit 0 if there is one."
)
@click.option("--watch", is_flag=True, help="Follow a live run, and exit 1 at its first bad save.")
@click.option("--loss", metavar="NAME", help="Judge this series of the logs. By default, the training loss.")
@options.include
@options.exclude
@options.skip_files
@options.policy
@as_job(text.timeline_lines, "json", "html", for_stores=True)
def timeline(job: Job[TimelineReport], run: str, last_good: bool, watch: bool, loss: str | None) -> int:
    """Scan a run's checkpoints in step order: where it went wrong, and which is safe to resume from."""
    if last_good and not job.output and job.written_format != "text":
        raise click.UsageError("--last-good prints only a path; add -o FILE to get the report too")
    policy = job.policy()
    follower = command.Follower(run, policy, loss, job.selection().skip_files) if watch else None
    is_parsed = last_good or (job.written_format != "text" and not job.output)

    def tell(lines: Iterable[str]) -> None:
        """Tells the news of a live run, on standard error if a program will read the output."""
        for line in () if job.quiet else lines:
            if is_parsed:
                say(line)
            else:
                show([line])

    def work(reader: Reader) -> TimelineReport:
        with closing(Cache(job.cache)) as cache:
            scanner = Scanner(reader, cache, job.selection(), policy)
            return _follow(follower, scanner, tell) if follower else command.timeline(run, scanner, loss)

    if last_good and not job.output:
        job.text = _nothing
    report = job.run([run], work, summary=_nothing if last_good else None)
    status = conclude(report)
    if watch and not report.first_bad:  # so it was interrupted
        raise KeyboardInterrupt
    if last_good:
        _name_the_last_good(report, job.quiet)
        return PASSED if report.last_good else max(status, FAILED)
    return FAILED if watch else status


def _nothing(report: TimelineReport, view: View) -> Iterable[str]:
    return ()


def _name_the_last_good(report: TimelineReport, quiet: bool) -> None:
    if not report.last_good:
        complain(f"no save in {report.run} is safe to resume from; run without --last-good to see why")
        return
    if not quiet and (skipped := text.passed_over(report)):
        complain(skipped)
    if not quiet and not report.loss_source:
        complain(text.NO_LOSS)
    path = report.last_good.path
    if os.isatty(1):
        show([printable(path)])
    else:
        click.echo(os.fsencode(path))  # a shell needs its very bytes


def _pause(look: float) -> float:
    """Keeps the share of time that goes on listing a large run small. `look` is the seconds that this usually takes."""
    return min(max(10 * look, SHORTEST_PAUSE), LONGEST_PAUSE)


def _follow(follower: command.Follower, scanner: Scanner, tell: Writer) -> TimelineReport:
    """Tells of each save as it is judged, until one is bad or the user interrupts."""
    scanner.reader.counter.progress = None
    tell([text.watching(follower.run, os.path.isdir(follower.run))])
    report, took = None, 0.0
    try:
        while report is None or not report.first_bad:
            started = time.monotonic()
            report = follower.update(scanner)
            tell(text.news_line(report, step) for step in follower.news)
            tell(text.stalled_line(path, STALLED, ABANDONED) for path in follower.stalled)
            took_before, took = took, 0.0 if follower.news else time.monotonic() - started
            if not report.first_bad:
                time.sleep(_pause(min(took, took_before)))
    except KeyboardInterrupt:
        if report is None or not report.steps:
            raise
    return report
