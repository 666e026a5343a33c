"""`tensorcheck unscale`"""

import click

from tensorcheck import devices
from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.formulas.finiteness import checked_scale


@click.command(epilog="Exit status: 0 all finite, 1 a tensor overflowed or IN is damaged, 2 the job was not done.")
@click.argument("source", metavar="IN", type=options.PATH)
@click.argument("target", metavar="OUT", type=options.PATH)
@click.option(
    "--scale",
    metavar="S",
    type=float,
    required=True,
    callback=options.checked_by(checked_scale),
    help="The loss scale.",
)
@as_job(json="json:unscale_lines")
def unscale(job: Job, source: str, target: str, scale: float) -> int:
    """Divide saved gradients by their loss scale, and name those that overflowed.

    IN and OUT are files. If IN is a folder or an index, OUT is a new folder.
    """
    from tensorcheck.reports.operators import unscale_lines
    from tensorcheck.workflows.unscale import unscale

    report = job.run(
        [source],
        lambda choice, progress: unscale(source, target, scale, devices.select(choice), job.threads, progress),
        lambda report, quiet: unscale_lines(report, quiet=quiet),
        others={"OUT": target},
    )
    return conclude(report)
