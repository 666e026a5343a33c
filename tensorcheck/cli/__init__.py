"""The `tensorcheck` command. Each command parses its arguments, calls a workflow, renders, and returns its status."""

import gc
import os
import signal
import traceback
from types import FrameType
from typing import NoReturn

import click

from tensorcheck import __version__
from tensorcheck.cli.devices import devices
from tensorcheck.cli.diff import diff
from tensorcheck.cli.kl import kl
from tensorcheck.cli.norm import norm
from tensorcheck.cli.output import INCOMPLETE, complain, say
from tensorcheck.cli.rules import rules
from tensorcheck.cli.scan import scan
from tensorcheck.cli.show import show
from tensorcheck.cli.timeline import timeline
from tensorcheck.cli.unscale import unscale
from tensorcheck.errors import ReadError, TensorcheckError


@click.group(
    commands=[scan, show, diff, kl, timeline, norm, unscale, rules, devices],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="tensorcheck %(version)s")
def cli() -> None:
    """Check model checkpoints: read every value, and say what is wrong and where."""


def main() -> NoReturn:
    gc.set_threshold(200_000)  # records hold no cycles, and looking for some slows a large header by a third
    # Leaving directly skips waiting for busy threads and tearing down LLVM. All output has been flushed.
    os._exit(_run())


def _run() -> int:
    received = [signal.SIGINT.value]

    def stop(number: int, _: FrameType | None) -> NoReturn:
        received.append(number)
        raise KeyboardInterrupt  # unwinding removes any half-written output

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        return int(cli.main(prog_name="tensorcheck", standalone_mode=False) or 0)
    except (click.Abort, KeyboardInterrupt):
        return 128 + received[-1]
    except click.ClickException as error:
        error.show()
    except ReadError as error:
        complain(f"{error.path}: {error}" if error.path else str(error))
    except TensorcheckError as error:
        complain(str(error))
    except MemoryError:
        complain("out of memory")
    except Exception:  # a bug: Python's own status, 1, would claim that a checkpoint is bad
        say(traceback.format_exc())
    return INCOMPLETE
