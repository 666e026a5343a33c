"""`tensorcheck repair`"""

from functools import partial

import click

from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.commands import repair as command
from tensorcheck.commands.repair.places import check_report, target_for, tree_at
from tensorcheck.records.repairs import RepairReport
from tensorcheck.reports.repairs import repair_lines


@options.command(
    short_help="Write a repaired copy of a file or a folder.",
    examples=[
        ("repair model/ fixed/", "Make only the repairs that lose nothing."),
        ("repair model/ fixed/ --from backup/", "Take what is damaged from another copy."),
        ("repair model.safetensors fixed.safetensors --fill zero", "Set a few NaN to 0."),
    ],
    epilog="Exit status: 0 OUT passes a scan, 1 it was written and still has a fault, 2 the job was not done.",
)
@click.argument("given", metavar="IN", type=options.PATH)
@click.argument("target", metavar="OUT", type=options.PATH)
@click.option(
    "--from",
    "source",
    metavar="SOURCE",
    type=options.PATH,
    help="Take what is damaged from this file, folder or URL: another copy, or an earlier save.",
)
@click.option("--fill", type=click.Choice(["zero"], case_sensitive=False), help="Set NaN and Inf to 0.")
@click.option("--force", is_flag=True, help="Replace OUT if it exists, and fill a tensor of which over 1% is bad.")
@options.policy
@as_job(repair_lines, "json")
def repair(job: Job[RepairReport], given: str, target: str, source: str | None, fill: str | None, force: bool) -> int:
    """Write a repaired copy of a file or a folder, list each change, and scan the copy.

    With no options it drops extra bytes that it can locate, rebuilds an index and strips a wrapper's prefix.
    IN is never written to.
    """
    wanted = command.RepairOptions(source, fill is not None, force, job.policy())
    tree = tree_at(given)
    target = target_for(tree, target)
    for report in job.report_files.values():
        check_report(tree, target, report)
    inputs = [given] if source is None else [given, source]
    return conclude(job.run(inputs, partial(command.repair, tree, target, wanted), others={"OUT": target}))
