"""The plans on the efficient frontier of gain against spend."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from chainlift.decide.greedy import build_hull_path
from chainlift.decide.problem import aggregate_groups, build_problem, compute_budget_slack
from chainlift.decide.solver import solve_problem


def sweep(
    gain: ArrayLike,
    cost: ArrayLike | None,
    budgets: Iterable[float],
    *,
    caps: ArrayLike | None = None,
    eligible: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    fixed_spend: float = 0.0,
    keys: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    random_state: int = 0,
) -> Iterator[np.ndarray]:
    """Yield the arms (rows,) at each budget, or the cheapest plan if it is infeasible. See `allocate` for arguments.

    Without caps, the convex hull's steps are sorted once, and each plan stops at the first that exceeds its budget,
    whereas `allocate` also spends the slack. With caps, or with no finite budget, each plan is solved separately.

    >>> [arm.tolist() for arm in sweep([[3.0], [1.0]], [1.0], budgets=[1, 2])]
    [[1, 0], [1, 1]]
    """
    rows = build_problem(gain, cost, caps=caps, eligible=eligible, keys=keys, weight=weight, seed=random_state)
    units, unit_index = aggregate_groups(rows, groups)
    slacks = compute_budget_slack(units, list(budgets), fixed_spend)
    if units.has_caps or (slacks == np.inf).all():
        return (solve_problem(replace(units, budget=slack)).arm[unit_index] for slack in slacks)
    path = build_hull_path(*units.build_options(), units.get_weights())
    return (path.solve(slack)[0][unit_index] for slack in slacks)
