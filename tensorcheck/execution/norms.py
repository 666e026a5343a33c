"""The L2 norms of many arrays, planned once and computed again and again."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from tensorcheck import devices
from tensorcheck.devices.batch import Batch
from tensorcheck.dtypes import F64, DType
from tensorcheck.formulas import pnorm
from tensorcheck.storage.arrays import Array


class Norms(NamedTuple):
    """In the order of the arrays."""

    norms: list[float]
    is_finite: list[bool]  # whether all its values are


class NormPlan:
    """Computes the norms of a set of arrays, and tells whether each array is finite.

    Float64 holds any sum of squares of a narrower dtype, so a norm is finite exactly if its values are.
    F64 and C128 take two passes. The first finds the largest magnitude, which tells that and keeps squares in range.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        kinds = defaultdict[tuple[int | None, DType, bool], list[int]](list)
        arrays = [x.permuted(order) if (order := x.memory_order) else x for x in arrays]
        for number, x in enumerate(arrays):
            kinds[x.gpu, x.dtype, x.is_dense].append(number)
        self.places = defaultdict[int | None, list[tuple[Batch, list[int]]]](list)
        for (gpu, _, _), numbers in kinds.items():
            self.places[gpu].append((Batch([arrays[number] for number in numbers]), numbers))
        # Where each array's norm lies among the results, and where the number that tells whether it is finite does.
        self.norm_at, self.test_at, free = [0] * len(arrays), [0] * len(arrays), 0
        for batch, numbers in chain(*self.places.values()):
            for place, number in enumerate(numbers, free):
                self.norm_at[number], self.test_at[number] = place, place + _results(batch) - batch.rows
            free += _results(batch)

    def move(self, addresses: Sequence[int]) -> None:
        for batch, numbers in chain(*self.places.values()):
            batch.move(list(map(addresses.__getitem__, numbers)))

    def start(self, threads: int) -> Callable[[], Norms]:
        """Queues the work of each GPU, and does that of the host. The function that it returns waits for the GPUs."""
        deliveries = [self._start(gpu, [batch for batch, _ in own], threads) for gpu, own in self.places.items()]

        def finish() -> Norms:
            results = [*chain(*(delivered() for delivered in deliveries))]
            tests = map(results.__getitem__, self.test_at)
            return Norms(list(map(results.__getitem__, self.norm_at)), list(map(math.isfinite, tests)))

        return finish

    @staticmethod
    def _start(gpu: int | None, batches: Sequence[Batch], threads: int) -> Callable[[], "array[float]"]:
        workspace = devices.select("auto", gpu).workspace(threads)
        with workspace:
            results = workspace.temporary(sum(map(_results, batches)))
            out = results.address
            for batch in batches:
                if batch.dtype.real is F64:
                    peaks = out + F64.size(batch.rows)
                    workspace.reduce_each(pnorm.LARGEST, batch, peaks)
                    workspace.reduce_each(pnorm.relative_whole_norm(2), batch, out, peaks)
                else:
                    workspace.reduce_each(pnorm.whole_norm(2), batch, out)
                out += F64.size(_results(batch))
            return workspace.deliver(results)


def _results(batch: Batch) -> int:
    return batch.rows * (2 if batch.dtype.real is F64 else 1)
