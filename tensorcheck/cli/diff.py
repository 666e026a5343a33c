"""`tensorcheck diff`"""

import click

from tensorcheck import devices
from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude


@click.command(epilog="Exit status: 0 equal or near enough, 1 different or damaged, 2 not everything was compared.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@options.bound("--rtol", "Allow each value to move by X times its magnitude in A, on top of --atol.")
@options.bound("--atol", "Allow each value to move by X.")
@options.bound("--max-rel-l2", "Allow each tensor a relative L2 distance of X, such as 0.01.")
@options.rename
@options.include
@options.exclude
@click.option("--all", "every", is_flag=True, help="List every pair, and not only the 20 that moved most.")
@as_job(json="json.comparisons:diff_lines", html="html:diff_lines")
def diff(
    job: Job,
    a: str,
    b: str,
    rename: list[tuple[str, str]],
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    every: bool,
    **bounds: float | None,
) -> int:
    """Say how far each tensor of checkpoint B is from that of A."""
    from tensorcheck.records.comparisons import Allowance
    from tensorcheck.reports.comparisons import diff_lines
    from tensorcheck.workflows.diff import diff
    from tensorcheck.workflows.reading import Reader
    from tensorcheck.workflows.selection import Selection

    report = job.run(
        [a, b],
        lambda choice, progress: diff(
            a,
            b,
            Allowance(**bounds),
            Selection(include, exclude),
            rename,
            Reader(devices.select(choice), job.threads, progress),
        ),
        lambda report, quiet: diff_lines(report, quiet=quiet, every=every),
    )
    return conclude(report)
