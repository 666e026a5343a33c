"""`tensorcheck unscale`"""

import click

from tensorcheck.cli import npu, options
from tensorcheck.cli.output import conclude, destination, show
from tensorcheck.cli.progress import watching
from tensorcheck.formulas.finiteness import checked_scale
from tensorcheck.reports import json, operators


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
@options.device
@npu.mode
@npu.trace
@options.threads
@options.report_format
@options.output
@options.quiet
def unscale(
    source: str,
    target: str,
    scale: float,
    device: str,
    npu_mode: str | None,
    trace: str | None,
    threads: int | None,
    report_format: str | None,
    output: str | None,
    quiet: bool,
) -> int:
    """Divide saved gradients by their loss scale, and name those that overflowed.

    IN and OUT are files. If IN is a folder or an index, OUT is a new folder.
    """
    from tensorcheck import devices
    from tensorcheck.workflows.unscale import unscale

    options.keep_apart({"-o": output, "--trace": trace, "OUT": target})
    as_json = options.wants_json(report_format, output)
    chosen = npu.chosen_device(device, npu_mode, trace, threads, [source], as_json and not output)
    with destination(output, [source]) as deliver:
        with chosen as choice, watching(quiet) as progress:
            report = unscale(source, target, scale, devices.select(choice), threads, progress)
        if as_json:
            deliver(json.unscale_lines(report))
        else:
            deliver(operators.unscale_lines(report, quiet=quiet and not output))
    if output:
        show(operators.unscale_lines(report, quiet=quiet))
    return conclude(report)
