"""`tensorcheck show`"""

from functools import partial

import click

from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.commands import show as command
from tensorcheck.records.comparisons import CloseUp, TreeReport
from tensorcheck.reports.tree import show_lines


@options.command(
    short_help="Show a checkpoint's tensors, or one in depth.",
    examples=[
        ("show model/", "List the tensors as a tree."),
        ("show model/ lm_head.weight", "Give one tensor's histogram, and a map of its bad values."),
    ],
    epilog="Exit status: 0 shown, 1 what is shown has a fault, 2 it could not be shown in full.",
)
@click.argument("path", type=options.PATH)
@click.argument("tensor", required=False)
@options.in_full("--all", "Unfold repeated layers, show metadata in full, list 10,000 bad values.")
@options.decoded
@as_job(show_lines, "json", "html")
def show(job: Job[TreeReport | CloseUp], path: str, tensor: str | None, decoded: bool) -> int:
    """Show a checkpoint's tree of tensors, or one tensor in depth."""
    return conclude(job.run([path], partial(command.show, path, tensor, decoded)))
