"""Scans arrays where they lie."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tensorcheck import devices
from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.commands.scan.runner import RuleRunner
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.execution.measure import measure
from tensorcheck.execution.reread import Rereader
from tensorcheck.execution.run import Reader
from tensorcheck.interop.arrays import as_array
from tensorcheck.records import CheckpointReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.roles import is_token_table
from tensorcheck.storage.arrays import Array, Memory


def scan_arrays(scanner: Scanner, given: Mapping[str, Any], choice: devices.Choice) -> CheckpointReport:
    checkpoint, arrays = Checkpoint(None), dict[str, Array]()
    memories: dict[int | None, Memory] = {}
    for name, x in given.items():
        is_taken = scanner.selection.takes(str(name))
        try:
            array = _named_array(name, x)
        except TypeError:
            if is_taken:
                raise
            continue  # what is left out need not be an array
        memory = memories.get(array.gpu) or memories.setdefault(array.gpu, Memory(array.gpu, arrays))
        checkpoint.tensors[name] = memory.tensor(name, array)
        if is_taken:
            arrays[name] = array
    runner, selected = RuleRunner(checkpoint, scanner.policy), [checkpoint.tensors[name] for name in arrays]
    scanner.meter.total = size = sum(tensor.size for tensor in selected)
    if not scanner.header_only:
        _read(scanner.reader, choice, runner, arrays)
    runner.record(None, size, selected)
    return runner.conclude(scanner.model_for(checkpoint), None, scanner.base_for(checkpoint))


def _read(reader: Reader, choice: devices.Choice, runner: RuleRunner, arrays: Mapping[str, Array]) -> None:
    gpus = set() if devices.as_npu(reader.device) else {array.gpu for array in arrays.values()} - {None}
    chosen = {gpu: devices.select(choice, gpu) for gpu in gpus}

    def read(tensors: list[Tensor], gpu: int | None, is_on_gpu: bool) -> None:
        threads = 0 if is_on_gpu else reader.threads  # there is nothing for the host to feed
        there = Reader(chosen.get(gpu, reader.device), threads, reader.meter)
        runner.take(measure(there, tensors, is_token_table), Rereader(reader), None)

    in_place: dict[int | None, list[Tensor]] = defaultdict(list)
    for name, array in arrays.items():
        readable, tensor = chosen.get(array.gpu, reader.device).adopt(array), runner.checkpoint.tensors[name]
        if readable is array and tensor.is_dense:
            in_place[array.gpu].append(tensor)
        else:
            read([Memory(readable.gpu, readable).tensor(name, readable)], array.gpu, readable.gpu is not None)
    for gpu, tensors in in_place.items():  # together, so that small arrays share tasks
        read(tensors, gpu, gpu is not None)


def _named_array(name: str, x: Any) -> Array:
    if not isinstance(name, str):
        raise TypeError(f"the names of arrays must be strings, not {name!r}")
    try:
        return as_array(x)
    except TypeError as error:
        raise TypeError(f"cannot scan {name!r}: {error}") from error
