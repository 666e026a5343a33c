"""`tensorcheck kl`"""

from functools import partial
from typing import Any, get_args

import click

from tensorcheck.checkpoints.select import Selection
from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.records.comparisons import KlInput, KlReport
from tensorcheck.reports.comparisons import kl_lines


@options.command(
    short_help="Measure the KL divergence between saved logits.",
    examples=[
        (
            "kl f32.safetensors int4.safetensors --mask mask --max-mean 0.05",
            "Fail if predictions moved too far, padding aside.",
        ),
        ("kl base/ tuned/ --input histogram", "Compare the distributions of two models' weights."),
    ],
    epilog="Exit status: 0 passed, 1 a NaN or a mean above --max-mean, 2 not everything was compared.",
)
@click.argument("reference", type=options.PATH)
@click.argument("other", type=options.PATH)
@click.option(
    "--input",
    type=click.Choice(get_args(KlInput), case_sensitive=False),
    default="logits",
    help="Default: logits. histogram compares the value distributions of two checkpoints' weights.",
)
@click.option("--tensor", "include", metavar="NAME", multiple=True, help="Only this tensor or glob. Repeatable.")
@options.exclude
@options.rename
@click.option("--mask", metavar="NAME", help="A tensor of REFERENCE whose zeros mark the rows to skip.")
@options.bound(
    "--max-mean",
    "Fail if a tensor's mean is above X nats. Default: 1, and none for histogram. inf only measures.",
    may_be_inf=True,
)
@click.option("--bins", metavar="N", type=click.IntRange(2, 65536), help="For histogram. Default: 256.")
@options.in_full("--all", "List every tensor, and not only the 20 worst.")
@as_job(kl_lines, "json", "html")
def kl(job: Job[KlReport], reference: str, other: str, rename: list[tuple[str, str]], **asked: Any) -> int:
    """Measure KL(REFERENCE || OTHER) between saved logits.

    Each is safetensors, .npy or .npz, with the vocabulary on the last axis.
    """
    from tensorcheck.commands.kl import KlOptions, kl  # which imports NumPy

    selection = Selection(job.include, job.exclude, "--tensor")
    return conclude(job.run([reference, other], partial(kl, reference, other, KlOptions(**asked), selection, rename)))
