"""Basis functions: products of sigmoid factors, each of which reads a projection of one or two binned columns."""

import numpy as np

BIN_COUNT = 256
BINS_PER_UNIT = 32  # columns have about unit scale, so the bins span four standard deviations on each side
BIN_CENTERS = (np.arange(BIN_COUNT) - BIN_COUNT / 2 + 0.5) / BINS_PER_UNIT

# A factor is a vector of six integers. The first four are its projection: axis-aligned if SECOND_WEIGHT is 0, and
# otherwise oblique. The two weights are fixed-point numbers, with the Euclidean norm PROJECTION_NORM.
COLUMN, SECOND_COLUMN, WEIGHT, SECOND_WEIGHT, FORM, SIGMOID = range(6)
PROJECTION_SIZE, PROJECTION_NORM = 4, 64
MAX_DEGREE = 3  # the degree of a basis function is its number of factors; degree 0 marks a free slot
# `scale` is the index of the coefficient's prior variance.
BASIS_FUNCTION = np.dtype(
    [("component", "i8"), ("scale", "i8"), ("coefficient", "f8"), ("degree", "i8"), ("factors", "i8", (MAX_DEGREE, 6))]
)

# A sigmoid is tanh(inverse_bandwidth * (x - threshold)). Bandwidth 0 is a hard split between two bins, and the last is
# nearly linear. The wider a sigmoid, the less its threshold matters, so the coarser its grid of thresholds.
_INVERSE_BANDWIDTH_GRID = np.array([640, 5, 2.2, 1.1, 0.5])
_THRESHOLD_GRIDS = [BIN_CENTERS + 0.5 / BINS_PER_UNIT, *(np.linspace(-2, 2, count) for count in (41, 21, 17, 9))]
BANDWIDTH_COUNT, SIGMOID_COUNT = len(_THRESHOLD_GRIDS), sum(map(len, _THRESHOLD_GRIDS))
BANDWIDTH_INDEX = np.repeat(np.arange(BANDWIDTH_COUNT), [len(grid) for grid in _THRESHOLD_GRIDS])  # (sigmoids,)
INVERSE_BANDWIDTH, THRESHOLD = _INVERSE_BANDWIDTH_GRID[BANDWIDTH_INDEX], np.concatenate(_THRESHOLD_GRIDS)
SIGMOID_TABLE = np.tanh(INVERSE_BANDWIDTH[:, None] * (BIN_CENTERS - THRESHOLD[:, None])).astype(np.float32)

_NORMAL_DENSITY = np.exp(-(THRESHOLD**2) / 2)
THRESHOLD_PRIOR = _NORMAL_DENSITY / np.bincount(BANDWIDTH_INDEX, _NORMAL_DENSITY)[BANDWIDTH_INDEX]  # per bandwidth

# A factor's value is offset + slope * sigmoid. The forms are increasing (0 to 1), decreasing, and signed (-1 to 1).
FORM_OFFSET, FORM_SLOPE = np.array([0.5, 0.5, 0.0]), np.array([0.5, -0.5, 1.0])
FORM_COUNT = len(FORM_OFFSET)


def list_factors(functions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors of all basis `functions`, (factors, 6), and the index of the function of each factor."""
    function_index, factor_index = np.nonzero(np.arange(MAX_DEGREE) < functions["degree"][:, None])
    return functions["factors"][function_index, factor_index], function_index


def compute_float_bins(values: np.ndarray) -> np.ndarray:
    """Return the bin index of each value as a float, so that NaN stays NaN."""
    return (np.floor(values * BINS_PER_UNIT) + BIN_COUNT // 2).clip(0, BIN_COUNT - 1)


def compute_codes(features: np.ndarray, numeric_count: int) -> np.ndarray:
    """Return (features, rows): a category's own code, a number's bin, or `BIN_COUNT` for a missing number."""
    codes = features.T.copy()
    codes[:numeric_count] = np.fmin(compute_float_bins(codes[:numeric_count]), BIN_COUNT)
    return codes


def compute_bins(values: np.ndarray) -> np.ndarray:
    return compute_float_bins(values).astype(np.uint8)
