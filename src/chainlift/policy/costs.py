"""What arms cost and outcomes are worth, as arrays. It prices both predictions and doubly robust scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from chainlift.config.options import Amounts, Money
from chainlift.config.values import Amount, LabeledValue
from chainlift.data.checks import read_finite_numbers, validate_rows
from chainlift.data.label_matching import index_by_label
from chainlift.errors import DataError
from chainlift.io.table import Table
from chainlift.stats.estimates import Rows
from chainlift.stats.potential_outcomes import Outcomes


@dataclass(frozen=True)
class Payoffs:
    """The expected amounts of each row under each arm, (rows, arms)."""

    benefit: np.ndarray  # margin on value and worth; or, with neither, the last stage
    cost: np.ndarray
    gain: np.ndarray  # what a plan maximises: benefit less cost where both are money, else benefit

    def __getitem__(self, rows: Rows) -> "Payoffs":
        return Payoffs(self.benefit[rows], self.cost[rows], self.gain[rows])


@dataclass(frozen=True)
class CostModel:
    """An array whose amounts are the same for all rows has a single row."""

    sending: np.ndarray  # (rows, arms)
    redemption_cost: np.ndarray  # (rows, arms), paid at the last stage
    percent: np.ndarray  # (arms,), the fraction of the order paid at the last stage
    worth: np.ndarray  # (rows, stages)
    margin: float
    in_money: bool  # whether outcomes have a value or a worth
    columns: tuple[str, ...]  # the columns that amounts are read from
    # (rows, 1): the multiplier of each row's outcomes, which is 1 / n where an id's n rows are averaged
    exposure: np.ndarray = field(default_factory=lambda: np.ones((1, 1)))

    def __getitem__(self, rows: Rows) -> "CostModel":
        arrays = {name: getattr(self, name) for name in ("sending", "redemption_cost", "worth", "exposure")}
        return replace(self, **{name: array[rows] for name, array in arrays.items() if len(array) > 1})

    @property
    def has_redemption_costs(self) -> bool:
        return bool(self.redemption_cost.any() or self.percent.any())

    @property
    def has_costs(self) -> bool:
        return self.has_redemption_costs or bool(self.sending.any())

    def compute_payoffs(self, outcomes: Outcomes) -> Payoffs:
        if (self.exposure != 1).any():
            value = None if outcomes.value is None else outcomes.value * self.exposure
            outcomes = Outcomes(outcomes.funnel * self.exposure[:, :, None], value)
        conversion = outcomes.funnel[:, :, -1]
        cost = np.broadcast_to(self.sending, (len(conversion), len(self.percent)))
        if self.has_redemption_costs:
            order_value = conversion * self.worth[:, -1:] if outcomes.value is None else outcomes.value
            cost = cost + self.redemption_cost * conversion + self.percent * order_value
        if not self.in_money:
            return Payoffs(*np.broadcast_arrays(conversion, cost, conversion))
        benefit = np.zeros(cost.shape)
        benefit += 0 if outcomes.value is None else outcomes.value
        for stage in np.flatnonzero(self.worth.any(axis=0)):
            benefit += self.worth[:, [stage]] * outcomes.funnel[:, :, stage]
        benefit *= self.margin
        return Payoffs(benefit, cost, benefit - cost)


def build_cost_model(
    money: Money, table: Table, arms: Sequence[str], stages: Sequence[str], has_value: bool
) -> CostModel:
    """Match `money` to `arms` and `stages`, and read any per-row amounts from `table`."""
    send_costs = index_by_label(money.cost, arms, "--cost")
    redemption_costs = index_by_label(money.redemption_cost, arms, "--redemption-cost")
    if has_value and (unlabeled := [item for item in money.worth if None in item.candidates]):
        raise DataError(
            f"--worth {unlabeled[0]} would count each outcome twice, since there is a value column. Leave it out; or, "
            f"for worth on top of the value, name its stage: --worth '{stages[-1]}={unlabeled[0]}'."
        )
    worth = index_by_label(money.worth, stages, "--worth", "stages")

    percent = np.zeros(len(arms))
    for arm in [arm for arm, amount in redemption_costs.items() if amount.is_percentage]:
        percent[arm] = (amount := redemption_costs.pop(arm)).number
        if not (has_value or len(stages) - 1 in worth):
            raise DataError(
                f"--redemption-cost {amount} needs an order value. Pass --value or --worth, or a flat amount."
            )
    in_money = has_value or bool(worth)
    if money.margin is not None and not in_money:
        raise DataError(f"--margin is {money.margin:g}, but needs --value or --worth.")
    amounts = (*send_costs.values(), *redemption_costs.values(), *worth.values())
    columns = [amount.column for amount in amounts if amount.column is not None]
    return CostModel(
        sending=_read_amounts(send_costs, len(arms), table, "--cost"),
        redemption_cost=_read_amounts(redemption_costs, len(arms), table, "--redemption-cost"),
        percent=percent,
        worth=_read_amounts(worth, len(stages), table, "--worth", minimum=-np.inf),
        margin=money.margin or 1.0,
        in_money=in_money,
        columns=tuple(dict.fromkeys(map(table.find_column, columns))),
    )


def update_money(stored: Money, given: Money, arms: Sequence[str], stages: Sequence[str]) -> Money:
    """Return `stored`, overridden by each amount in `given`."""

    def merge_costs(old: Amounts, new: Amounts, option: str) -> Amounts:
        amounts = index_by_label(old, arms, option) | index_by_label(new, arms, option)
        return tuple(LabeledValue.from_pair(arms[index], amount) for index, amount in amounts.items())

    old_worth, new_worth = (index_by_label(money.worth, stages, "--worth", "stages") for money in (stored, given))
    kept_worth = [LabeledValue.from_pair(stages[i], amount) for i, amount in old_worth.items() if i not in new_worth]
    return Money(
        cost=merge_costs(stored.cost, given.cost, "--cost"),
        redemption_cost=merge_costs(stored.redemption_cost, given.redemption_cost, "--redemption-cost"),
        worth=(*kept_worth, *given.worth),
        margin=stored.margin if given.margin is None else given.margin,
        budget=stored.budget if given.budget is None else given.budget,
    )


def _read_amounts(amounts: dict[int, Amount], width: int, table: Table, option: str, minimum: float = 0) -> np.ndarray:
    """Return (rows, width) if any of `amounts` is a column, and otherwise (1, width)."""
    array = np.zeros((len(table) if any(amount.column is not None for amount in amounts.values()) else 1, width))
    for index, amount in amounts.items():
        if amount.column is None:
            array[:, index] = amount.number
            continue
        column = table.find_column(amount.column, option)
        array[:, index] = values = read_finite_numbers(table, column)
        is_percentage = np.array(["%" in str(value) for value in table.take(slice(100)).get_values(column)])
        validate_rows(table, column, is_percentage, "must hold amounts of money", "Give a percentage as ARM=10%.")
        validate_rows(table, column, values < minimum, "must hold costs of 0 or more", "Give control a cost instead.")
    return array
