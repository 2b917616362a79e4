"""Kernels that evaluate basis functions on `bins`, (columns, rows) uint8. Other per-row arrays are (rows,) float32.

A kernel visits only the rows in its `blocks`: row ranges of one arm and one stage that fit in the processor's cache.
Arrays are sliced before the loop over a block's rows, since that loop vectorises only if it counts from zero.
"""

from typing import Any

import numpy as np

from chainlift.bayesian import basis
from chainlift.bayesian.basis import BIN_COUNT, BINS_PER_UNIT, FORM, MAX_DEGREE, PROJECTION_NORM, SIGMOID
from chainlift.bayesian.jit import approximate_tanh, inline_kernel, kernel

BLOCK = np.dtype([("arm", "i8"), ("stage", "i8"), ("start", "i8"), ("stop", "i8")])
MAX_BLOCK_ROWS = 1024


def make_blocks(start: int, stop: int, arm: int = 0, stage_count: int = 1) -> np.ndarray:
    """Return blocks that cover the rows from `start` to `stop` once per stage."""
    ranges = [(first, min(first + MAX_BLOCK_ROWS, stop)) for first in range(start, stop, MAX_BLOCK_ROWS)]
    return np.array([(arm, stage, *bounds) for bounds in ranges for stage in range(stage_count)], BLOCK)


@inline_kernel
def project_bins(bins: np.ndarray, projection: np.ndarray, start: int, stop: int, buffer: np.ndarray) -> np.ndarray:
    """Return the bins along `projection` of the rows from `start` to `stop`, as a view of `bins` or of `buffer`."""
    first, second = bins[projection[basis.COLUMN]][start:stop], bins[projection[basis.SECOND_COLUMN]][start:stop]
    if projection[basis.SECOND_WEIGHT] == 0:
        return first
    weight, second_weight = np.int32(projection[basis.WEIGHT]), np.int32(projection[basis.SECOND_WEIGHT])
    offset = np.int32(PROJECTION_NORM // 2 + BIN_COUNT // 2 * (PROJECTION_NORM - weight - second_weight))
    for row in range(len(first)):
        projected = np.int32(np.int32(first[row]) * weight + np.int32(second[row]) * second_weight + offset)
        buffer[row] = min(max(np.int32(projected // PROJECTION_NORM), np.int32(0)), np.int32(BIN_COUNT - 1))
    return buffer[: len(first)]


@inline_kernel
def multiply_by_factor(out: np.ndarray, parent: np.ndarray, bins: np.ndarray, factor: Any, blocks: np.ndarray) -> None:
    """Write `parent` times one `factor` to `out`, which must be another array."""
    buffer = np.empty(MAX_BLOCK_ROWS, np.uint8)
    offset, slope = np.float32(basis.FORM_OFFSET[factor[FORM]]), np.float32(basis.FORM_SLOPE[factor[FORM]])
    inverse_bandwidth = np.float32(basis.INVERSE_BANDWIDTH[factor[SIGMOID]] / BINS_PER_UNIT)
    threshold = np.float32((basis.THRESHOLD[factor[SIGMOID]] - basis.BIN_CENTERS[0]) * BINS_PER_UNIT)
    for block in blocks:
        product, values = out[block.start : block.stop], parent[block.start :]
        projected = project_bins(bins, factor, block.start, block.stop, buffer)
        if factor[SIGMOID] < BIN_COUNT:  # a hard split
            for row in range(len(product)):
                product[row] = values[row] * (
                    offset + slope if np.float32(projected[row]) > threshold else offset - slope
                )
        else:
            for row in range(len(product)):
                sigmoid = approximate_tanh(inverse_bandwidth * (np.float32(projected[row]) - threshold))
                product[row] = values[row] * (offset + slope * sigmoid)


@inline_kernel
def make_workspace(row_count: int) -> np.ndarray:
    """Return (MAX_DEGREE + 1, rows), whose row d is for the product of d factors. Row 0 is the empty product."""
    products = np.empty((MAX_DEGREE + 1, row_count), np.float32)
    for row in range(row_count):
        products[0, row] = 1
    return products


@inline_kernel
def evaluate_function(products: np.ndarray, bins: np.ndarray, function: Any, blocks: np.ndarray) -> np.ndarray:
    """Fill the workspace `products` with the partial products of a basis `function`, and return the whole one."""
    for index in range(function.degree):
        multiply_by_factor(products[index + 1], products[index], bins, function.factors[index], blocks)
    return products[function.degree]


@kernel
def evaluate_functions(bins: np.ndarray, functions: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return the values of the basis `functions`, (functions, rows). `blocks` must cover every row."""
    values, products = np.empty((len(functions), bins.shape[1]), np.float32), make_workspace(bins.shape[1])
    for index in range(len(functions)):
        product, out = evaluate_function(products, bins, functions[index], blocks), values[index]
        for row in range(len(out)):
            out[row] = product[row]
    return values


@kernel
def accumulate_functions(total: np.ndarray, bins: np.ndarray, functions: np.ndarray, blocks: np.ndarray) -> None:
    """Add each of the basis `functions`, times its coefficient, to `total`."""
    products = make_workspace(len(total))
    for function in functions:
        values = evaluate_function(products, bins, function, blocks)
        for block in blocks:
            block_total, block_values = total[block.start : block.stop], values[block.start :]
            coefficient = np.float32(function.coefficient)
            for row in range(len(block_total)):
                block_total[row] += coefficient * block_values[row]
