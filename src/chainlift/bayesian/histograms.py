"""Histograms of the derivatives along projections, which take most of a sweep's time. They may use several threads.

The names of sums are those of `marginal_likelihood`.
"""

import numpy as np
from numba import prange

from chainlift.bayesian.basis import BIN_COUNT
from chainlift.bayesian.basis_kernels import MAX_BLOCK_ROWS, project_bins
from chainlift.bayesian.jit import add_float4, inline_kernel, kernel, parallel_kernel

_BLOCKS_PER_SHARD, _MAX_SHARDS = 24, 8


@inline_kernel
def build_histograms(
    bins: np.ndarray,
    projections: np.ndarray,
    parent: np.ndarray,
    derivatives: np.ndarray,  # g and h, (2, rows)
    blocks: np.ndarray,
    thread_count: int | None,  # from `claim_threads`, which has set it; with None, only the serial version is compiled
) -> np.ndarray:
    """Return histograms of gp, hp and hpp, (projections, 3, bins).

    The shards of rows, and the order in which they are added, do not depend on `thread_count`, so neither does the sum.
    """
    shards = np.empty((count_shards(len(blocks)), len(projections), 3, BIN_COUNT), np.float32)
    if thread_count is None:
        _fill_shards_serially(shards, bins, projections, parent, derivatives, blocks)
    else:
        _fill_shards_in_parallel(shards, bins, projections, parent, derivatives, blocks)
    flat = shards.reshape(len(shards), -1)
    for shard in range(1, len(shards)):
        for index in range(flat.shape[1]):
            flat[0, index] += flat[shard, index]
    return shards[0]


@inline_kernel
def count_shards(block_count: int) -> int:
    return min(max(round(block_count / _BLOCKS_PER_SHARD), 1), _MAX_SHARDS)


def _fill_shards(
    shards: np.ndarray,
    bins: np.ndarray,
    projections: np.ndarray,
    parent: np.ndarray,
    derivatives: np.ndarray,
    blocks: np.ndarray,
) -> None:
    for shard in prange(len(shards)):
        start, stop = np.int64(shard) * len(blocks) // len(shards), (np.int64(shard) + 1) * len(blocks) // len(shards)
        _fill_histograms(shards[shard], bins, projections, parent, derivatives, blocks[start:stop])


_fill_shards_serially, _fill_shards_in_parallel = inline_kernel(_fill_shards), parallel_kernel(_fill_shards)


@kernel
def _fill_histograms(
    histograms: np.ndarray,
    bins: np.ndarray,
    projections: np.ndarray,
    parent: np.ndarray,
    derivatives: np.ndarray,
    blocks: np.ndarray,
) -> None:
    # Consecutive rows go to four different replicas, so that additions to one bin do not wait for each other.
    replicas = np.zeros((len(projections), 4 * BIN_COUNT, 4), np.float32)
    addends, buffer = np.empty((MAX_BLOCK_ROWS, 4), np.float32), np.empty(MAX_BLOCK_ROWS, np.uint8)
    flat = addends.reshape(4 * MAX_BLOCK_ROWS)  # a row's fourth addend only pads the SIMD vector
    for block in blocks:
        rows = slice(block.start, block.stop)
        values, gradient, hessian = parent[rows], derivatives[0][rows], derivatives[1][rows]
        for row in range(len(values)):
            p, g, h = values[row], gradient[row], hessian[row]
            flat[4 * row], flat[4 * row + 1], flat[4 * row + 2], flat[4 * row + 3] = g * p, h * p, h * p * p, h
        for index in range(len(projections)):
            projected, sums = project_bins(bins, projections[index], block.start, block.stop, buffer), replicas[index]
            for row in range(len(projected)):
                add_float4(sums, 4 * projected[row] + (row & 3), addends, row)
    for index in range(len(projections)):
        sums = replicas[index]
        for bin_index in range(BIN_COUNT):
            for replica in range(1, 4):
                add_float4(sums, 4 * bin_index, sums, 4 * bin_index + replica)
            for statistic in range(3):
                histograms[index, statistic, bin_index] = sums[4 * bin_index, statistic]
