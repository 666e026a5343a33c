"""`--device npu`, with `--npu-mode` and `--trace`."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from tensorcheck import devices
from tensorcheck.cli.options import PATH
from tensorcheck.cli.output import destination
from tensorcheck.devices.npu import MODES
from tensorcheck.reports import trace as rendering

mode = click.option(
    "--npu-mode",
    type=click.Choice(MODES, case_sensitive=False),
    help="Default: inf-nan. With saturate, Inf becomes the largest value and NaN becomes 0.",
)
trace = click.option(
    "--trace",
    metavar="FILE",
    type=PATH,
    help="Save its trace for Perfetto, or show it as a table if FILE is -.",
)


@contextmanager
def chosen_device(
    device: str, npu_mode: str | None, trace: str | None, threads: int | None, is_parsed: bool
) -> Iterator[devices.Choice]:
    """The trace is written at the end of the `with` block. `is_parsed` says that a program reads standard output."""
    if device != "npu":
        if npu_mode or trace is not None:
            raise click.UsageError(f"{'--npu-mode' if npu_mode else '--trace'} goes only with --device npu")
        yield device
        return
    from tensorcheck.npu import VirtualNPU

    if trace == "-" and is_parsed:
        raise click.UsageError(
            "--trace - would mix a table into the JSON or other report; give a file to --trace or to -o"
        )
    npu = VirtualNPU(npu_mode or "inf-nan", threads=threads)
    with destination(None if trace == "-" else trace) as write:
        yield npu
        if trace is not None:
            done = npu.trace
            write((rendering.table_lines if trace == "-" else rendering.chrome_lines)(done.events, done.first_set))
