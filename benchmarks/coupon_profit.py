"""Compare the profit of costing a percent-off coupon per row with that of ranking by uplift at an average cost.

    python benchmarks/coupon_profit.py [MODEL]

Both plans use the same fitted model and are evaluated on the true outcomes of new customers. The baseline's gain is a
row's uplift in orders times the mean order value, minus the coupon's mean cost. Its budget is adjusted until its true
spend equals that of chainlift's plan, or the budget no longer binds.
"""

import sys

import numpy as np
from scipy import stats

import chainlift

ROW_COUNT, MARGIN, BUDGET, SEED_COUNT = 60_000, 0.5, 15_000, 6
DISCOUNTS = np.array([0, 0.1, 0.2])


def compare_plans(seed, model_name, rows=ROW_COUNT):
    """Return the true incremental profit and spend of chainlift's plan, then of the baseline."""
    train, test = (chainlift.simulate(rows, seed=2 * seed + offset) for offset in (0, 1))
    roles = {"treatment": "offer", "control": "none", "funnel": train.stages, "value": "spend", "id": "customer_id"}
    model = chainlift.fit(train.table, model=model_name, seed=seed, **roles)

    def compute_profit_and_spend(arm):
        value = test.value[np.arange(rows), arm]
        return ((MARGIN - DISCOUNTS[arm]) * value - MARGIN * test.value[:, 0]).sum(), DISCOUNTS[arm] @ value

    costs = {arm: f"{100 * discount:g}%" for arm, discount in zip(test.arms, DISCOUNTS, strict=True)}
    plan = chainlift.plan(model, test.table, redemption_cost=costs, margin=MARGIN, budget=BUDGET * rows / ROW_COUNT)
    planned_arm = np.array([test.arms.index(arm) for arm in plan.table["arm"].to_pylist()])
    row_cost_result = compute_profit_and_spend(planned_arm)

    log = train.table.to_pandas()
    cost = (DISCOUNTS * log.groupby("offer").spend.mean()[list(test.arms)].to_numpy())[1:]
    gain = MARGIN * log.spend[log.order == 1].mean() * model.predict(test.table) - cost
    budget = row_cost_result[1]
    for _ in range(8):
        average_cost_result = compute_profit_and_spend(chainlift.allocate(gain, cost, budget).arm)
        budget *= row_cost_result[1] / max(average_cost_result[1], 1)
    return (*row_cost_result, *average_cost_result)


def format_interval(values):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{np.mean(values):,.0f} ({low:,.0f} to {high:,.0f})"


if __name__ == "__main__":
    model_name = sys.argv[1] if sys.argv[1:] else "auto"
    results = [compare_plans(seed, model_name) for seed in range(SEED_COUNT)]
    profit, spend, baseline_profit, baseline_spend = np.transpose(results)
    print(f"priced row by row: profit {format_interval(profit)}, spend {spend.mean():,.0f}")
    print(f"average cost: profit {format_interval(baseline_profit)}, spend {baseline_spend.mean():,.0f}")
    print(f"difference: {format_interval(profit - baseline_profit)}")
