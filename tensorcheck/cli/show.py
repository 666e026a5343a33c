"""`tensorcheck show`"""

from collections.abc import Iterable

import click

from tensorcheck import devices
from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.cli.progress import Progress


@click.command(epilog="Exit status: 0 shown, 1 what is shown has a fault, 2 it could not be shown in full.")
@click.argument("path", type=options.PATH)
@click.argument("tensor", required=False)
@click.option("--all", "every", is_flag=True, help="Unfold repeated layers, and show metadata in full.")
@as_job(json="json.comparisons:show_lines")
def show(job: Job, path: str, tensor: str | None, every: bool) -> int:
    """Show a checkpoint's tree of tensors, or one tensor in depth."""
    from tensorcheck.records.comparisons import CloseUp, TreeReport
    from tensorcheck.reports.findings import finding_lines, place_of
    from tensorcheck.reports.tree import close_up_lines, tree_lines
    from tensorcheck.workflows.reading import Reader
    from tensorcheck.workflows.show import close_up, tree

    def work(choice: devices.Choice, progress: Progress | None) -> TreeReport | CloseUp:
        reader = Reader(devices.select(choice), job.threads, progress)
        return tree(path) if tensor is None else close_up(path, tensor, reader)

    def text(report: TreeReport | CloseUp, quiet: bool) -> Iterable[str]:
        if quiet:
            return finding_lines(report.findings, place_of)
        return tree_lines(report, every=every) if isinstance(report, TreeReport) else close_up_lines(report)

    return conclude(job.run([path], work, text))
