"""The scan kernel: reads each segment through a small buffer, and summarises it in blocks that fit the L1 cache."""

from tensorcheck import system
from tensorcheck.devices.base import READ_BYTES, Segment
from tensorcheck.devices.cpu.device import BLOCK_BYTES, Scan, Steps
from tensorcheck.devices.cpu.kernels.intrinsics import call_at, call_read_file
from tensorcheck.devices.cpu.meter import Blocks
from tensorcheck.devices.jit import Function, blocks, inline
from tensorcheck.devices.jit.intrinsics import load, store
from tensorcheck.dtypes import F64, DType
from tensorcheck.formulas.scalar import larger, smaller
from tensorcheck.formulas.statistics import merge
from tensorcheck.statistics import SUMMARY_BYTES

CRC_MASK = 0xFFFFFFFF  # the upper half of the register is undefined
SEGMENT = Segment(0, 0, 0, 0)
read_at = call_read_file if system.READS_ARE_OVERLAPPED else call_at
SCAN = Scan._make([0] * len(Scan._fields))
BLOCKS = Blocks._make([0] * len(Blocks._fields))
STEPS = Steps._make([0] * len(Steps._fields))


def kernel(extremum: DType) -> Function:
    """Returns 0, or what a read or `on_read` failed with. Without a descriptor, the segments' offsets are addresses.

    One kernel serves all dtypes whose extrema have the same 64-bit type, since the rest is up to its `Steps`.
    """
    empty = blocks.empty_summary(extremum)

    def scan(record: int) -> int:
        given = load(record, 0, SCAN)
        buffer, bits, row_norms = given.buffer, given.bits, given.row_norms
        steps, width = load(given.steps, 0, STEPS), (bits + 7) >> 3
        block = BLOCK_BYTES // width
        most = block if steps.decode else READ_BYTES // width
        for i in range(given.segment_count):
            segment, out = load(given.segments, i, SEGMENT), given.summaries + i * SUMMARY_BYTES
            step = larger(most // segment.row, 1) * segment.row if segment.row else most
            summary, done, crc = empty, 0, 0
            while done < segment.length:  # a range with a variable step can raise, which needs Numba's runtime
                count, address = smaller(step, segment.length - done), segment.offset + (done * bits >> 3)
                size = count * bits >> 3
                if given.descriptor >= 0:
                    status = read_fully(steps.read, given.descriptor, buffer, size, address)
                    if steps.on_read and not status:
                        status = call_at(steps.on_read, address, size, 0, 0)
                    if status:
                        return status
                    address = buffer
                if steps.crc:
                    crc = call_at(steps.crc, crc, address, size, 0) & CRC_MASK
                if steps.decode:
                    call_at(steps.decode, segment.offset, segment.first + done, count, buffer)
                    address = buffer
                if steps.unpack:
                    address = call_at(steps.unpack, address, count, buffer + READ_BYTES, 0)
                start = 0
                while start < count:
                    first, length = segment.first + done + start, smaller(block, count - start)
                    call_at(steps.summarise, address + start * width, first, length, out)
                    summary, start = merge(summary, load(out, 0, empty)), start + length
                if segment.row:
                    call_at(steps.row_norms, address, count // segment.row, segment.row, row_norms)
                    row_norms += count // segment.row * 8
                done += count
            store(out, 0, summary)
            store(given.crcs, i, crc)
        return 0

    return scan


def summarise_blocks() -> Function:
    """Leaves a summary for each of some blocks of an array in memory, so that threads can share the array out."""

    def kernel(first_block: int, stop_block: int, record: int) -> int:
        given = load(record, 0, BLOCKS)
        block = BLOCK_BYTES // given.width
        for i in range(first_block, stop_block):
            first, out = i * block, given.summaries + i * SUMMARY_BYTES
            call_at(given.summarise, given.address + i * BLOCK_BYTES, first, smaller(block, given.length - first), out)
        return 0

    return kernel


def merge_summaries() -> Function:
    """Leaves the summary of consecutive blocks of floats in the place of the first block's."""
    empty = blocks.empty_summary(F64)

    def kernel(summaries: int, count: int) -> int:
        summary = empty
        for i in range(count):
            summary = merge(summary, load(summaries, i, empty))
        store(summaries, 0, summary)
        return 0

    return kernel


@inline
def read_fully(read: int, descriptor: int, buffer: int, size: int, offset: int) -> int:
    """Reads `size` bytes. Gives 0 on success, 1 if the file ended, and -1 if `last_read_error` has an error."""
    done = 0
    while done < size:
        got = read_at(read, descriptor, buffer + done, size - done, offset + done)
        if got <= 0:
            return 1 if got == 0 else -1
        done += got
    return 0
