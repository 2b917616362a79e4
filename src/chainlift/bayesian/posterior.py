"""The compressed posterior draws that a fitted model keeps, and the intervals that they give."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit

from chainlift.bayesian.diagnostics import Diagnostics
from chainlift.bayesian.links import AmountLink
from chainlift.bayesian.predictor import BasisExpansion
from chainlift.data.encoder import Encoder
from chainlift.errors import require_valid
from chainlift.predictors.base import Predictor, predict_in_chunks

_MIN_DEGREES_OF_FREEDOM = 4
# The sparse prior omits effects too small to detect, so a simulated funnel's squared error exceeds the variance.
_VARIANCE_INFLATION = 1.2


@dataclass(frozen=True)
class Posterior:
    """The stages are the funnel's, unless every row reached the last, and then the amount's if `mean` has a link."""

    mean: BasisExpansion
    deviations: np.ndarray  # (arms, stages, draws, functions): from the mean's coefficients; chain after chain
    diagnostics: Diagnostics

    def add_intercept_variance(self, variances: np.ndarray) -> Self:
        """Return a copy whose draws have normal noise of these `variances`, (arms, stages), in their intercepts."""
        deviations = self.deviations.copy()
        noise = np.random.default_rng(0).normal(size=deviations.shape[:3])
        noise -= noise.mean(axis=2, keepdims=True)
        deviations[..., -1] += noise * np.sqrt(variances / noise.var(axis=2, ddof=1))[..., None]
        return replace(self, deviations=deviations)

    def compute_margins(self, features: np.ndarray, uplift: np.ndarray, level: float) -> np.ndarray:
        """Return the half-widths of the intervals around `uplift`, (rows, arms - 1, stages).

        Calibration moves `uplift` from the draws' mean, so their spread is measured around `uplift` itself. The chains
        give few independent draws, so the interval is Student's prediction interval for one more.
        """
        arms, stages, draws, functions = self.deviations.shape
        coefficients = (self.deviations + self.mean.coefficients.transpose(1, 2, 0)[:, :, None]).reshape(-1, functions)

        def compute_moments(chunk: np.ndarray) -> np.ndarray:
            linear = (coefficients @ self.mean.evaluate_basis(chunk)).reshape(arms, stages, draws, -1)
            # Without a funnel, the outcome may be far larger than its differences between arms.
            outcomes = compute_outcomes(linear.astype(np.float64) if stages == 1 else linear, self.mean.link)
            differences = outcomes[1:] - outcomes[0]
            return np.stack([differences.mean(axis=2), differences.var(axis=2, ddof=1)]).transpose(3, 0, 1, 2)

        width = max(features.shape[1], self.mean.width, len(coefficients))
        mean, variance = predict_in_chunks(compute_moments, features, width).astype(np.float64).swapaxes(0, 1)
        sample_size = np.fmax(np.fmin(self.diagnostics.effective_sample_size, draws), _MIN_DEGREES_OF_FREEDOM + 1)
        inflation = _VARIANCE_INFLATION if stages > bool(self.mean.link) else 1
        squared_error = inflation * variance * (1 + 1 / sample_size) + (mean - uplift) ** 2
        return stdtrit(sample_size - 1, (1 + level) / 2) * np.sqrt(squared_error)

    def validate(self, encoder: Encoder, arm_count: int, stage_count: int) -> None:
        self.mean.validate(encoder, arm_count, stage_count + 1)
        functions, arms, stages = self.mean.coefficients.shape
        require_valid(
            self.deviations.ndim == 4
            and self.deviations.shape[2] > 1
            and np.delete(self.deviations.shape, 2).tolist() == [arm_count, stages, functions]
            and arms == arm_count
            and stages - bool(self.mean.link) in (0, stage_count)
            and np.isfinite(self.deviations).all(),
            "the posterior draws",
        )
        self.mean.predict(np.zeros((1, len(encoder.features) or 1), np.float32))


@dataclass(frozen=True)
class FitResult:
    """What any model learns from a dataset. Only the default model has the last two."""

    funnel: Predictor
    value: Predictor | None = None  # conditional on the last stage
    posterior: Posterior | None = None
    chain_states: tuple[dict[str, np.ndarray], ...] = ()  # from which a fit to more rows can continue


def compute_outcomes(linear: np.ndarray, link: AmountLink | None) -> np.ndarray:
    """Overwrite `linear`, (arms, stages, ...), with the probability of reaching each stage, and then the value."""
    funnel = linear[:, : linear.shape[1] - bool(link)]
    funnel *= 0.5
    np.tanh(funnel, out=funnel)  # several times faster than SciPy's logistic function
    funnel *= 0.5
    funnel += 0.5
    if link:
        linear[:, -1] = link.compute_mean(linear[:, -1])
    for stage in range(1, linear.shape[1]):
        linear[:, stage] *= linear[:, stage - 1]
    return linear
