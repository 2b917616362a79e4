"""The parameters of one Markov chain, and the per-row arrays that are cached from them."""

import numpy as np
from scipy.special import logit

from chainlift.bayesian.amount_likelihood import compute_amount_derivatives, sample_variance_slope
from chainlift.bayesian.basis import BASIS_FUNCTION
from chainlift.bayesian.basis_kernels import accumulate_functions
from chainlift.bayesian.components import Component, Loadings
from chainlift.bayesian.likelihood import (
    Derivatives,
    compute_derivatives,
    compute_loading_derivatives,
    write_linear_predictors,
)
from chainlift.bayesian.training_data import EmbeddedColumn, TrainingData
from chainlift.data.dataset import cross_codes

type Snapshot = dict[str, np.ndarray]  # a chain's parameters, as arrays that a checkpoint can store

_MAX_DAMPED_NEWTON_STEP = 4.0  # the bound on a row's |gradient| / Hessian, in log-odds


class ChainState:
    """The linear predictor of an arm and stage is its intercept, plus the sum over components of loading times output.

    Moves use the quadratic approximation in `derivatives`, as of the last `refresh_derivatives`. A confidently
    misclassified row has a gradient and almost no Hessian, so `is_damped` puts a lower bound on the Hessian.
    """

    def __init__(
        self, data: TrainingData, components: list[Component], rng: np.random.Generator, start: Snapshot | None = None
    ) -> None:
        self.data, self.rng, self.is_damped = data, rng, False
        self.pseudo_counts = np.array([component.pseudo_count for component in components], float)
        self.component_blocks = [component.select_blocks(data.blocks) for component in components]
        self._is_funnel_block = data.blocks["stage"] < len(data.outcomes)
        self.functions = np.zeros(0, BASIS_FUNCTION)
        self.outputs = np.zeros((len(components), len(data.arm)), np.float32)
        self.centering_offsets = np.zeros(len(components))  # the constant in each output that centers it
        arm_count, stage_count = data.sampling_offsets.shape
        self.loadings = Loadings(components, arm_count, len(data.outcomes), bool(data.link))
        self.intercepts, self.variance_slope = np.zeros((arm_count, stage_count)), 0.0
        gradient, hessian = np.zeros((2, stage_count, len(data.arm)), np.float32)
        self.derivatives, self.bins = Derivatives(gradient, hessian, data.blocks), data.bins.copy()
        self.embeddings = [np.zeros(count) for count in data.layout.level_counts]
        if start:
            self.restore_snapshot(start)
            return
        for stage, (outcome, weights) in enumerate(zip(data.outcomes, data.weights, strict=True)):
            successes, trials = (np.bincount(data.arm, array, arm_count) for array in (weights * outcome, weights))
            pooled_rate = (successes.sum() + 0.5) / (trials.sum() + 1)
            self.intercepts[:, stage] = (
                logit((successes + pooled_rate) / (trials + 1)) - data.sampling_offsets[:, stage]
            )
        self.refresh_derivatives()
        for column in data.embedded_columns:
            self.embeddings[column.index] = self._initialize_embedding(column)
            column.write_bins(self.bins, self.embeddings[column.index])

    def find_active_slots(self, component: int) -> np.ndarray:
        return np.flatnonzero(self.functions["degree"] * (self.functions["component"] == component))

    def allocate_slots(self, count: int, component: int) -> np.ndarray:
        """Return the indexes of `count` free slots in `functions`, assigned to `component`."""
        if len(self.functions) - np.count_nonzero(self.functions["degree"]) < count:
            self.functions = np.concatenate([self.functions, np.zeros(count, BASIS_FUNCTION)])
        slots = np.flatnonzero(self.functions["degree"] == 0)[:count]
        self.functions["component"][slots] = component
        return slots

    def refresh_derivatives(self) -> None:
        data, loadings, intercepts = self.data, self.loadings.tensor, self.intercepts + self.data.sampling_offsets
        gradient, hessian, blocks = self.derivatives
        funnel = Derivatives(gradient, hessian, blocks[self._is_funnel_block])
        compute_derivatives(funnel, self.outputs, loadings, intercepts, data.outcomes, data.weights)
        self._amount_loss = 0.0
        if data.link and len(data.amounts):
            predictors, index = (
                np.empty((len(gradient), len(data.amounts)), np.float32),
                np.s_[-2:, : len(data.amounts)],
            )
            write_linear_predictors(predictors, self.outputs, loadings, intercepts, blocks[~self._is_funnel_block])
            self._amount_predictor = linear = predictors[-2].astype(np.float64)
            gradient[index], hessian[index], self._amount_loss = compute_amount_derivatives(
                linear, predictors[-1] + self.variance_slope * linear, data.amounts, data.amount_weights, data.link
            )
        if self.is_damped:
            np.maximum(hessian, np.abs(gradient) / _MAX_DAMPED_NEWTON_STEP, out=hessian)

    def compute_loss(self) -> float:
        """Return the negative log-likelihood. It is exact only directly after `refresh_derivatives`."""
        weights = self.data.weights
        likelihoods = 1 - np.abs(self.derivatives.gradient[: len(weights)]) / weights.clip(1e-30)
        return self._amount_loss - float((weights * np.log(likelihoods.clip(1e-7))).sum())

    def estimate_cluster_variances(self) -> np.ndarray:
        """Return each intercept's cluster-robust variance, less the posterior's: (arms, stages without the variance's).

        That is 0 unless whole units were randomized, since otherwise their effects cancel between the arms.
        """
        data, (gradient, hessian, _) = self.data, self.derivatives
        variances = np.zeros((len(self.intercepts), len(gradient) - bool(data.link)))
        if data.unit is None or len(np.unique(data.unit)) < len(np.unique(cross_codes(data.unit, data.arm))):
            return variances
        for arm, stage in np.ndindex(variances.shape):
            is_in_arm = data.arm == arm
            information = hessian[stage, is_in_arm].sum() + 1
            squares = np.square(np.bincount(data.unit[is_in_arm], gradient[stage, is_in_arm])).sum()
            variances[arm, stage] = max(squares / information - 1, 0) / information
        return variances

    def take_snapshot(self) -> Snapshot:
        return self.loadings.parameters | {
            "functions": self.functions[self.functions["degree"] > 0].view(np.int64),
            "centering_offsets": self.centering_offsets.copy(),
            "intercepts": self.intercepts.copy(),
            "embeddings": np.concatenate(self.embeddings),
            "scalars": np.array([self.variance_slope, self.is_damped]),
        }

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Set the parameters, which may come from a chain on other rows, and recompute the per-row arrays."""
        self.loadings.set_parameters({name: snapshot[name] for name in self.loadings.parameters})
        self.functions = snapshot["functions"].copy().view(BASIS_FUNCTION)
        self.centering_offsets, self.intercepts = snapshot["centering_offsets"].copy(), snapshot["intercepts"].copy()
        self.embeddings = np.split(snapshot["embeddings"].copy(), np.cumsum(self.data.layout.level_counts)[:-1])
        self.variance_slope, self.is_damped = (
            float(snapshot["scalars"][0]),
            self.is_damped or snapshot["scalars"][1] > 0,
        )
        for column in self.data.embedded_columns:
            column.write_bins(self.bins, self.embeddings[column.index])
        for component, (output, blocks) in enumerate(zip(self.outputs, self.component_blocks, strict=True)):
            output[:] = self.centering_offsets[component]
            accumulate_functions(output, self.bins, self.functions[self.find_active_slots(component)], blocks)
        self.refresh_derivatives()

    def sample_loadings_and_intercepts(self) -> None:
        if self.data.link and (row_count := len(self.data.amounts)):
            gradient, hessian = (array[-1, :row_count] for array in self.derivatives[:2])
            linear, previous = self._amount_predictor, self.variance_slope
            self.variance_slope = sample_variance_slope(previous, linear, gradient, hessian, self.data.link, self.rng)
            gradient -= hessian * linear * (self.variance_slope - previous)
        mask = np.concatenate([self.loadings.is_free, np.ones((1, *self.intercepts.shape), bool)])
        stacked = compute_loading_derivatives(self.derivatives, self.outputs, mask)
        self.loadings.sample_parameters(stacked[:, :, -1], stacked[:, :, :-1], self.intercepts, self.rng)

    def _initialize_embedding(self, column: EmbeddedColumn) -> np.ndarray:
        """Order the levels by their first-stage mean or, in a category's second column, by their first-stage uplift."""
        gradient, hessian = (array[0, column.row_indexes] for array in self.derivatives[:2])
        if self.data.layout.feature_indexes[column.index] != column.index:
            is_treated = self.data.arm > 0
            gradient = gradient * (is_treated - is_treated.mean())
        gradient, hessian = (np.bincount(column.codes, array, column.level_count) for array in (gradient, hessian))
        newton_steps = gradient / (hessian + 15)
        return (newton_steps - newton_steps.mean()) / (newton_steps.std() + 1e-9)
