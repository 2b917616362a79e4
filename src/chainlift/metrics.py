"""Evaluate any uplift score, or any assignment policy, on an experiment's rows that it was not fitted on.

The functions return floats in the outcome's units. `Trial` has a method of the same name for each, which adds a 95%
confidence interval and can compare two scores.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from chainlift.errors import DataError, warn_about_data
from chainlift.stats import arguments, library_conventions
from chainlift.stats.estimates import Estimate, WeightedSample
from chainlift.stats.potential_outcomes import compute_aipw_scores, compute_uplift, select_arm
from chainlift.stats.ranking import Ranking, RankingMetrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Estimate", "Trial", "auuc", "gain_curve", "policy_value", "qini", "rate", "uplift_at_k"]

PerArm = ArrayLike | Mapping[Any, ArrayLike]  # one column; or several, named by arm or in the order of `Trial.arms`
FRACTIONS = tuple(step / 20 for step in range(21))


class Trial:
    """An experiment on which to evaluate scores and policies. With `versus`, a method gives a paired difference.

    >>> trial = Trial(y=[1, 0, 1, 0, 0, 0, 0, 1], treatment=[1, 0, 1, 0, 1, 0, 1, 0])
    >>> print(trial.qini([8, 7, 6, 5, 4, 3, 2, 1]))
    0.2188 (95% interval 0.07634 to 0.3612)

    A `score` is (rows,) or (rows, treated arms), or a table with columns named by arm. Each row is ranked by its
    highest score and evaluated on that arm, unless `arm` names the one to evaluate.

    Args:
        y: (rows,) outcomes, binary or continuous.
        treatment: (rows,) arm labels.
        control: The control's label; required unless the labels are 0 and 1.
        propensity: (rows,) probabilities of the assigned arm, or (rows, arms). By default, the arms' frequencies.
        sample_weight: (rows,) relative weights.
        groups: (rows,) cluster labels: the unit of randomization, or a repeated customer.
        predictions: (rows,) or (rows, arms) out-of-sample predictions of `y`, which make the estimates doubly robust
            and narrow the intervals. By default, the arms' means.
    """

    def __init__(
        self,
        y: ArrayLike,
        treatment: ArrayLike,
        *,
        control: Any = None,
        propensity: PerArm | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        predictions: PerArm | None = None,
    ) -> None:
        y = arguments.read_numbers("y", y).astype(np.float64)
        self._row_count = row_count = len(y)
        self.arms, arm = arguments.encode_treatment(treatment, control, row_count)
        self._arm = arm
        weight = np.ones(row_count) if sample_weight is None else self._read_weights(sample_weight)
        cluster = None if groups is None else arguments.factorize_labels("groups", groups, row_count)[1]
        self._sample = sample = WeightedSample(weight, cluster)
        probability = (
            np.bincount(arm, sample.normalized_weight)[arm] if propensity is None else self._read_propensity(propensity)
        )
        if predictions is None:
            predicted = np.bincount(arm, weight / probability * y) / np.bincount(arm, weight / probability)
        else:
            predicted = arguments.read_arm_columns("predictions", predictions, self.arms, row_count, broadcast=True)
            predicted = np.broadcast_to(predicted, (row_count, len(self.arms)))
        self._scores = compute_aipw_scores(y[:, None], arm, probability, predicted[..., None])[..., 0]

    def qini(self, score: PerArm, *, versus: PerArm | None = None, arm: Any = None) -> Estimate:
        """Return the gain per row over random targeting, averaged over every fraction that might be treated."""
        return self._compare(score, versus, arm).qini

    def auuc(self, score: PerArm, *, versus: PerArm | None = None, arm: Any = None) -> Estimate:
        """Return `qini`: with inverse propensity weights, the uplift and Qini curves are identical."""
        return self._compare(score, versus, arm).qini

    def rate(self, score: PerArm, *, versus: PerArm | None = None, arm: Any = None) -> Estimate:
        """Return the top fraction's mean effect minus the overall one, averaged over fractions (RATE, AUTOC form)."""
        return self._compare(score, versus, arm).autoc

    def uplift_at_k(self, score: PerArm, k: float = 0.3, *, versus: PerArm | None = None, arm: Any = None) -> Estimate:
        """Return the mean effect within the top fraction `k`."""
        return self._compare(score, versus, arm, [k]).uplift_at(k)

    def gain_curve(
        self, score: PerArm, shares: Iterable[float] = FRACTIONS, *, versus: PerArm | None = None, arm: Any = None
    ) -> list[Estimate]:
        """Return the gain per row of the population from treating each top fraction in `shares`."""
        shares = list(shares)
        return self._compare(score, versus, arm, shares).curve(shares)

    def relative_qini(self, score: PerArm, *, arm: Any = None) -> Estimate:
        """Return `qini` over the absolute average effect; NaN, with a warning, if that effect's interval contains 0."""
        ranking = self._rank("score", score, arm)
        if np.isnan(ranking.relative_qini.value):
            warn_about_data(
                f"The average effect, {ranking.average_effect}, may be 0, so a ratio to it is undefined. Use qini."
            )
        return ranking.relative_qini

    def policy_value(self, policy: Any, *, versus: Any = None) -> Estimate:
        """Return the gain per row of `policy` over control or `versus`. Each is (rows,) arm labels, or one for all."""
        baseline = self.arms[0] if versus is None else versus
        policy_arm = arguments.encode_policy("policy", policy, self.arms, self._row_count)
        baseline_arm = arguments.encode_policy("versus", baseline, self.arms, self._row_count)
        self._check_overlap(policy_arm, baseline_arm, "the rows where the policies differ")
        return self._sample.mean(select_arm(self._scores, policy_arm) - select_arm(self._scores, baseline_arm))

    def plot(self, score: PerArm, *, versus: PerArm | None = None, arm: Any = None) -> "Figure":
        """Plot the gain curve with its 95% band, beside random targeting and the curve of `versus`."""
        from chainlift.reporting.charts import plot_gain_curves
        from chainlift.reporting.static_charts import render_figure

        scores = {"score": score} if versus is None else {"score": score, "versus": versus}
        curves = {name: self._rank(name, values, arm).curve(FRACTIONS) for name, values in scores.items()}
        return render_figure(plot_gain_curves(curves))

    def _compare(self, score: PerArm, versus: Any, arm: Any, fractions: Iterable[float] = ()) -> RankingMetrics:
        ranking = self._rank("score", score, arm, fractions)
        return ranking if versus is None else ranking - self._rank("versus", versus, arm, fractions)

    def _rank(self, name: str, score: PerArm, arm: Any, fractions: Iterable[float] = ()) -> Ranking:
        row_count, treated = self._row_count, self.arms[1:]
        if arm is not None and arm not in treated:
            raise DataError(f"arm must be one of {treated}, the arms other than control, but is {arm!r}.")
        table = arguments.read_arm_columns(name, score, treated, row_count, broadcast=arm is not None, only_arm=arm)
        best_arm = table.argmax(axis=1) + 1 if arm is None else np.full(row_count, self.arms.index(arm))
        ranking = Ranking(table.max(axis=1), compute_uplift(self._scores, best_arm), self._sample)
        if min_fraction := min((fraction for fraction in fractions if 0 < fraction <= 1), default=0):
            # The tolerance keeps rounding error at the threshold from including the next row.
            policy_arm = best_arm * (ranking.top(min_fraction) > 1e-9)
            self._check_overlap(policy_arm, np.zeros_like(policy_arm), f"the top {min_fraction * 100:g}% by {name}")
        return ranking

    def _check_overlap(self, first: np.ndarray, second: np.ndarray, subset_name: str) -> None:
        """Warn of an arm that either policy assigns only to rows that did not receive it in the experiment."""
        differs = (first != second) & (self._sample.weight > 0)
        for policy_arm in (first, second):
            for code in np.setdiff1d(policy_arm[differs], policy_arm[differs & (policy_arm == self._arm)]):
                warn_about_data(
                    f"Among {subset_name}, no row that would get arm {self.arms[code]!r} received it in the "
                    "experiment, so the estimate and its interval are unreliable. Evaluate on more rows."
                )

    def _read_weights(self, sample_weight: ArrayLike) -> np.ndarray:
        weight = arguments.read_numbers("sample_weight", sample_weight, self._row_count).astype(np.float64)
        arguments.require_all("sample_weight", weight, weight >= 0, "be 0 or more", "Correct or drop those rows.")
        for label, total in zip(self.arms, np.bincount(self._arm, weight), strict=True):
            if total == 0:
                raise DataError(f"sample_weight is 0 on every row of arm {label!r}. Weight those rows or drop them.")
        return weight

    def _read_propensity(self, propensity: PerArm) -> np.ndarray:
        table = arguments.read_arm_columns("propensity", propensity, self.arms, self._row_count, broadcast=True)
        remedy = "Keep only the rows that could have received any arm."
        arguments.require_all("propensity", table, (table > 0) & (table < 1), "lie above 0 and below 1", remedy)
        probability = select_arm(np.broadcast_to(table, (self._row_count, len(self.arms))), self._arm)
        for code, label in enumerate(self.arms):
            mass = self._sample.mean((self._arm == code) / probability)  # 1 in expectation, for true propensities
            if abs(mass.value - 1) > max(5 * mass.error, 0.1):
                warn_about_data(
                    f"Weighted by propensity, arm {label!r} represents {mass.value:.0%} of the rows, not 100%. Pass "
                    "each row's probability of its assigned arm, which for a control is not that of being treated."
                )
        return probability


