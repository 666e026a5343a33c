"""Summarises a running model's arrays on the stream that made them. The host waits only for the result."""

from collections.abc import Callable
from functools import lru_cache

from tensorcheck.devices.cuda.device import open_cuda, summarise_runs
from tensorcheck.devices.cuda.geometry import WARP, warp_values
from tensorcheck.devices.cuda.memory import Delivery, Queue
from tensorcheck.devices.meters import Floats, Meter, Summaries
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.devices.workspace import groups
from tensorcheck.dtypes import F32, DType
from tensorcheck.interop import driver
from tensorcheck.statistics import SUMMARY_BYTES

MOST_WARPS = 1 << 17  # whose summaries wait to be merged. They take 20 MB
BUSY_WARPS = 1536  # keep a large GPU busy, so a small array is shared among that many
ROUND_BYTES = 2048  # that a warp loads at once


class CudaMeter(Meter):
    """Launches a kernel for each array. Its warps leave their summaries in a buffer, which is merged when full."""

    def __init__(self, ordinal: int, stream: int) -> None:
        self.queue = Queue(open_cuda(ordinal).gpu, stream or driver.DEFAULT_STREAM)
        self.launchers: dict[DType, Callable[..., None]] = {}
        self.free = self.end = 0  # the addresses between which the buffer has room
        self.unmerged: list[Floats] = []
        self.addresses: list[int] = []  # of their warps' summaries
        self.warps: list[int] = []
        self.deliveries: list[tuple[list[Floats], Delivery]] = []

    def read(self, array: Floats, address: int) -> None:
        dtype, count = array.dtype, array.count
        share, warps = _share_out(dtype, count)
        with self.queue.gpu:
            if dtype not in self.launchers:
                kernel = Kernel("cuda.kernels.scan:summarise_array", (dtype,))
                self.launchers[dtype] = self.queue.launcher(kernel, (int, int, int, int))
            if self.free + warps * SUMMARY_BYTES > self.end:
                self._merge()
                size = max(warps, MOST_WARPS) * SUMMARY_BYTES
                self.free = self.queue.allocate(size)
                self.end = self.free + size
            self.launchers[dtype](warps * WARP, address, count, share, self.free)
        self.unmerged.append(array)
        self.addresses.append(self.free)
        self.warps.append(warps)
        self.free += warps * SUMMARY_BYTES

    def finish(self) -> Callable[[], list[Summaries]]:
        self._merge()
        return lambda: [Summaries(arrays, delivery.data()) for arrays, delivery in self.deliveries]

    def _merge(self) -> None:
        """Sends a summary of each array to the host, and frees the buffer."""
        self.free = self.end = 0
        with self.queue:
            if self.unmerged:
                merged = summarise_runs(self.queue, F32, self.addresses, self.warps)
                self.deliveries.append((self.unmerged, Delivery(self.queue, merged, len(self.warps) * SUMMARY_BYTES)))
        self.unmerged, self.addresses, self.warps = [], [], []


@lru_cache(1024)
def _share_out(dtype: DType, count: int) -> tuple[int, int]:
    """Gives how many of an array's values each warp summarises, and how many warps that takes."""
    at_once = ROUND_BYTES // dtype.size(1)
    share = min(groups(count, BUSY_WARPS * at_once) * at_once, warp_values(dtype))
    return share, groups(count, share)
