"""The closest CausalML or EconML equivalent of each job of everything.py.

They use LightGBM's defaults, and get numerically encoded features. The encoding is not timed.
"""

from itertools import pairwise

import numpy as np
import pandas as pd
from causalml.dataset import make_uplift_classification
from causalml.inference.meta import BaseSClassifier, BaseTClassifier
from causalml.metrics import qini_score
from econml.dml import CausalForestDML
from econml.dr import LinearDRLearner
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.dummy import DummyClassifier

from chainlift.workflows.cross_validation import FOLD_COUNT, MIN_ROWS_FOR_HOLDOUT

STAGES, OFFERS = ("click", "order"), ("coupon_a", "coupon_b")


class BaselineJobs:
    def __init__(self, frame):
        columns = frame.drop(columns=["customer_id", "offer", *STAGES, "spend", "email", "note"], errors="ignore")
        encoded = [values if values.dtype.kind in "fib" else values.factorize()[0] for _, values in columns.items()]
        self.frame, self.arm = frame, frame.offer.to_numpy(str)
        self.X = np.nan_to_num(np.column_stack(encoded).astype(np.float32))

    def simulate(self):
        make_uplift_classification(len(self.X) // 3, treatment_name=["control", "treatment1", "treatment2"])

    def audit(self):
        for outcome in (*STAGES, "spend"):
            models = {"model_regression": LGBMRegressor(verbose=-1), "model_propensity": DummyClassifier()}
            LinearDRLearner(**models, cv=3).fit(self.frame[outcome], self.arm, W=self.X).const_marginal_ate_interval()

    def fit_forest(self):
        for stage in STAGES:
            models = {"model_y": LGBMRegressor(verbose=-1), "model_t": DummyClassifier()}
            model = CausalForestDML(**models, discrete_treatment=True, min_samples_leaf=200)
            model.fit(self.frame[stage], self.arm, X=self.X)

    def fit_learners(self, rows, learner_class=BaseTClassifier):
        """Fit a learner for each stage on the first `rows` rows."""
        learners = [learner_class(LGBMClassifier(verbose=-1), control_name="none") for _ in STAGES]
        for learner, stage in zip(learners, STAGES, strict=True):
            learner.fit(X=self.X[:rows], treatment=self.arm[:rows], y=self.frame[stage].to_numpy()[:rows])
        return learners

    def predict(self, learners, rows=slice(None)):
        return [learner.predict(self.X[rows]) for learner in learners]

    def predict_held_out(self, learner_class):
        """Return last-stage uplift for the last rows, from splits of the sizes that chainlift makes."""
        fractions = [0.7, 1] if len(self.X) >= MIN_ROWS_FOR_HOLDOUT else np.arange(1, FOLD_COUNT + 2) / (FOLD_COUNT + 1)
        boundaries = pairwise(round(fraction * len(self.X)) for fraction in fractions)
        folds = ((self.fit_learners(start, learner_class), slice(start, stop)) for start, stop in boundaries)
        return np.vstack([self.predict(learners, rows)[-1] for learners, rows in folds])

    def fit_trees(self):
        self.predict_held_out(BaseTClassifier)
        self.fit_learners(len(self.X))

    def compute_qini(self, scores, outcomes):
        """Compute Qini with an interval. `scores` has a column for each offer, and covers the last rows."""
        rows = self.frame[-len(scores) :]
        for offer, score in zip(OFFERS, scores.T, strict=True):
            for outcome in outcomes:
                table = pd.DataFrame({"y": rows[outcome], "w": 1 * (rows.offer == offer), "score": score})
                qini_score(table[rows.offer.isin(["none", offer])], return_ci=True, random_state=0)

    def compare(self):
        for learner_class in (BaseSClassifier, BaseTClassifier):
            self.compute_qini(self.predict_held_out(learner_class), ["order"])
