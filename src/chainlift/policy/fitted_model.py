"""The state of a fitted model: an encoder, composed predictors, and a summary of its training data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from chainlift.bayesian.posterior import FitResult, Posterior
from chainlift.causal.experiment import Experiment
from chainlift.causal.support import Support
from chainlift.config.options import Money, Roles
from chainlift.data.encoder import Encoder
from chainlift.errors import DataError
from chainlift.io.table import Table
from chainlift.policy.drift import DriftMonitor, FeatureProfile
from chainlift.policy.repeated_ids import Repeats, detect_repeats
from chainlift.policy.row_fingerprint import Fingerprint
from chainlift.predictors.base import Predictor
from chainlift.stats.potential_outcomes import Outcomes, select_arm


@dataclass(frozen=True)
class FittedModel:
    encoder: Encoder
    funnel: Predictor
    value: Predictor | None  # conditional on the last stage
    arms: tuple[str, ...]
    labels: tuple[Any, ...]  # the arms as the user typed them: text, numbers or booleans
    arm_fractions: np.ndarray  # each arm's fraction of the training rows
    event_counts: np.ndarray  # training rows of each arm that reached the last stage
    value_variance: float  # the residual variance of one order's value
    roles: Roles
    fingerprints: tuple[Fingerprint, ...]  # of each table that it was fitted or calibrated on
    support: Support | None
    profile: FeatureProfile
    calibration_error: float = 0.0  # relative, of the last stage's probabilities in groups of held-out rows
    money: Money = field(default_factory=Money)
    repeats: Repeats | None = None  # None in files that predate the field
    posterior: Posterior | None = None
    is_continuous: bool = False  # whether the value is the outcome that `predict` gives the uplift in

    @classmethod
    def from_experiment(cls, experiment: Experiment, result: FitResult, seed: int) -> Self:
        dataset, value, variance = experiment.dataset, result.value, 0.0
        if value:
            rng = np.random.default_rng([seed, 3])
            if len(buyers := dataset[dataset.reached[:, -1]].sample(20_000, rng)):
                predicted = select_arm(value.predict(buyers.load_features()), buyers.arm)
                variance = float(np.mean((buyers.value - predicted) ** 2))
        return cls(
            encoder=experiment.encoder,
            funnel=result.funnel,
            value=value,
            arms=experiment.arms,
            labels=experiment.arms,
            arm_fractions=np.bincount(dataset.arm, dataset.weight) / dataset.weight.sum(),
            event_counts=np.bincount(dataset.arm, dataset.reached[:, -1]),
            value_variance=variance,
            roles=experiment.roles,
            fingerprints=(Fingerprint.from_rows(dataset.store, dataset.arm, dataset.reached),),
            support=experiment.design.support,
            profile=FeatureProfile.from_features(dataset, experiment.encoder, np.random.default_rng([seed, 4])),
            repeats=detect_repeats(experiment),
            posterior=result.posterior,
            is_continuous=dataset.is_continuous,
        )

    @property
    def stages(self) -> tuple[str, ...]:
        return self.roles.funnel

    def get_repeats(self) -> Repeats:
        return self.repeats or ("sum" if self.roles.id and self.roles.cluster == self.roles.id else "mean")

    def compute_signature(self) -> list[float]:
        """Return the last stage's probabilities for a fixed row, which show if a plan and an export share a model."""
        return self.funnel.predict(np.zeros((1, len(self.encoder.features) or 1), np.float32))[0, :, -1].tolist()

    def to_table(self, data: Any) -> Table:
        """Return `data` as a table. An array's columns take the names of the training table's."""
        table = Table.from_data(data)
        if table.has_names:
            return table
        if len(table.names) != len(self.encoder.columns):
            raise DataError(
                f"The model was fitted on {len(self.encoder.columns):,} columns, but the array has "
                f"{len(table.names):,}. Pass the same columns in the same order, or a table with their names."
            )
        return Table.from_columns(self.encoder.columns, [table.get_values(name) for name in table.names])

    def create_drift_monitor(self) -> DriftMonitor:
        """Return a monitor to pass with any number of tables to predict. Its `warn` then names the shifted features."""
        return DriftMonitor(self.encoder, self.profile)

    def encode_chunks(
        self, table: Table, values_per_row: int = 0, drift: DriftMonitor | None = None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Encode a table in chunks of rows, so that memory does not grow with it."""
        width = max(len(self.encoder.features), len(self.arms) * len(self.stages), values_per_row)
        for rows, chunk in table.iter_batches(width):
            features = self.encoder.encode(chunk)
            if drift:
                drift.add(features)
            yield rows, features

    def predict_chunks(
        self, table: Table, with_value: bool = True, drift: DriftMonitor | None = None
    ) -> Iterator[tuple[slice, Outcomes]]:
        for rows, features in self.encode_chunks(table, drift=drift):
            yield rows, predict_outcomes(self.funnel, self.value if with_value else None, features)

    def predict(self, table: Table, with_value: bool = True, drift: DriftMonitor | None = None) -> Outcomes:
        funnel = np.empty((len(table), len(self.arms), len(self.stages)))
        value = np.empty(funnel.shape[:2]) if with_value and self.value else None
        for rows, chunk in self.predict_chunks(table, with_value, drift):
            funnel[rows] = chunk.funnel
            if value is not None:
                value[rows] = chunk.value
        return Outcomes(funnel, value)

    def require_treatment(self, subject: str) -> None:
        if len(self.arms) == 1:
            raise DataError(
                f"{subject} describes uplift, and this model was fitted without a treatment. Fit it with one."
            )

    def get_posterior(self, level: float) -> Posterior:
        """Return the draws for intervals at `level`, or raise DataError."""
        self.require_treatment("An interval")
        if not 0 < level < 1:
            raise DataError(f"--level must be a probability between 0 and 1, such as 0.9, but is {level!r}.")
        if not self.posterior:
            raise DataError(
                "This model holds no posterior draws, so it has no interval for a single customer. Only the model "
                "'auto' keeps them, for an outcome that varies, and files of format 1 lack them. Fit it again with "
                "--model auto, or measure groups of customers with --segment."
            )
        return self.posterior

    def compute_intervals(self, features: np.ndarray, outcomes: Outcomes, level: float) -> np.ndarray:
        """Return the low and the high bound of the uplift in `outcomes`: (2, rows, arms - 1, stages and any value)."""
        posterior, predicted = self.get_posterior(level), np.stack(outcomes.list_columns(), axis=2)
        uplift, stage_count = predicted[:, 1:] - predicted[:, :1], len(self.stages)
        # A funnel that every row completed, and an amount that never varied, were not sampled.
        has_amount = bool(posterior.mean.link)
        stop = stage_count + has_amount
        sampled, margins = slice(stop - posterior.deviations.shape[1], stop), np.zeros(uplift.shape)
        margins[..., sampled] = posterior.compute_margins(features, uplift[..., sampled], level)
        if self.value and not has_amount:
            margins[..., -1] = margins[..., -2] * np.abs(self.value.predict(features)[:, 1:])
        bounds = np.array([uplift - margins, uplift + margins])
        bounds[..., :stage_count].clip(-1, 1, out=bounds[..., :stage_count])
        return bounds


def predict_outcomes(funnel: Predictor, value: Predictor | None, features: np.ndarray) -> Outcomes:
    """Return the funnel, and the expected value: the last stage's probability times the value conditional on it."""
    probabilities = funnel.predict(features)
    return Outcomes(probabilities, probabilities[:, :, -1] * value.predict(features) if value else None)
