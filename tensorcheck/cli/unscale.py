"""`tensorcheck unscale`"""

from functools import partial

import click

from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.commands import unscale as command
from tensorcheck.formulas.finiteness import checked_scale
from tensorcheck.records.operators import UnscaleReport
from tensorcheck.reports.operators import unscale_lines


@options.command(
    short_help="Divide saved gradients by their loss scale.",
    examples=[("unscale grads.safetensors true.safetensors --scale 65536", "Undo F16 loss scaling.")],
    epilog="Exit status: 0 all finite, 1 a tensor overflowed or IN is damaged, 2 the job was not done.",
)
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
@as_job(unscale_lines, "json")
def unscale(job: Job[UnscaleReport], source: str, target: str, scale: float) -> int:
    """Divide saved gradients by their loss scale, and name those that overflowed.

    IN and OUT are files. If IN is a folder or an index, OUT is a new folder.
    """
    return conclude(job.run([source], partial(command.unscale, source, target, scale), others={"OUT": target}))
