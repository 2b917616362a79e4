"""Comparing the effects under two interpretations of a design, to decide whether the user must choose one."""

from dataclasses import dataclass, replace

import numpy as np

from chainlift.causal.assignment import Assignment
from chainlift.causal.diagnostics.missing import describe_missing_values
from chainlift.causal.effects import estimate_effects, list_outcome_names
from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.causal.experiment import Experiment
from chainlift.causal.feature_regions import list_region_columns
from chainlift.causal.outcome_model import estimate_scores
from chainlift.data.checks import format_list
from chainlift.data.dataset import sample_by_group
from chainlift.parallel.context import ExecutionContext
from chainlift.stats.effects import Effect
from chainlift.stats.estimates import UNKNOWN, Estimate

_MAX_SCORES = 1_000_000  # rows times arms
_MATERIAL_ERRORS, _MATERIAL_FRACTION = 0.5, 0.05  # a difference must exceed both, in standard errors and of the effect


@dataclass(frozen=True)
class Ambiguity:
    message: str  # the cause, the figures, and the options that resolve it
    columns: tuple[str, ...]
    effects: list[Effect]  # with intervals that span the interpretations


@dataclass(frozen=True)
class EffectComparison:
    subject: str  # the effect that differs most
    first: str
    second: str
    is_material: bool
    effects: list[Effect]


def describe_timing_ambiguity(comparison: EffectComparison, columns: tuple[str, ...]) -> Ambiguity | None:
    """`columns` either determined the arm, as in the first interpretation, or were recorded after it."""
    if not comparison.is_material:
        return None
    message = (
        f"The arms differ clearly in {format_list(columns, 6)}, and the data cannot show why. If that was recorded "
        f"after the offer, {comparison.subject} is {comparison.second}: pass --design randomized, or --drop it. If "
        f"it was known beforehand and determined the arm, the effect is {comparison.first}: pass --design "
        "observational, or name it in --features. If arms were randomised within groups, pass --strata."
    )
    return Ambiguity(message, columns, comparison.effects)


def describe_sensitivity(comparison: EffectComparison, column: str) -> str:
    """Return an assumption with both estimates, for a strong feature whose borderline imbalance moves an effect."""
    return (
        f"These figures assume that {column!r} is known before the offer. It predicts the outcome strongly, and "
        f"differs somewhat between arms: {comparison.subject} is {comparison.first} with it, and {comparison.second} "
        "without. If it includes the outcome, pass it to --drop."
    )


def describe_missing_ambiguity(experiment: Experiment, comparison: EffectComparison | None) -> Ambiguity | None:
    """Where the value also has explicit zeros, missing values are unresolved only if they change the effects."""
    missing, column = np.asarray(experiment.dataset.is_value_missing), str(experiment.roles.value)
    has_zeros = (experiment.dataset.value == 0)[~missing].any()  # type: ignore[index]
    if has_zeros and not (comparison and comparison.is_material):
        return None
    figures = "", ""
    if comparison:
        figures = f", which makes {comparison.subject} {comparison.first}", f", which makes it {comparison.second}"
    message = (
        f"{describe_missing_values(experiment, missing)} If empty means 0, pass --missing-value zero{figures[0]}. If "
        f"it means unknown, pass --missing-value drop{figures[1]}."
    )
    return Ambiguity(message, (column,), comparison.effects if comparison else [])


def describe_no_overlap(experiment: Experiment, assignment: Assignment) -> Ambiguity:
    columns = list_region_columns(assignment.regions)
    message = (
        f"The arms have almost no overlap: who got {experiment.arms[0]!r} is almost fully determined by "
        f"{format_list(columns, 6)}. No similar rows got different arms, so no effect can be estimated, and dropping "
        "the column that set the arm does not change that. Use data in which arms were randomised, as with --explore. "
        "If such a column was recorded after the offer, pass --design randomized, or --drop one that only describes "
        "the offer; if it names the unit that was randomised, pass it to --cluster."
    )
    outcomes = list_outcome_names(experiment)
    effects = [Effect(arm, outcome, np.nan, UNKNOWN) for outcome in outcomes for arm in experiment.arms[1:]]
    return Ambiguity(message, columns, effects)


def compare_effects(
    first: Experiment, second: Experiment, seed: int, context: ExecutionContext, min_errors: float = _MATERIAL_ERRORS
) -> EffectComparison:
    roles, effects = first.roles, (_estimate_on_sample(experiment, seed, context) for experiment in (first, second))
    pairs = list(zip(*effects, strict=True))

    def compute_difference(pair: tuple[Effect, Effect]) -> float:
        one, other = (effect.effect for effect in pair)
        if np.isnan(one.value) != np.isnan(other.value):
            return np.inf
        floor = _MATERIAL_FRACTION * max(abs(one.value), abs(other.value))
        return float(np.nan_to_num(abs(one.value - other.value) / max(min_errors * other.error, floor, 1e-12)))

    objective = [pair for pair in pairs if pair[0].outcome == (roles.value or roles.funnel[-1])]
    largest = max(objective, key=compute_difference)
    if compute_difference(largest) <= 1:
        largest = max(pairs, key=compute_difference)
    subject = f"the effect of {largest[0].arm!r} on {largest[0].outcome!r}"
    first_text, second_text = (_format_effect(effect.effect, effect.outcome in roles.funnel) for effect in largest)
    spanning = [replace(one, effect=_span_intervals(one.effect, other.effect)) for one, other in pairs]
    return EffectComparison(subject, first_text, second_text, compute_difference(largest) > 1, spanning)


def _estimate_on_sample(experiment: Experiment, seed: int, context: ExecutionContext) -> list[Effect]:
    eval_set = EvaluationSet(experiment)
    if len(experiment) > (max_rows := _MAX_SCORES // len(experiment.arms)):
        rows, probability = sample_by_group(experiment.dataset.compute_depth(), max_rows, np.random.default_rng(seed))
        eval_set = EvaluationSet(experiment, rows, 1 / probability)
    return estimate_effects(eval_set, estimate_scores(eval_set, seed, context)[0])


def _span_intervals(first: Estimate, second: Estimate) -> Estimate:
    return replace(first, low=float(np.minimum(first.low, second.low)), high=float(np.maximum(first.high, second.high)))


def _format_effect(effect: Estimate, is_rate: bool) -> str:
    if np.isnan(effect.value):
        return "unknown"
    scaled = effect * (100 if is_rate else 1)
    digits = int(np.clip(1 - np.floor(np.log10(np.fmax(scaled.error, 1e-6) * 4)), 0, 6))
    value, low, high = (f"{number:+z,.{digits}f}" for number in (scaled.value, scaled.low, scaled.high))
    return f"{value}{' points' * is_rate} ({low} to {high})"
