"""Runs a model, and says where it goes wrong."""

import os
from typing import Any

from tensorcheck import devices
from tensorcheck.api.arguments import Globs, Path, bound, globs, optional_path
from tensorcheck.commands import probe as command
from tensorcheck.commands.probe.options import ProbeOptions, running_dtype
from tensorcheck.execution.run import Progress, reading
from tensorcheck.paths import as_typed
from tensorcheck.records.probing import ProbeReport


def probe(
    model: Any,
    *,
    against: Any = None,
    adapter: Path | None = None,
    inputs: Any = None,
    dtype: str = "F32",
    text: str | None = None,
    max_mean: float | None = None,
    ignore: Globs = (),
    device: devices.Choice = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> ProbeReport:
    """Runs a model at a path or a URL in the memory of one layer, or a live torch module where it lies.

    `against` is a reference of either kind, and `adapter` a LoRA to apply to that. `inputs` are a tensor, a tuple of
    arguments, or a mapping of named ones. Without those it runs `text`, which is the text itself, or a built-in one.
    `dtype` is that in which a saved model runs. With `max_mean`, only that bound on the mean KL counts.
    """
    sides: tuple[Any, Any] = _side(model), None if against is None else _side(against)
    most = bound("max_mean", max_mean, may_be_inf=True)
    adapter = optional_path(adapter)
    options = ProbeOptions(adapter=adapter, dtype=running_dtype(dtype), text=text, max_mean=most, inputs=inputs)
    weights = (x for side in sides if hasattr(side, "parameters") for x in side.parameters())
    gpu = next((x.device.index for x in weights if x.is_cuda), None)
    paths = [path for path in (*sides, adapter) if isinstance(path, str)]
    with reading(paths, device, threads, progress, gpu=gpu) as reader:
        return command.probe(*sides, options, globs(ignore), reader)


def _side(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        return as_typed(given)
    if not hasattr(given, "named_modules"):
        raise TypeError(f"probe takes a path or a torch module, not {type(given).__name__}")
    return given
