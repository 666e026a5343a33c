"""Measures the arrays of a live object where they lie."""

from collections import defaultdict
from itertools import groupby
from typing import cast

from tensorcheck import devices
from tensorcheck.execution import summaries
from tensorcheck.execution.bundles import Bundle, bundled
from tensorcheck.execution.measure import FileStatistics, Statistics, Wanted
from tensorcheck.execution.reread import Rereader
from tensorcheck.execution.run import Reader
from tensorcheck.execution.tables import PackedRows, rows_of, table_of
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.arrays import Memory


def measure_arrays(tensors: list[Tensor], reader: Reader, choice: devices.Choice, wanted: Wanted) -> Statistics:
    unread = FileStatistics(None, sum(tensor.size for tensor in tensors), tensors)
    reader.counter.total += unread.size
    if not wanted.values:
        return Statistics([unread])
    rows = _rows(tensors, reader, choice, set(wanted.row_norms(tensors)))
    table = table_of(reader, tensors, rows.items(), wanted.flush_bands)
    return Statistics([unread._replace(table=table, values=Rereader(reader))])


def _rows(
    tensors: list[Tensor], reader: Reader, choice: devices.Choice, with_rows: set[Tensor]
) -> dict[Tensor, PackedRows]:
    gpus = set() if devices.as_npu(reader.device) else {_memory_of(tensor).gpu for tensor in tensors} - {None}
    chosen = {gpu: devices.select(choice, gpu) for gpu in gpus}

    def read(some: list[Tensor], apart: set[Tensor], gpu: int | None, is_on_gpu: bool) -> dict[Tensor, PackedRows]:
        threads = 0 if is_on_gpu else reader.threads  # there is nothing for the host to feed
        there = Reader(chosen.get(gpu, reader.device), threads, reader.counter)
        planned, results = summaries.read_all(there, some, apart)
        return dict(rows_of(there, planned, results, apart, {}))

    rows, in_place = dict[Tensor, PackedRows](), defaultdict[Memory, list[Tensor]](list)
    for memory, run in groupby(tensors, _memory_of):
        device, neighbours = chosen.get(memory.gpu, reader.device), list(run)
        if memory.gpu is None or device.name == "cuda":  # so that none is copied to the host
            dense = (memory.array(tensor) for tensor in neighbours if tensor.is_dense)
            neighbours = bundled(neighbours, device.task_bytes(next(dense, None)), with_rows)
        for tensor in neighbours:
            array = memory.array(tensor)
            readable = array if isinstance(tensor, Bundle) else device.adopt(array)
            if readable is array and (tensor.is_dense or tensor.stored_axes()):
                in_place[memory].append(tensor)
            else:
                copy = Memory(readable.gpu, readable).tensor(tensor.name, readable)
                apart = {copy} if tensor in with_rows else set()
                rows[tensor] = read([copy], apart, memory.gpu, readable.gpu is not None)[copy]
    for memory, some in in_place.items():  # together, so that small arrays share tasks
        rows |= read(some, with_rows, memory.gpu, memory.gpu is not None)
    return rows


def _memory_of(tensor: Tensor) -> Memory:
    return cast(Memory, tensor.extents[0].source)
