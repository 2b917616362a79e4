"""The keys of summary.json and `to_dict`, and the columns of `to_frame`. They stay fixed when fields are renamed."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_origin

import pyarrow as pa

from chainlift.stats.estimates import UNKNOWN, Estimate

# By class name, in output order: `key`, or `key=attribute` where the Python name differs. `-field` is not written.
RECORD_KEYS = {
    "ArmSummary": "rows rates value",
    "Audit": "rows roles features left_out=excluded_features arms assignment balance_p_value effects findings design "
    "assumptions checks",
    "BaselineComparison": "name gain lead",
    "Candidate": "plan response beats_random beats_single_arms beats_response loss seconds",
    "Comparison": "answer maximises=objective terms=constraints customers judged_rows=evaluation_row_count method "
    "audit models gain_gaps loss_gaps failures",
    "FeatureImportance": "feature share=variance_fraction",
    "Effect": "arm outcome control effect",
    "Estimate": "value error low high",
    "Evaluation": "answer subject maximises=objective in_money terms=constraints customers "
    "judged_rows=evaluation_row_count method audit arm_gains stage_parts plan curve quality responders others "
    "violations withheld matched_fraction forecast_spend=predicted_spend has_fallback segments",
    "Finding": "kind message columns",
    "FunnelEvaluation": "answer judged_rows=evaluation_row_count method audit events=event_counts baseline independent "
    "models loss_gaps seconds failures",
    "GainCurve": "axis points plan everyone=single_arms most_profitable last_unit=marginal_gain",
    "GainPoint": "spend gain",
    "PairedDifference": "size=estimate real=is_significant",
    "PolicyValue": "gain promised=predicted_gain has_costs spend realised_spend roi rows outcomes single_arms "
    "best_single_arm best_single_reach=best_arm_treated_fraction best_single_allowed=best_arm_eligible_fraction random "
    "beats_rivals=beats_baselines extra_spend treats_anyone",
    "Quality": "arm outcome qini rate top_uplift curve slope raw_slope groups=quintiles qini_lead",
    "Quintile": "predicted observed",
    "PolicyEstimate": "policy measure level change relative_change",
    "Readout": "rows readings extra_roi findings design",
    "Responders": "drivers segments rule judged_rows=evaluation_row_count",
    "Roles": "treatment control funnel value id features drop cluster strata propensity time weight bands guardrail "
    "fill_earlier categorical design split window value_cap missing_value",
    "Rule": "arm conditions matches=matching_fraction reach=treated_fraction gain plan_gain lead",
    "Segment": "feature label share=fraction arm effect stage_effect among_survivors=conditional_effect",
    "SegmentResult": "column label rows effects plan_gain",
    "SendList": "maximises=objective terms=constraints rows customers expected_gain expected_spend realised_spend "
    "findings in_sample -table -prices",
    "StageContribution": "arm stage part=estimate",
    "StageMetrics": "log_loss auc observed_over_predicted slope groups=quintiles loss_saved=loss_reduction auc_lead "
    "verdict",
    "Trial": "settings outcome value",
    "Tuning": "answer objective trials best settings final_rows=test_row_count tuned default lead value "
    "model=model_name -model",
    "Violation": "option limit measured arm",
}


@cache
def get_attributes(record_type: type) -> dict[str, str]:
    """Return the attribute of each key. Raise TypeError if a field is neither declared nor excluded."""
    entries = [entry.split("=") for entry in RECORD_KEYS.get(record_type.__name__, "").split()]
    if undeclared := {field.name for field in fields(record_type)} - {entry[-1].lstrip("-") for entry in entries}:
        raise TypeError(f"Declare or exclude the fields {sorted(undeclared)} in RECORD_KEYS[{record_type.__name__!r}].")
    return {entry[0]: entry[-1] for entry in entries if not entry[0].startswith("-")}


def get_items(record: Any) -> dict[str, Any]:
    return {key: getattr(record, attribute) for key, attribute in get_attributes(record.__class__).items()}


def to_builtins(value: Any) -> Any:
    """Convert recursively to the types that JSON supports. NaN and infinity become None."""
    if is_dataclass(value):
        return to_builtins(get_items(value))
    if isinstance(value, dict):
        return {key: to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtins(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value.item() if hasattr(value, "item") else value


def format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def build_frame(records: Iterable[Any], record_type: type | None = None) -> pa.Table:
    """Flatten each record or dict to a row. If there are none, the required fields of `record_type` are the columns."""
    rows = [dict(_flatten(record)) for record in records]
    columns = dict.fromkeys(column for row in rows for column in row)
    if record_type and not rows:
        types = {field.name: field.type for field in fields(record_type)}
        for key, attribute in get_attributes(record_type).items():
            if get_origin(types[attribute]) not in (list, UnionType):
                columns.update(_flatten(UNKNOWN if types[attribute] is Estimate else "", key))
    return pa.table({column: [row.get(column) for row in rows] for column in columns})


def _flatten(value: Any, column: str = "") -> Iterator[tuple[str, Any]]:
    """An estimate `x` becomes `x`, `x_error`, `x_low` and `x_high`. Lists are omitted: they are separate tables."""
    if isinstance(value, Estimate):
        yield from ((column if key == "value" else f"{column}_{key}", item) for key, item in get_items(value).items())
    elif is_dataclass(value) or isinstance(value, Mapping):
        for key, item in (value if isinstance(value, Mapping) else get_items(value)).items():
            yield from _flatten(item, f"{column}_{key}" if column else key)
    elif isinstance(value, tuple):
        yield column, ", ".join(map(str, value))
    elif value is not None and not isinstance(value, list):
        yield column, value
