"""`tensorcheck probe`"""

from functools import partial

import click

from tensorcheck.cli import options
from tensorcheck.cli.job import Job, as_job
from tensorcheck.cli.output import conclude
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.formats import limits
from tensorcheck.formats.documents import text_of
from tensorcheck.records.probing import ProbeReport
from tensorcheck.reports.probing import probe_lines
from tensorcheck.storage.location import locate
from tensorcheck.storage.urls import public


@options.command(
    short_help="Run a model, and say in which layer it goes wrong.",
    examples=[
        ("probe model/ --dtype fp16", "Does it load, know its language, and run in F16?"),
        ("probe model-Q4_K_M.gguf --against model/", "How far did the predictions move, and is any layer wrong?"),
        ("probe merged/ --against base/ --adapter lora/", "Does the merge behave as the base with the LoRA does?"),
    ],
    epilog="Exit status: 0 passed, 1 a fault, 2 it could not be run or compared.",
)
@click.argument("model", type=options.PATH)
@click.option(
    "--against", metavar="REFERENCE", type=options.PATH, help="Compare each layer, and the outputs, with this."
)
@click.option("--adapter", metavar="ADAPTER", type=options.PATH, help="A LoRA to apply to REFERENCE.")
@click.option("--dtype", metavar="DTYPE", default="F32", help="Run MODEL in F32, BF16 or F16. Default: F32.")
@click.option("--text", "text_file", metavar="FILE", type=options.PATH, help="Run this text, and not the built-in one.")
@options.bound(
    "--max-mean", "Fail only if the mean KL is above X nats, and judge no layer. inf only measures.", may_be_inf=True
)
@options.ignore
@options.in_full("--all", "List every layer, and not only the 10 worst.")
@as_job(probe_lines, "json", "html")
def probe(
    job: Job[ProbeReport],
    model: str,
    against: str | None,
    adapter: str | None,
    dtype: str,
    text_file: str | None,
    max_mean: float | None,
) -> int:
    """Load MODEL with its own library, and run it in the memory of one layer.

    Quantised weights are decoded, so they need none of their runtimes. No code of the checkpoint's is run.
    """
    from tensorcheck.commands.probe import probe  # which imports NumPy
    from tensorcheck.commands.probe.options import ProbeOptions, running_dtype

    words = None if text_file is None else _read(text_file)
    asked = ProbeOptions(adapter=adapter, dtype=running_dtype(dtype), text=words, max_mean=max_mean)
    inputs = [path for path in (model, against, adapter, text_file) if path]
    return conclude(job.run(inputs, partial(probe, model, against, asked, job.ignore)))


def _read(path: str) -> str:
    try:
        return text_of(locate(path).read(limits.MAX_TOKENIZER_BYTES, "bytes in a text")).replace("\r\n", "\n")
    except ReadError as error:
        raise error.at(public(path)) from None
    except ValueError as error:
        raise TensorcheckError(f"--text: {public(path)} {error}") from None
