"""`tensorcheck timeline`"""

import click

from tensorcheck.cli import options, policy
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude


@click.command(epilog="Exit status: 0 every checkpoint is good, 1 one is bad, 2 not everything could be checked.")
@click.argument("run", type=options.PATH)
@options.include
@options.exclude
@policy.strict
@policy.ignore
@policy.config
@policy.no_config
@as_job(json="json.comparisons:timeline_lines", html="html:timeline_lines")
def timeline(
    job: Job,
    run: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    strict: bool | None,
    ignore: tuple[str, ...],
    config: str | None,
    no_config: bool,
) -> int:
    """Scan a run's checkpoints in step order, and find where it went wrong."""
    from tensorcheck.reports.comparisons import timeline_lines
    from tensorcheck.workflows import policy_file
    from tensorcheck.workflows.scanner import Scanner
    from tensorcheck.workflows.selection import Selection
    from tensorcheck.workflows.timeline import timeline

    decided = policy_file.load(policy.chosen(config, no_config), strict, ignore, None, None)
    report = job.run(
        [run],
        lambda choice, progress: timeline(
            run, Scanner(Selection(include, exclude), decided, False, choice, job.threads, progress)
        ),
        lambda report, quiet: timeline_lines(report, quiet=quiet),
        others={"the policy": decided.path},
    )
    return conclude(report)
