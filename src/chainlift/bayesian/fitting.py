"""From a dataset to predictors: choose the stages and the rows, run the chains, and compress their draws."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from chainlift.bayesian.calibration import calibrate_uplift, has_residual_propensity_correlation
from chainlift.bayesian.compression import Compressor
from chainlift.bayesian.links import AmountLink
from chainlift.bayesian.posterior import FitResult, Posterior
from chainlift.bayesian.propensity_index import PropensityIndex
from chainlift.bayesian.root_transform import restore_scale, transform_amounts
from chainlift.bayesian.schedule import ChainOutput, Schedule, run_chains
from chainlift.bayesian.training_data import ColumnLayout, TrainingData
from chainlift.data.dataset import Dataset, count_codes
from chainlift.predictors.base import Predictor
from chainlift.predictors.boosting import fit_pooled_mean
from chainlift.predictors.composites import CalibratedFunnel, ConstantPredictor

_ROWS_PER_MINORITY_ROW = 2.5  # beyond this ratio, rows with the majority outcome add little information
_MIN_MAJORITY_ROWS, _MIN_ROWS_PER_LEVEL = 20_000, 20  # the second is for the embeddings of the largest category
_POOLED_SUBSAMPLES = 3  # the rows that the chains draw their subsamples from, as a multiple of one subsample
_MAX_FEATURE_VALUES = 100_000_000  # in memory at once
_MIN_AMOUNTS = 5
# The sweeps of a chain, by its rows. Small data affords more, and large data needs fewer, as its draws vary less.
_SWEEP_ROW_COUNTS, _SWEEP_COUNTS = (10_000, 15_000, 300_000, 400_000), (300, 200, 200, 150)
# The fraction of the sweeps that a fit runs, by whether it starts warm and whether it is final.
_SWEEP_FRACTIONS = {(False, True): 1.0, (True, True): 0.4, (False, False): 0.3, (True, False): 0.1}
# From the second of these row counts, such fits run longer: few of them share the burn-in, as a holdout replaces folds.
_LONGER_ROW_COUNTS, _LONGER_FACTOR = (40_000, 100_000), 1.75
# A small dataset supports few basis functions, which need fewer rows to fit: one in this many, and at least this many.
_FULL_COMPRESSION, _COARSE_COMPRESSION, _MAX_COMPRESSION_ROWS = (12, 4_096), (20, 3_072), 8_192
_MAX_FUNCTIONS, _MAX_MINOR_FUNCTIONS = 500, 160  # of an expansion; of the amount's, where there is a funnel too
_ROWS_PER_COARSE_FUNCTION = 20
_PROBE_ROWS = 128
_MAX_STORED_COEFFICIENTS = 600_000  # over all draws


@dataclass(frozen=True)
class SamplerSettings:
    sweeps: int | None = None
    chains: int = 2
    flexibility: float = 1.0
    max_rows: int = 400_000
    keeps_draws: bool = True


_AMOUNT_SETTINGS = SamplerSettings(sweeps=100, chains=1, max_rows=100_000, keeps_draws=False)


def fit_posterior(
    dataset: Dataset, settings: SamplerSettings, seed: int, previous: FitResult | None = None, is_final: bool = True
) -> FitResult:
    """Fit the funnel and any amount together. The chains continue from `previous`, a fit to some of these rows.

    A fit that is not final only predicts a fold. It runs shorter chains, and keeps no draws.
    """
    rng = np.random.default_rng([seed, 6])
    if not dataset.weight.all():
        dataset = dataset[dataset.weight > 0]
    link, constant = _choose_link(dataset), _fit_constants(dataset)
    if dataset.value is not None and dataset.reached.all():
        if not link:
            return constant
        dataset = replace(dataset, reached=dataset.reached[:, :0])
    row_count = min(_choose_row_count(dataset, link), settings.max_rows, _MAX_FEATURE_VALUES // dataset.store.shape[1])
    dataset = dataset.sample_for_training(_POOLED_SUBSAMPLES * row_count, rng)
    with threadpool_limits(1, "blas"):  # or rounding, and with it every draw, would depend on the number of cores
        layout = ColumnLayout.from_dataset(dataset, PropensityIndex.fit(dataset, rng))
    keeps_draws = is_final and settings.keeps_draws
    rows_per_compression_row, min_rows = _FULL_COMPRESSION if keeps_draws else _COARSE_COMPRESSION
    compression_rows = min(max(len(dataset) // rows_per_compression_row, min_rows), _MAX_COMPRESSION_ROWS)
    features = _sample_compression_features(dataset, compression_rows, rng)
    # A state carries over only to a model of the same stages and columns.
    structure = np.array([dataset.stage_count, bool(link), *layout.level_counts])
    states = previous.chain_states if previous else ()
    starts = tuple(state for state in states if np.array_equal(state["structure"], structure))
    schedule = _choose_schedule(settings, min(row_count, len(dataset)), bool(starts), is_final)

    def sample_and_compress(training: Dataset, amount_link: AmountLink | None) -> tuple[FitResult, ChainOutput]:
        load_data = _make_data_loader(training, row_count, layout, amount_link)
        output = run_chains(load_data, schedule, features[:_PROBE_ROWS], rng, starts)
        return _compress_output(output, features, amount_link, constant, keeps_draws), output

    def run_fit(training: Dataset) -> tuple[FitResult, ChainOutput]:
        if link and (roots := transform_amounts(training, link)):
            result, output = sample_and_compress(*roots)
            if restored := restore_scale(result, training, link, rng):
                return restored, output
        return sample_and_compress(training, link)

    result, output = run_fit(dataset)
    # Inverse propensity weights add variance, and are needed only if the features do not explain the assignment.
    if dataset.has_design_propensity and has_residual_propensity_correlation(result, dataset):
        result, output = run_fit(replace(dataset, weight=dataset.compute_balanced_weight()))
    if dataset.arm_count > 1 and dataset.stage_count:
        calibration = calibrate_uplift(
            result.funnel, [draw for draws in output.draws for draw in draws[::2]], dataset, rng
        )
        result = replace(result, funnel=CalibratedFunnel(result.funnel, calibration))
    return replace(result, chain_states=tuple(snapshot | {"structure": structure} for snapshot in output.snapshots))


def fit_amount(dataset: Dataset, seed: int, is_final: bool) -> Predictor:
    """Fit the value given the last stage alone, for a model that has only a funnel of its own."""
    converted = dataset[dataset.reached[:, -1] & (dataset.weight > 0)]
    result = fit_posterior(converted, _AMOUNT_SETTINGS, seed, is_final=is_final)
    assert result.value
    return result.value


def _choose_link(dataset: Dataset) -> AmountLink | None:
    """Return None if there is no value, or if its amounts are too few or all equal."""
    if dataset.value is None:
        return None
    amounts, weight = dataset.value[dataset.reached[:, -1]], dataset.weight[dataset.reached[:, -1]]
    return AmountLink.from_amounts(amounts, weight) if len(amounts) >= _MIN_AMOUNTS and np.ptp(amounts) else None


def _fit_constants(dataset: Dataset) -> FitResult:
    """Return the predictors that stand in for the stages that are not sampled."""
    funnel = ConstantPredictor(np.ones((dataset.arm_count, dataset.stage_count)))
    if dataset.value is None:
        return FitResult(funnel)
    converted = dataset[dataset.reached[:, -1]]
    return FitResult(funnel, fit_pooled_mean(converted, np.asarray(converted.value)))


def _choose_row_count(dataset: Dataset, link: AmountLink | None) -> int:
    """Return the size of a subsample that omits only rows of the majority outcome, and no amount."""
    counts = count_codes(dataset.compute_depth())
    if link and counts.argmax() == dataset.stage_count:
        return len(dataset)
    minority_count = len(dataset) - counts.max()
    majority_count = max(_MIN_MAJORITY_ROWS, _MIN_ROWS_PER_LEVEL * max(dataset.cardinalities, default=0))
    return max(int(_ROWS_PER_MINORITY_ROW * minority_count), minority_count + majority_count)


def _choose_schedule(settings: SamplerSettings, row_count: int, is_warm: bool, is_final: bool) -> Schedule:
    size = row_count if is_final else max(row_count, _SWEEP_ROW_COUNTS[1])
    fraction = _SWEEP_FRACTIONS[is_warm, is_final] * np.interp(row_count, _LONGER_ROW_COUNTS, (1, _LONGER_FACTOR))
    sweeps = math.ceil((settings.sweeps or np.interp(size, _SWEEP_ROW_COUNTS, _SWEEP_COUNTS)) * min(fraction, 1))
    if settings.sweeps and is_final:
        sweeps = settings.sweeps
    return Schedule(settings.chains, sweeps, settings.flexibility, can_stop_early=settings.sweeps is None)


def _make_data_loader(
    dataset: Dataset, row_count: int, layout: ColumnLayout, link: AmountLink | None
) -> Callable[[np.random.Generator], TrainingData]:
    """Return a function that gives a new subsample of `row_count` rows at each call, if `dataset` has more."""
    if len(dataset) > row_count:
        return lambda rng: TrainingData.from_dataset(dataset.sample(row_count, rng), layout, link)
    data = TrainingData.from_dataset(dataset, layout, link)
    return lambda _: data


def _sample_compression_features(dataset: Dataset, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return observed rows, then synthetic rows with independently permuted columns and 10% of values missing."""
    observed = dataset[rng.permutation(len(dataset))[: row_count * 7 // 8]].load_features()
    synthetic = rng.permuted(observed[rng.integers(len(observed), size=row_count - len(observed))], axis=0)
    missing = np.where(np.arange(observed.shape[1]) < dataset.numeric_count, np.float32(np.nan), np.float32(0))
    return np.vstack([observed, np.where(rng.random(synthetic.shape) < 0.1, missing, synthetic)])


def _compress_output(
    output: ChainOutput, features: np.ndarray, link: AmountLink | None, result: FitResult, keeps_draws: bool
) -> FitResult:
    """Replace the predictors of `result` for the stages that were sampled."""
    step = 1 if keeps_draws else 2
    compressor = Compressor([draw for draws in output.draws for draw in draws[::-step]], features)
    arm_count, stage_count = output.draws[0][0].intercepts.shape
    max_functions = _MAX_FUNCTIONS if keeps_draws else len(features) // _ROWS_PER_COARSE_FUNCTION
    if funnel_count := stage_count - bool(link):
        result = replace(result, funnel=compressor.compress_mean(slice(funnel_count), max_functions))
    if link:
        amount = compressor.compress_mean(slice(-1, None), _MAX_MINOR_FUNCTIONS if funnel_count else max_functions)
        result = replace(result, value=replace(amount, link=link))
    if not keeps_draws or arm_count == 1 or len(output.draws) * len(output.draws[0]) < 2:
        return result
    coefficient_count = (_MAX_FUNCTIONS + _MAX_MINOR_FUNCTIONS) * arm_count * stage_count * len(output.draws)
    draw_count = min(max(_MAX_STORED_COEFFICIENTS // coefficient_count, 2), len(output.draws[0]))
    indexes = np.linspace(0, len(output.draws[0]) - 1, draw_count).astype(int)
    mean, deviations = compressor.project_draws([draws[index] for draws in output.draws for index in indexes])
    posterior = Posterior(replace(mean, link=link), deviations, output.diagnostics)
    return replace(result, posterior=posterior.add_intercept_variance(output.cluster_variances))