class Design(TypedDict, total=False):
    """The keywords of `Trial`, for type checkers."""

    control: Any
    propensity: PerArm | None
    sample_weight: ArrayLike | None
    groups: ArrayLike | None
    predictions: PerArm | None


def _document_design[Function: Callable[..., Any]](function: Function) -> Function:
    """Expand `**design` into the keywords of `Trial`, in the signature and the docstring that `help` shows."""
    signature, design = inspect.signature(function), list(inspect.signature(Trial).parameters.values())[2:]
    function.__dict__["__signature__"] = signature.replace(parameters=[*signature.parameters.values()][:-1] + design)
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{str(inspect.getdoc(Trial)).split('\n\n', 2)[-1]}"
    return function


@_document_design
def qini(
    y: ArrayLike,
    score: PerArm,
    treatment: ArrayLike,
    convention: str = "chainlift",
    *,
    arm: Any = None,
    **design: Unpack[Design],
) -> float:
    """Return the mean gain per row over random targeting; or the Qini score of the `convention` "causalml" or "sklift".

    >>> qini(y=[1, 0, 0, 0], score=[2, 2, 1, 1], treatment=[1, 0, 1, 0])
    0.125
    """
    return _compute_area(library_conventions.QINI, convention, y, score, treatment, arm, design)


