"""The rows of an experiment on which effects and policies are measured: all of them, or a weighted subsample."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from chainlift.causal.experiment import Experiment
from chainlift.causal.findings import Finding
from chainlift.data.dataset import Dataset
from chainlift.io.storage import copy_rows
from chainlift.stats.estimates import WeightedSample
from chainlift.stats.potential_outcomes import Outcomes


@dataclass(frozen=True)
class EvaluationSet:
    """Its arrays, and the scores estimated on it, have one entry for each of `rows`."""

    experiment: Experiment
    rows: np.ndarray | slice = slice(None)  # indices into the experiment
    sampling_weight: np.ndarray | float = 1.0  # the inverse probability of each row's selection
    findings: tuple[Finding, ...] = ()  # about the subsampling

    @property
    def is_subsample(self) -> bool:
        return not isinstance(self.rows, slice)

    @cached_property
    def dataset(self) -> Dataset:
        dataset = self.experiment.dataset
        if isinstance(self.rows, slice):
            return dataset
        return dataset.extract(self.rows, copy_rows(dataset.store, self.rows), self.sampling_weight)

    @cached_property
    def support(self) -> np.ndarray:
        """Whether each row could have received both each arm and control, (rows, arms), so that the two compare."""
        possible = self.experiment.design.min_propensity[self.rows] > 0
        return possible & possible[:, :1]

    @property
    def sample(self) -> WeightedSample:
        return WeightedSample(self.dataset.weight, self.dataset.unit)

    def extend_scores(self, scores: Outcomes, rows: np.ndarray | slice) -> Outcomes:
        """Return the scores of `rows`, with each arm's effect carried over to the periods and files that lacked it.

        The rows that could get the arm are weighted up by their inverse fraction, so any policy's mean is unbiased.
        """
        scores, weight, experiment = scores[rows], self.dataset.weight[rows], self.experiment
        if self.support.all():
            return scores
        possible = (experiment.design.min_propensity[self.rows] > 0)[rows]
        offerable = experiment.offerable[self.rows][rows]
        if not (is_untested := (offerable & ~possible)[:, 1:].any(axis=0)).any():
            return scores
        arrays = [None if array is None else array.copy() for array in vars(scores).values()]
        for arm in 1 + np.flatnonzero(is_untested):
            has_arm, is_eligible = self.support[rows, arm], offerable[:, arm] & possible[:, 0]
            if not (fraction := weight @ (has_arm & is_eligible) / max(weight @ is_eligible, 1e-300)):
                continue
            for array in (array for array in arrays if array is not None):
                effect = array[:, arm] - array[:, 0]
                mean = np.average(effect, 0, weight * (has_arm & is_eligible))
                array[is_eligible, arm] = (array[:, 0] + mean + ((effect - mean).T * has_arm / fraction).T)[is_eligible]
        return Outcomes(*arrays)  # type: ignore[arg-type]
