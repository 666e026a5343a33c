"""`tensorcheck seal`"""

import os
from functools import partial

import click

from tensorcheck import system
from tensorcheck.checkpoints.names.seals import is_sealable, reaches
from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.commands import seal as command
from tensorcheck.records.seals import SealReport
from tensorcheck.reports.text import seal_lines


@options.command(
    short_help="Record a checkpoint's hashes, which each later scan verifies.",
    examples=[
        ("seal model/", "Seal a folder, with its config and tokenizer."),
        ("seal model/ --force", "Seal it again after a change that you meant to make."),
    ],
    epilog="Exit status, which is the scan's: 0 passed, 1 a fault was found, 2 not everything was checked.",
)
@click.argument("path", type=options.PATH)
@click.option("--force", is_flag=True, help="Seal it even if it does not pass, and replace an older seal.")
@options.policy
@as_job(seal_lines, "json")
def seal(job: Job[SealReport], path: str, force: bool) -> int:
    """Scan a file or a folder and, if it passes, write the hashes of its bytes beside it.

    From then on each scan verifies them, wherever it is copied.
    """
    place = command.place_for(path, force)
    for option, report in job.report_files.items():
        if os.path.isdir(path) and _would_be_sealed(report, path):
            raise click.UsageError(f"{option} must lie outside {path}, whose seal the report would break")
    work = partial(command.seal, path, place, job.policy(), force)
    return conclude(job.run([path], work, others={"the seal": place}))


def _would_be_sealed(path: str, top: str) -> bool:
    folder, name = os.path.split(system.real_path(path))
    return is_sealable(name) and (folder == system.real_path(top) or reaches(system.real_path(top), folder))
