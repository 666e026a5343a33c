"""Scans arrays where they lie."""

from collections import defaultdict
from collections.abc import Mapping
from typing import cast

from tensorcheck import devices
from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.commands.scan.runner import RuleRunner
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.execution.measure import measure
from tensorcheck.execution.reread import Rereader
from tensorcheck.execution.run import Reader
from tensorcheck.records import CheckpointReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.roles import is_token_table
from tensorcheck.storage.arrays import Array, Memory


def scan_arrays(scanner: Scanner, live: Checkpoint, choice: devices.Choice) -> CheckpointReport:
    runner, selected = RuleRunner(live, scanner.policy), scanner.selection.of(list(live.tensors.values()))
    scanner.meter.total += (size := sum(tensor.size for tensor in selected))
    if not scanner.header_only:
        arrays = {tensor.name: cast(Memory, tensor.extents[0].source).array(tensor) for tensor in selected}
        _read(scanner.reader, choice, runner, arrays)
    runner.record(None, size, selected)
    return runner.conclude(scanner.model_for(live), None, scanner.base_for(live))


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
