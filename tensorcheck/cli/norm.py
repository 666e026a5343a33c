"""`tensorcheck norm`"""

import click

from tensorcheck.cli import npu, options
from tensorcheck.cli.output import complain, conclude, destination, show
from tensorcheck.cli.progress import watching
from tensorcheck.formulas.pnorm import checked_p
from tensorcheck.reports import json, operators


@click.command(epilog="Exit status: 0 all norms are finite, 1 one is not or a file is damaged, 2 job not done.")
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
@options.include
@options.exclude
@options.device
@npu.mode
@npu.trace
@options.threads
@options.report_format
@options.output
@options.quiet
def norm(
    paths: tuple[str, ...],
    p: float,
    squared: bool,
    axis: int | None,
    keepdim: bool,
    write: str | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    device: str,
    npu_mode: str | None,
    trace: str | None,
    threads: int | None,
    report_format: str | None,
    output: str | None,
    quiet: bool,
) -> int:
    """Give each tensor's norm, and the total that gradient clipping uses."""
    from tensorcheck import devices
    from tensorcheck.workflows.norm import Norm, norm
    from tensorcheck.workflows.norm_file import norm_file
    from tensorcheck.workflows.selection import Selection

    if squared and p != 2:
        raise click.UsageError(f"--squared is for the L2 norm, and cannot go with -p {p:g}")
    options.keep_apart({"-o": output, "--trace": trace, "--write": write})
    as_json = options.wants_json(report_format, output)
    chosen = npu.chosen_device(device, npu_mode, trace, threads, paths, as_json and not output)
    wanted, selection = Norm(p, squared, axis, keepdim), Selection(include, exclude)
    with destination(output, paths) as deliver:
        with chosen as choice, norm_file(write, paths) as save, watching(quiet) as progress:
            save(report := norm(paths, wanted, selection, devices.select(choice), threads, progress))
        if as_json:
            deliver(json.norm_lines(report))
        else:
            deliver(operators.norm_lines(report, quiet=quiet and not output))
    if output:
        show(operators.norm_lines(report, quiet=quiet, each=False))
    if write and not report.is_whole:
        complain(f"{write} was not written, because the input is damaged or incomplete")
    return conclude(report)
