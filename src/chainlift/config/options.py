"""The parsed configuration, in groups. Their docstrings supply the help of the commands and the public functions.

This module imports no third-party library, so that `chainlift --help` is fast.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, get_args

from chainlift.config import values
from chainlift.config.validation import convert_value
from chainlift.config.values import Amount, ColumnReference, Duration, LabeledValue, NumberList, Parser
from chainlift.errors import DataError

type Amounts = tuple[LabeledValue[Amount], ...]
type ColumnReferences = tuple[LabeledValue[ColumnReference], ...]


def _parsed_field(parser: Parser, default: Any = ()) -> Any:
    return field(default=default, metadata={"parser": parser})


def _labeled_field(parse_value: Parser) -> Any:
    return _parsed_field(partial(values.parse_labeled, parse_value=parse_value))


@dataclass(frozen=True)
class OptionGroup:
    """The constructor accepts what `keywords.py` declares, and converts it to the type of each field."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value, flag = getattr(self, option.name), f"--{option.name.replace('_', '-')}"
            if isinstance(value, values.ParsedText):  # from `dataclasses.replace`
                continue
            if value is None or value is option.default:
                value = option.default
            elif "parser" in option.metadata or option.default == ():
                value = option.metadata.get("parser", values.parse_strings)(value, flag)
            else:
                annotation = get_args(option.type)[0] if option.default is None else option.type
                value = str(value) if annotation is str else convert_value(value, annotation, flag)
            object.__setattr__(self, option.name, value)


@dataclass(frozen=True, kw_only=True)
class Roles(OptionGroup):
    """What each column of an experiment means.

    Args:
        treatment: The column that holds each row's arm.
        control: The arm that the others are compared with. May be left out for 0/1 and true/false.
        funnel: The stages in order, separated by commas. Each is a 0/1 column or a condition such as `clicks>0`,
            `churned=0` or `ordered_at:present`.
        value: The column that holds the revenue of the last stage. Alone, it implies the stage `value>0`.
        id: The column that names each customer.
        features: The only columns to learn from. By default, all that have no other role.
        drop: Columns not to learn from, such as any recorded after the offer went out.
        cluster: The column that names the unit that was randomised, such as a household.
        strata: The columns within whose combinations arms were randomised.
        propensity: The column that holds each row's probability of the arm that it got; or a column for each arm.
        time: A date or number column. The plan is then evaluated on the latest rows.
        weight: The column of sample weights.
        bands: Edges that cut a numeric treatment into arms: `6,8` gives "up to 6", "6 to 8" and "over 8".
        guardrail: Columns or conditions that record a harm outside the funnel, such as unsubscribing.
        fill_earlier: Let a later stage imply the earlier ones, as for an order whose click was not tracked.
        categorical: Columns to read as labels although they hold numbers, such as postcodes.
        design: States why arms differ in some columns. `randomized` leaves those columns out as recorded after the
            offer; `observational` adjusts for them.
        split: ARM=FRACTION, the intended fraction of each arm, for a sample-ratio test.
        window: How long after --time an outcome counts, such as 14d, 36h or 2w.
        value_cap: The largest absolute value to count, or `none`. By default only an isolated outlier is capped.
        missing_value: Whether an empty --value cell means zero, or is unknown so that its row is dropped.
    """

    treatment: str | None = None
    control: str | None = None
    funnel: tuple[str, ...] = ()
    value: str | None = None
    id: str | None = None
    features: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    cluster: str | None = None
    strata: tuple[str, ...] = ()
    propensity: tuple[str, ...] = ()
    time: str | None = None
    weight: str | None = None
    bands: tuple[NumberList, ...] = _parsed_field(values.parse_bands)
    guardrail: tuple[str, ...] = ()
    fill_earlier: bool = False
    categorical: tuple[str, ...] = ()
    design: Literal["randomized", "observational"] | None = None
    split: Amounts = _parsed_field(values.parse_split)
    window: Duration | None = _parsed_field(values.parse_duration, None)
    value_cap: Amount | None = _parsed_field(values.parse_value_cap, None)
    missing_value: Literal["zero", "drop"] | None = None

    @property
    def band_edges(self) -> list[float]:
        return [edge for item in self.bands for edge in item.numbers]


@dataclass(frozen=True, kw_only=True)
class Money(OptionGroup):
    """What arms cost and outcomes are worth. An AMOUNT is a number, or @COL for a column.

    Args:
        cost: ARM=AMOUNT, paid on sending. Repeat it for each arm; control may have one too.
        redemption_cost: ARM=AMOUNT or ARM=10%, paid only by rows that reach the last stage.
        worth: [STAGE=]AMOUNT, what reaching a stage is worth. Without a stage, the last.
        margin: The fraction of value and worth that is kept as profit. 1 by default.
        budget: The maximum total spend. `inf` lifts a budget that the model remembers.
    """

    cost: Amounts = _labeled_field(values.parse_amount)
    redemption_cost: Amounts = _labeled_field(values.parse_redemption_cost)
    worth: Amounts = _parsed_field(values.parse_worth)
    margin: float | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin is not None and not 0 < self.margin <= 1:
            raise DataError(f"--margin is {self.margin:g}, but must be a fraction above 0 and at most 1, such as 0.3.")
        if self.budget not in (None, math.inf):
            values.parse_number(self.budget, "--budget")


