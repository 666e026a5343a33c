"""`tensorcheck timeline`"""

from contextlib import closing

import click

from tensorcheck.checkpoints.select import Selection
from tensorcheck.cli import options, policy, renderers
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.commands import policy_file
from tensorcheck.commands import timeline as command
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import Reader
from tensorcheck.records.comparisons import TimelineReport


@click.command(epilog="Exit status: 0 every checkpoint is good, 1 one is bad, 2 not everything could be checked.")
@click.argument("run", type=options.PATH)
@options.include
@options.exclude
@options.skip_files
@policy.strict
@policy.ignore
@policy.config
@policy.no_config
@as_job(renderers.TIMELINE, for_stores=True)
def timeline(
    job: Job[TimelineReport],
    run: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    skip_files: tuple[str, ...],
    strict: bool | None,
    ignore: tuple[str, ...],
    config: str | None,
    no_config: bool,
) -> int:
    """Scan a run's checkpoints in step order, and find where it went wrong."""
    decided = policy_file.load(policy.chosen(config, no_config), strict, ignore, None, None)

    def work(reader: Reader) -> TimelineReport:
        with closing(Cache(job.cache)) as cache:
            return command.timeline(
                run, Scanner(reader, cache, Selection(include, exclude, skip_files=skip_files), decided)
            )

    return conclude(job.run([run], work, others={"the policy": decided.path}))
