"""The names that model files store. They are the format, and stay fixed when classes and attributes are renamed."""

from importlib import import_module
from typing import Any

from chainlift.errors import DataError


class RecordSchema:
    """How one class is stored.

    Args:
        class_path: Relative to the package. The class is imported only when a file holds such a record.
        keys: The stored keys in order, separated by spaces. One whose attribute has another name is `key:attribute`.
    """

    def __init__(self, class_path: str, keys: str) -> None:
        self.class_path = f"chainlift.{class_path}"
        self.attributes = {entry.split(":")[0]: entry.split(":")[-1] for entry in keys.split()}

    def import_class(self) -> Any:
        module, _, name = self.class_path.rpartition(".")
        return getattr(import_module(module), name)


RECORD_SCHEMAS = {
    "Fitted": RecordSchema(
        "policy.fitted_model.FittedModel",
        "encoder funnel value arms labels shares:arm_fractions events:event_counts value_spread:value_variance "
        "roles fingerprints support profile misfit:calibration_error money repeats posterior is_continuous",
    ),
    "Encoder": RecordSchema("data.encoder.Encoder", "numbers categories columns"),
    "Number": RecordSchema("data.encoder.NumericFeature", "name kind low high centre width scale shift"),
    "Category": RecordSchema("data.encoder.CategoricalFeature", "name levels kind"),
    "Calibration": RecordSchema("stats.calibration.Calibration", "level offset slope"),
    "Fingerprint": RecordSchema(
        "policy.row_fingerprint.Fingerprint", "whole:digest keys:row_hashes results:outcome_codes"
    ),
    "Support": RecordSchema("causal.support.Support", "columns strata seen regions"),
    "Region": RecordSchema("causal.feature_regions.Region", "predicates arms is_structural_zero"),
    "Predicate": RecordSchema("causal.feature_regions.Predicate", "column kind operator value negated"),
    "Profile": RecordSchema("policy.drift.FeatureProfile", "edges shares:fractions rows:effective_rows"),
    "Roles": RecordSchema(
        "config.options.Roles",
        "treatment control funnel value id features drop cluster strata "
        "propensity time weight bands guardrail fill_earlier categorical design split window value_cap missing_value",
    ),
    "Money": RecordSchema("config.options.Money", "cost redemption_cost worth margin budget"),
    "Constant": RecordSchema("predictors.composites.ConstantPredictor", "values"),
    "Trees": RecordSchema("predictors.trees.TreePredictor", "booster arms:arm_count"),
    "Traits": RecordSchema(
        "bayesian.predictor.BasisExpansion",
        "numbers:numeric_count fields:input_features starts:table_offsets positions:lookup_table reads:factor_inputs "
        "terms:factor_parameters factors:function_factors weights:coefficients propensity_index link",
    ),
    "PropensityIndex": RecordSchema("bayesian.propensity_index.PropensityIndex", "offsets table"),
    "AmountLink": RecordSchema("bayesian.links.AmountLink", "center scale curvature low high"),
    "Posterior": RecordSchema("bayesian.posterior.Posterior", "mean deviations diagnostics"),
    "Diagnostics": RecordSchema(
        "bayesian.diagnostics.Diagnostics", "r_hat high_r_hat_fraction effective_sample_size chains draws sweeps"
    ),
    "FitResult": RecordSchema("bayesian.posterior.FitResult", "funnel value posterior chain_states"),
    "Chain": RecordSchema("predictors.composites.StageProduct", "stages"),
    "Join": RecordSchema("predictors.composites.Concatenation", "parts:children axis"),
    "Sum": RecordSchema("predictors.composites.WeightedSum", "parts:children weights"),
    "Odds": RecordSchema("predictors.composites.OddsProduct", "parts:children"),
    "Shifted": RecordSchema("predictors.composites.ShiftedFunnel", "funnel:baseline effect:uplift"),
    "Calibrated": RecordSchema("predictors.composites.CalibratedFunnel", "funnel calibration"),
    "SingleStage": RecordSchema("predictors.composites.SingleStage", "child"),
    "ValueEffects": RecordSchema("predictors.composites.ValueEffects", "value effects"),
    "CalibratedValue": RecordSchema("predictors.composites.CalibratedValue", "value offset slope"),
    "Network": RecordSchema("models.neural.predictor.NetworkPredictor", "model settings shape weights"),
}
_STORED_TYPES = {schema.class_path: name for name, schema in RECORD_SCHEMAS.items()}


def get_stored_type(record: object) -> str:
    """Return the key in `RECORD_SCHEMAS` of a record's class."""
    if (class_path := f"{type(record).__module__}.{type(record).__name__}") not in _STORED_TYPES:
        raise DataError(f"The model contains a {type(record).__name__}, which a model file cannot store.")
    return _STORED_TYPES[class_path]