@dataclass(frozen=True, kw_only=True)
class Limits(OptionGroup):
    """What a plan must respect, besides its budget.

    Args:
        cap: ARM=N, the maximum number of rows to give an arm (units, with --assign-by).
        eligible: ARM=COL. Only rows where that 0/1 column or condition holds may get the arm.
        min_roi: The minimum extra profit for each unit of extra spend, both over giving everyone control.
        assign_by: The column that names a unit, such as a household, whose rows get one arm and one sending cost.
            --cluster or else --id by default; `row` assigns each row alone.
        holdout: The fraction kept on control at random, to measure the plan against.
        explore: The fraction given an arm at random, so that the next model can learn from this campaign.
        any_arm: Allow arms that a row's stratum never got in the experiment.
        keep: Columns to copy into the send list.
        campaign: A name that fixes who is held out or exploring. Without it or --seed, a new one is generated.
    """

    cap: Amounts = _labeled_field(values.parse_count)
    eligible: ColumnReferences = _labeled_field(values.parse_column)
    min_roi: float | None = None
    assign_by: str | None = None
    holdout: float = 0.0
    explore: float = 0.0
    any_arm: bool = False
    keep: tuple[str, ...] = ()
    campaign: str | None = None


@dataclass(frozen=True, kw_only=True)
class Scores(OptionGroup):
    """Predicted uplift from elsewhere, standing in for a model.

    Args:
        scores: ARM=COL, the column of predicted uplift over control. Repeat it for each other arm.
        scores_in: Whether that uplift is in the probability of the last stage, or in money.
    """

    scores: ColumnReferences = _labeled_field(values.parse_column)
    scores_in: Literal["outcome", "value"] = "outcome"


@dataclass(frozen=True, kw_only=True)
class ParseOptions(OptionGroup):
    """How to parse a file whose format is ambiguous.

    Args:
        decimal: The mark before a number's fraction.
        dates: Whether 03/04/2026 starts with the day or the month.
        totals: What to do with a last row that is labelled as totals.
        duplicates: Of columns that share a name, whether to keep only the first, or to number the later ones.
        encoding: A text file's encoding, such as cp1250, where it is not UTF-8 or UTF-16.
    """

    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    totals: Literal["skip", "keep"] | None = None
    duplicates: Literal["first", "number"] | None = None
    encoding: str | None = None


@dataclass(frozen=True, kw_only=True)
class SearchOptions(OptionGroup):
    """The objective and the length of a hyperparameter search.

    Args:
        objective: `loss` is the doubly robust loss of uplift in the value or else the last stage, or log loss where
            there is no treatment. `auuc` measures only the ranking, and is noisier.
        trials: How many settings to try in all, counting those of a resumed search.
        time_limit: Seconds after which the search starts no new fit. Evaluation and the final fit are extra.
    """

    objective: Literal["loss", "auuc"] = "loss"
    trials: int = 20
    time_limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class SimulationOptions(OptionGroup):
    """Coupons of rising size are sent to customers who respond in different ways.

    Lapsed customers click more and buy more. Bargain hunters click much more, and those extra clicks buy little, so
    that among clickers the coupon seems to do harm. Loyal big spenders would have bought anyway.

    Args:
        arms: How many arms, control included. With 1 there is no treatment column.
        stages: How many stages the funnel has.
        effect: The strength of the coupons; 0 for none.
        variety: How much customers differ in their response; at 0 each coupon adds the same probability for all.
        control_share: The fraction on control. By default arms are equal.
        targeting: How strongly likely buyers were steered to larger coupons; 0 is a randomised experiment.
        household: How many rows share a household, and so an arm and a random effect.
        noise: How many columns of pure noise to add.
    """

    arms: int = 3
    stages: int = 2
    effect: float = 1.0
    variety: float = 1.0
    control_share: float | None = None
    targeting: float = 0.0
    household: int = 1
    noise: int = 0


@dataclass(frozen=True, kw_only=True)
class SeedOptions(OptionGroup):
    """What makes a result repeatable.

    Args:
        seed: Fixes every random choice. Without it they use 0, but a send list's holdout is drawn afresh.
    """

    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.seed or 0) < 0:
            raise DataError(f"--seed must be 0 or more, but is {self.seed}.")


OPTION_GROUPS = (SeedOptions, Roles, Money, Limits, Scores, SearchOptions, SimulationOptions, ParseOptions)


def parse_options(keywords: Mapping[str, Any], *groups: type[OptionGroup]) -> list[Any]:
    """Parse keyword arguments into one instance of each of `groups`."""
    group_by_name = {option.name: group for group in groups for option in fields(group)}
    if unknown := [name for name in keywords if name not in group_by_name]:
        raise DataError(f"There is no option {unknown[0]!r} here. The options are: {', '.join(group_by_name)}.")
    return [group(**{name: keywords[name] for name in keywords if group_by_name[name] is group}) for group in groups]


def override_roles(stored: Roles, overrides: Roles) -> Roles:
    """Return `stored`, overridden by each role that `overrides` sets."""
    return replace(stored, **{name: value for name, value in vars(overrides).items() if value != getattr(Roles, name)})
