"""Scans arrays where they lie."""

from collections import defaultdict
from itertools import groupby
from typing import cast

from tensorcheck import devices
from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.commands.scan.runner import RuleRunner
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.execution import measure
from tensorcheck.execution.bundles import Bundle
from tensorcheck.execution.reread import Rereader
from tensorcheck.execution.run import Reader
from tensorcheck.records import CheckpointReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.roles import is_token_table
from tensorcheck.storage.arrays import Memory


def scan_arrays(scanner: Scanner, live: Checkpoint, choice: devices.Choice) -> CheckpointReport:
    runner, selected = RuleRunner(live, scanner.policy), scanner.selection.of(list(live.tensors.values()))
    scanner.meter.total += (size := sum(tensor.size for tensor in selected))
    if not scanner.header_only:
        _read(scanner.reader, choice, runner, selected)
    runner.record(None, size, selected)
    return runner.conclude(scanner.model_for(live), None, scanner.base_for(live))


def _read(reader: Reader, choice: devices.Choice, runner: RuleRunner, selected: list[Tensor]) -> None:
    memories = {cast(Memory, tensor.extents[0].source) for tensor in selected}
    gpus = set() if devices.as_npu(reader.device) else {memory.gpu for memory in memories} - {None}
    chosen = {gpu: devices.select(choice, gpu) for gpu in gpus}

    def read(tensors: list[Tensor], gpu: int | None, is_on_gpu: bool) -> None:
        threads = 0 if is_on_gpu else reader.threads  # there is nothing for the host to feed
        there = Reader(chosen.get(gpu, reader.device), threads, reader.meter)
        size, in_turn = measure.task_bytes(there.device, tensors[0]), measure.ordered(tensors)
        results = there.run(measure.summarise, measure.tiles_of(in_turn, size, is_token_table), size)
        runner.take(measure.merged_in_bundles(there, in_turn, results), Rereader(reader), None)

    in_place: dict[Memory, list[Tensor]] = defaultdict(list)
    for memory, neighbours in groupby(selected, lambda tensor: cast(Memory, tensor.extents[0].source)):
        device, tensors = chosen.get(memory.gpu, reader.device), list(neighbours)
        if memory.gpu is None or device.name == "cuda":  # so that none is copied to the host
            dense = (memory.array(tensor) for tensor in tensors if tensor.is_dense)
            tensors = measure.in_bundles(tensors, device.task_bytes(next(dense, None)))
        for tensor in tensors:
            array = memory.array(tensor)
            if isinstance(tensor, Bundle) or ((readable := device.adopt(array)) is array and tensor.is_dense):
                in_place[memory].append(tensor)
            else:
                read(
                    [Memory(readable.gpu, readable).tensor(tensor.name, readable)], memory.gpu, readable.gpu is not None
                )
    for memory, tensors in in_place.items():  # together, so that small arrays share tasks
        read(tensors, memory.gpu, memory.gpu is not None)
