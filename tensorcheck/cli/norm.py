"""`tensorcheck norm`"""

from functools import partial
from typing import Any

import click

from tensorcheck.checkpoints.combine import load_all
from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import complain, conclude
from tensorcheck.commands import norm as command
from tensorcheck.commands.norm_file import saving_norms
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.pnorm import checked_p
from tensorcheck.records.operators import NormReport
from tensorcheck.reports.operators import norm_lines


@options.command(
    short_help="Give each tensor's norm, and their total.",
    examples=[
        ("norm grads.safetensors", "Give the L2 norms, and the total that clipping uses."),
        ("norm model/ --include lm_head.weight --axis -1 --write rows.safetensors", "Save the norm of each row."),
    ],
    epilog="Exit status: 0 all norms are finite, 1 one is not or a file is damaged, 2 job not done.",
)
@options.paths
@click.option(
    "-p",
    metavar="P",
    default=2.0,
    callback=options.checked_by(checked_p),
    help="Any number, inf or -inf. 0 counts the values that are not zero. Default: 2.",
)
@click.option("--squared", is_flag=True, help="The sum of the squares, with no root.")
@click.option("--axis", metavar="N", type=int, help="A norm for each slice along this axis. -1 is the last.")
@click.option("--keepdim", is_flag=True, help="Keep the reduced axes, with a length of 1.")
@click.option("--write", metavar="FILE", type=options.PATH, help="Save the norms as safetensors.")
@options.decoded
@options.include
@options.exclude
@as_job(norm_lines, "json")
def norm(job: Job[NormReport], paths: tuple[str, ...], write: str | None, **asked: Any) -> int:
    """Give each tensor's norm, and the total that gradient clipping uses."""
    wanted, selection = command.NormOptions(**asked), job.selection()

    def work(reader: Reader) -> NormReport:
        return command.norm(load_all(paths, selection), wanted, selection, reader)

    report = job.run(paths, work if write is None else partial(saving_norms, write, work), others={"--write": write})
    if write and not report.is_whole:
        complain(f"{write} was not written, because the input is damaged or incomplete")
    return conclude(report)
