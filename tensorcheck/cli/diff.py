"""`tensorcheck diff`"""

from functools import partial

import click

from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.commands import diff as command
from tensorcheck.records.comparisons import Allowance, DiffReport
from tensorcheck.reports.comparisons import diff_lines


@options.command(
    short_help="Say how far each tensor of B is from that of A.",
    examples=[
        ("diff base/ tuned/", "What did fine-tuning change? With no bound, FAIL means only that they differ."),
        ("diff base/ model-Q4_K_M.gguf --max-rel-l2 0.1", "Fail if a quantiser moved any weight by over 10%."),
        ("diff base/ merged/ --adapter lora/", "Was this LoRA merged exactly once?"),
    ],
    epilog="Exit status: 0 equal or near enough, 1 different or damaged, 2 not everything was compared.",
)
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@options.bound("--rtol", "Allow each value to move by X times its magnitude in A, on top of --atol.")
@options.bound("--atol", "Allow each value to move by X.")
@options.bound("--max-rel-l2", "Allow each tensor a relative L2 distance of X, such as 0.01.")
@click.option("--adapter", metavar="ADAPTER", type=options.PATH, help="Check that B is A with this LoRA merged in.")
@options.rename
@options.include
@options.exclude
@options.ignore
@options.in_full("--all", "List every pair, and not only the 20 that moved most.")
@as_job(diff_lines, "json", "html")
def diff(
    job: Job[DiffReport], a: str, b: str, adapter: str | None, rename: list[tuple[str, str]], **bounds: float | None
) -> int:
    """Say how far each tensor of checkpoint B is from that of A."""
    work = partial(command.diff, a, b, Allowance(**bounds), job.selection(), rename, adapter, job.ignore)
    return conclude(job.run([a, b] if adapter is None else [a, b, adapter], work))
