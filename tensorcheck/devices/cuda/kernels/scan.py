"""The scan kernels. One warp summarises one block of values, merges one group of summaries, or measures one row."""

import math
from typing import Any, NamedTuple

import numpy as np

from tensorcheck import dtypes
from tensorcheck.devices.cuda.geometry import MERGE_FAN_IN, WARP, Run, warp_values
from tensorcheck.devices.cuda.kernels import bounded
from tensorcheck.devices.cuda.kernels.loops import across_warp, lane_number, loop, store_once, warp_number, wide_loop
from tensorcheck.devices.jit import Function, blocks, codec, inline
from tensorcheck.devices.jit.intrinsics import load
from tensorcheck.devices.jit.tables import finder
from tensorcheck.dtypes import DType
from tensorcheck.formulas import Fold
from tensorcheck.formulas.scalar import larger, smaller
from tensorcheck.formulas.statistics import NO_SUMS, Census, Sums, finite_census, merge, merge_sums, rough_sums

RUN = Run(0, 0, 0, 0)
find_run = finder(RUN)


def summarise_values(dtype: DType) -> Function:
    summary_of, share = warp_summariser(dtype, finds_zero_runs=True), warp_values(dtype)

    @bounded(blocks=6)
    def kernel(runs: int, run_count: int, warps: int, summaries: int) -> None:
        warp = warp_number()
        if warp < warps:
            store_once(summaries, warp, summary_of(warp, run_of(warp, runs, run_count), share))

    return kernel


def summarise_array(dtype: DType) -> Function:
    """The same for one array of a running model, which needs no table to be copied to the GPU.

    It skips runs of zeros, which a warp follows one value at a time. Most gradients have whole rows of them.
    """
    summary_of = warp_summariser(dtype, finds_zero_runs=False)

    @bounded(blocks=6)
    def kernel(address: int, count: int, share: int, summaries: int) -> None:
        warp = warp_number()
        if warp * share < count:
            store_once(summaries, warp, summary_of(warp, Run(address, 0, count, 0), share))

    return kernel


def warp_summariser(dtype: DType, finds_zero_runs: bool) -> Function:
    """`summary_of(warp, run, share)`: that of a warp's share of the run's values, which is at most `warp_values`."""
    bits = dtype.bits
    fits_float32 = bits <= 16 or dtype is dtypes.F32
    summarise = blocks.summariser(dtype, loop, surveyor(dtype) if fits_float32 else None, finds_zero_runs)

    @inline
    def summary_of(warp: int, run: Run, share: int) -> Any:
        start = (warp - run.first_warp) * share
        return summarise(run.address + (start * bits >> 3), run.first + start, smaller(share, run.length - start))

    return summary_of


def merge_summaries(dtype: DType) -> Function:
    empty, merge_lanes = blocks.empty_summary(dtype), across_warp(merge)

    def kernel(runs: int, run_count: int, warps: int, summaries: int) -> None:
        warp = warp_number()
        if warp < warps:
            run = run_of(warp, runs, run_count)
            start = (warp - run.first_warp) * MERGE_FAN_IN
            stop = smaller(start + MERGE_FAN_IN, run.length)
            per_lane = (stop - start + WARP - 1) // WARP
            summary, mine = empty, start + lane_number() * per_lane
            for i in range(mine, smaller(mine + per_lane, stop)):
                summary = merge(summary, load(run.address, i, empty))
            store_once(summaries, warp, merge_lanes(summary))

    return kernel


def row_norms(dtype: DType) -> Function:
    bits, row_norm = dtype.bits, blocks.row_norm(dtype, wide_loop)

    @bounded(blocks=8)
    def kernel(address: int, rows: int, length: int, norms: int) -> None:
        row = warp_number()
        if row < rows:
            store_once(norms, row, row_norm(address + (row * length * bits >> 3), length))

    return kernel


@inline
def run_of(warp: int, runs: int, run_count: int) -> Any:
    return load(runs, find_run(warp, runs, run_count), RUN)


class RoughSummary(NamedTuple):
    """All in float32, until the sums of a few loads join a lane's float64 ones. Void if a value is not finite."""

    low: Any
    high: Any
    zeros: Any
    sums: Sums


@inline
def lift_rough(value: float, _position: int, _context: float) -> RoughSummary:
    x: Any = np.float32(value)
    return RoughSummary(x, x, np.float32(1) if x == np.float32(0) else np.float32(0), rough_sums(x))


@inline
def merge_rough(a: RoughSummary, b: RoughSummary) -> RoughSummary:
    return RoughSummary(smaller(a.low, b.low), larger(a.high, b.high), a.zeros + b.zeros, merge_sums(a.sums, b.sums))


def surveyor(dtype: DType) -> Function:
    """The tuned path. The sum of the magnitudes reveals any NaN or Inf."""
    blank = RoughSummary(np.float32(math.inf), np.float32(-math.inf), np.float32(0), NO_SUMS)
    take_rough, exact = wide_loop(dtype, Fold(blank, lift_rough, merge_rough)), codec.exact_type(dtype)

    @inline
    def survey(address: int, first: int, count: int) -> tuple[bool, Census, Sums]:
        low, high, zeros, sums = take_rough(address, first, count, 0.0)
        return (count > 0) & (sums.absolute < math.inf), finite_census(int(zeros), exact(low), exact(high)), sums

    return survey
