"""Summarises a running model's arrays on the stream that made them. The host waits only for the result."""

from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate

from tensorcheck.devices.cuda.device import open_cuda, summarise_runs
from tensorcheck.devices.cuda.geometry import WARP, warp_values
from tensorcheck.devices.cuda.memory import Delivery, Queue
from tensorcheck.devices.meters import Floats, Groups, Meter, Summaries
from tensorcheck.devices.runtime.buffers import table
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.dtypes import F32, DType
from tensorcheck.interop import driver
from tensorcheck.statistics import SUMMARY_BYTES

MOST_WARPS = 1 << 17  # whose summaries wait to be merged. They take 20 MB
ROOM_SHARE = 32  # arrays that wait may take up one part in so many of the GPU's memory


class CudaMeter(Meter):
    """Each warp leaves a summary, and those are merged now and then.

    Its flag lies on the GPU, which thus looks closely at a block that went wrong while its arrays are still there.
    """

    few_bytes = 512 << 20

    def __init__(self, ordinal: int, stream: int) -> None:
        self.gpu = open_cuda(ordinal).gpu
        self.room = self.gpu.memory // ROOM_SHARE
        self.queue, self.flag_queue = (Queue(self.gpu, stream or driver.DEFAULT_STREAM) for _ in range(2))
        with self.gpu:
            self.flag = self.flag_queue.upload_table(array("q", [0]))
        self.unmerged: list[Floats] = []
        self.addresses: list[int] = []  # of their warps' summaries
        self.warps: list[int] = []
        self.waiting_warps = 0
        self.deliveries: list[tuple[list[Floats], Delivery]] = []

    def finish(self) -> Callable[[], list[Summaries]]:
        with self.flag_queue:
            self._merge()
        return lambda: [Summaries(arrays, delivery.data()) for arrays, delivery in self.deliveries]

    def _read(self, groups: Groups) -> None:
        with self.gpu:
            for (dtype, if_set), arrays in groups.items():
                self._launch(dtype, arrays, if_set)
        if self.waiting_warps > MOST_WARPS:
            self._merge()

    def _launch(self, dtype: DType, arrays: Sequence[Floats], if_set: bool) -> None:
        share = warp_values(dtype)
        warps = [-(-x.count // share) for x in arrays]
        *firsts, total = accumulate(warps, initial=0)
        runs = table([(x.address, 0, x.count, first) for x, first in zip(arrays, firsts, strict=True)])
        summaries = self.queue.allocate(total * SUMMARY_BYTES)
        arguments = self.queue.upload_table(runs), len(arrays), total, summaries, self.flag, int(if_set)
        self.queue.launch(Kernel("cuda.kernels.scan:watch_values", (dtype,)), total * WARP, *arguments)
        self.unmerged += arrays
        self.addresses += [summaries + first * SUMMARY_BYTES for first in firsts]
        self.warps += warps
        self.waiting_warps += total

    def _merge(self) -> None:
        """Sends a summary of each array to the host, and frees those of the warps."""
        if self.unmerged:
            with self.queue:
                merged = summarise_runs(self.queue, F32, self.addresses, self.warps)
                self.deliveries.append((self.unmerged, Delivery(self.queue, merged, len(self.warps) * SUMMARY_BYTES)))
            self.unmerged, self.addresses, self.warps, self.waiting_warps = [], [], [], 0