@_document_design
def auuc(
    y: ArrayLike,
    score: PerArm,
    treatment: ArrayLike,
    convention: str = "chainlift",
    *,
    arm: Any = None,
    **design: Unpack[Design],
) -> float:
    """Return the same value as `qini`; or the AUUC score of the `convention` "causalml" or "sklift".

    >>> auuc(y=[1, 0, 0, 0], score=[2, 2, 1, 1], treatment=[1, 0, 1, 0], convention="causalml")
    0.7
    """
    return _compute_area(library_conventions.AUUC, convention, y, score, treatment, arm, design)


@_document_design
def rate(y: ArrayLike, score: PerArm, treatment: ArrayLike, *, arm: Any = None, **design: Unpack[Design]) -> float:
    """Return the rank-weighted average treatment effect (RATE) with AUTOC weights.

    >>> round(rate(y=[1, 0, 0, 0], score=[2, 2, 1, 1], treatment=[1, 0, 1, 0]), 3)
    0.347
    """
    return Trial(y, treatment, **design).rate(score, arm=arm).value


@_document_design
def uplift_at_k(
    y: ArrayLike, score: PerArm, treatment: ArrayLike, k: float = 0.3, *, arm: Any = None, **design: Unpack[Design]
) -> float:
    """Return the mean effect within the top fraction `k` of the rows.

    >>> uplift_at_k(y=[1, 0, 0, 0], score=[2, 2, 1, 1], treatment=[1, 0, 1, 0], k=0.5)
    1.0
    """
    return Trial(y, treatment, **design).uplift_at_k(score, k, arm=arm).value


@_document_design
def gain_curve(
    y: ArrayLike,
    score: PerArm,
    treatment: ArrayLike,
    shares: Iterable[float] = FRACTIONS,
    *,
    arm: Any = None,
    **design: Unpack[Design],
) -> np.ndarray:
    """Return the gain per row of the population from treating each top fraction in `shares`, of shape (shares,).

    >>> gain_curve(y=[1, 0, 0, 0], score=[2, 2, 1, 1], treatment=[1, 0, 1, 0], shares=[0.25, 1]).tolist()
    [0.25, 0.5]
    """
    return np.array([gain.value for gain in Trial(y, treatment, **design).gain_curve(score, shares, arm=arm)])


@_document_design
def policy_value(y: ArrayLike, policy: Any, treatment: ArrayLike, **design: Unpack[Design]) -> float:
    """Return the gain per row over control of `policy`: (rows,) arm labels, or one label for all rows.

    >>> policy_value(y=[1, 0, 0, 0], policy=[1, 1, 0, 0], treatment=[1, 0, 1, 0])
    0.5
    """
    return Trial(y, treatment, **design).policy_value(policy).value


def _compute_area(
    metrics: Mapping[str, Callable], convention: str, y: Any, score: Any, treatment: Any, arm: Any, design: Design
) -> float:
    if convention == "chainlift":
        return Trial(y, treatment, **design).qini(score, arm=arm).value
    if convention not in metrics:
        raise DataError(f"convention must be one of {['chainlift', *metrics]}, but is {convention!r}.")
    if unsupported := [name for name, value in {"arm": arm, **design, "control": None}.items() if value is not None]:
        raise DataError(f"The {convention!r} convention takes no {unsupported[0]}. Omit one or the other.")
    y = arguments.read_numbers("y", y).astype(np.float64)
    arms, codes = arguments.encode_treatment(treatment, design.get("control"), len(y))
    if len(arms) > 2:
        raise DataError(f"The {convention!r} convention takes two arms, not {len(arms)}. Omit convention.")
    return metrics[convention](y, arguments.read_numbers("score", score, len(y)), codes == 1)
