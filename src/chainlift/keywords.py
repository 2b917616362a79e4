"""The keywords of the public functions, with the types that callers may pass. None stands for the default.

The class of the same group in `config/options.py` has their defaults, descriptions and parsed types.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

type Columns = str | Iterable[str] | None
type LabeledAmounts = Mapping[Any, float | str] | Iterable[str] | str | None
type LabeledColumns = Mapping[Any, str] | Iterable[str] | str | None
type Settings = Mapping[str, Any] | Iterable[str] | str


class RoleKeywords(TypedDict, total=False):
    treatment: str | None
    control: str | float | None
    funnel: Columns
    value: str | None
    id: str | None
    features: Columns
    drop: Columns
    cluster: str | None
    strata: Columns
    propensity: Columns
    time: str | None
    weight: str | None
    bands: Iterable[float | str] | float | None
    guardrail: Columns
    fill_earlier: bool
    categorical: Columns
    design: Literal["randomized", "observational"] | None
    split: LabeledAmounts
    window: str | None
    value_cap: float | str | None
    missing_value: Literal["zero", "drop"] | None


class MoneyKeywords(TypedDict, total=False):
    cost: LabeledAmounts
    redemption_cost: LabeledAmounts
    worth: LabeledAmounts | float
    margin: float | None
    budget: float | None


class LimitKeywords(TypedDict, total=False):
    cap: LabeledAmounts
    eligible: LabeledColumns
    min_roi: float | None
    assign_by: str | None
    holdout: float
    explore: float
    any_arm: bool
    keep: Columns
    campaign: str | None


class ScoreKeywords(TypedDict, total=False):
    scores: LabeledColumns
    scores_in: Literal["outcome", "value"]


class ParseKeywords(TypedDict, total=False):
    decimal: Literal["point", "comma"] | None
    dates: Literal["day-first", "month-first"] | None
    totals: Literal["skip", "keep"] | None
    duplicates: Literal["first", "number"] | None
    encoding: str | None


class SearchKeywords(TypedDict, total=False):
    objective: Literal["loss", "auuc"]
    trials: int
    time_limit: float | None


class SeedKeywords(TypedDict, total=False):
    seed: int | None


class SimulationKeywords(TypedDict, total=False):
    arms: int
    stages: int
    effect: float
    variety: float
    control_share: float | None
    targeting: float
    household: int
    noise: int


class AuditKeywords(RoleKeywords, ParseKeywords, SeedKeywords): ...


class FitKeywords(AuditKeywords, MoneyKeywords): ...


class RunKeywords(FitKeywords, LimitKeywords): ...


class EvaluateKeywords(RunKeywords, ScoreKeywords): ...


class TuneKeywords(FitKeywords, SearchKeywords): ...


class RankKeywords(MoneyKeywords, ParseKeywords, SeedKeywords): ...


class PlanKeywords(RankKeywords, LimitKeywords, ScoreKeywords): ...


class SeededSimulationKeywords(SimulationKeywords, SeedKeywords): ...
