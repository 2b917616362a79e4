"""The joint shadow prices of a budget and caps, by Newton's method on the entropy-smoothed Lagrangian dual.

Each unit selects its arm by a softmax of net value. As the temperature falls, the minimizer of the dual converges to
the linear program's shadow prices. Updating all prices jointly avoids the stalls of coordinate descent on ties.
"""

import numpy as np

from chainlift.decide.problem import Problem, compute_net_value

_COOLING_FACTOR = 5.0
_FINAL_TEMPERATURE = 1e-5  # relative to the mean gain; sufficient unless ties remain
_MIN_TEMPERATURE = 1e-14  # near machine precision
_MAX_NEWTON_STEPS = 30
_LOG_BARRIER = 0.05  # keeps prices positive
_LIMIT_PADDING = 0.01  # of one unit, so that a constraint with no slack has a finite price


class _SmoothedDual:
    """The dual function around given prices, in units of the temperature, which preserves precision as that falls."""

    def __init__(self, problem: Problem, gain: np.ndarray, cost: np.ndarray) -> None:
        self.cost_scale = float(np.abs(cost[1:]).mean()) or 1.0
        self.gain, self.cost = gain, cost / self.cost_scale
        weight = problem.get_weights()
        self.weight = weight / weight.mean()
        limits = np.append(problem.budget / self.cost_scale, problem.caps) / weight.mean() + _LIMIT_PADDING
        self.finite = np.flatnonzero(np.isfinite(limits))
        self.limits = limits[self.finite]

    def unpack_prices(self, prices: np.ndarray) -> tuple[float, np.ndarray]:
        """Split the finite limits' prices into the budget's price and one price per treated arm."""
        all_prices = np.zeros(len(self.gain))
        all_prices[self.finite] = prices
        return all_prices[0], all_prices[1:]

    def evaluate(self, logits: np.ndarray, price_change: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the dual objective after `price_change`, and the softmax probabilities (arms, units)."""
        probability = compute_net_value(logits, self.cost, *self.unpack_prices(price_change))
        max_logit = probability.max(axis=0)
        probability -= max_logit
        np.exp(probability.clip(min=-50.0, out=probability), out=probability)
        total = probability.sum(axis=0)
        probability /= total
        return float(((max_logit + np.log(total)) * self.weight).sum() + price_change @ self.limits), probability

    def compute_derivatives(self, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient, which is each constraint's slack, and the Hessian, the covariance of their usage."""
        weighted = probability * self.weight
        mean_cost = np.einsum("ij,ij->j", probability, self.cost)
        centered_cost = self.cost - mean_cost
        usage = weighted.sum(axis=1)
        hessian = np.diag(usage) - weighted @ probability.T
        usage[0] = (mean_cost * self.weight).sum()  # control has no cap, so index 0 holds the budget
        weighted *= centered_cost
        hessian[0] = hessian[:, 0] = weighted.sum(axis=1)
        hessian[0, 0] = np.einsum("ij,ij->", weighted, centered_cost)
        return self.limits - usage[self.finite], hessian[self.finite][:, self.finite]

    def minimize(self, prices: np.ndarray, temperature: float) -> tuple[np.ndarray, int]:
        """Return the optimal prices at `temperature`, and the count of units whose assignment is fractional."""
        logits = compute_net_value(self.gain, self.cost, *self.unpack_prices(prices))
        logits = (logits - logits.max(axis=0)) / temperature
        start, change, trust_radius = prices / temperature, np.zeros(len(prices)), 4 * _COOLING_FACTOR
        objective, probability = self.evaluate(logits, change)
        for _ in range(_MAX_NEWTON_STEPS):
            slack, hessian = self.compute_derivatives(probability)
            current = start + change
            gradient = slack - _LOG_BARRIER / current
            hessian += np.diag(np.maximum(slack, _LOG_BARRIER / current) / current + 1e-9)
            step = -np.linalg.solve(hessian, gradient)
            if -gradient @ step < 0.01:
                break
            step /= max(1.0, np.abs(step).max() / trust_radius, (-step / current).max() / 0.99)
            while np.abs(step).max() > 1e-6:  # backtracking line search
                candidate, probability = self.evaluate(logits, change + step)
                if candidate - _LOG_BARRIER * np.log1p(step / current).sum() <= objective + 0.1 * gradient @ step:
                    break
                step /= 4
            else:
                break
            objective, change, trust_radius = candidate, change + step, max(4 * np.abs(step).max(), _COOLING_FACTOR)
        return (start + change) * temperature, int((probability.max(axis=0) < 0.99).sum())


def compute_shadow_prices(problem: Problem, gain: np.ndarray, cost: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the shadow prices of the budget and of each cap. `gain` and `cost` are from `Problem.build_options`."""
    dual = _SmoothedDual(problem, gain, cost)
    magnitudes = np.abs(gain[gain > -np.inf])
    gain_scale = float(magnitudes.mean()) or 1.0
    # An initial temperature of at least the largest gain keeps the dual smooth even where a few units dominate.
    temperature = max(float(magnitudes.max()), gain_scale)
    prices = np.full(len(dual.limits), temperature)
    while True:
        prices, fractional_count = dual.minimize(prices, temperature)
        if temperature < gain_scale * (_FINAL_TEMPERATURE if fractional_count <= len(prices) + 1 else _MIN_TEMPERATURE):
            break
        temperature /= _COOLING_FACTOR
    # A price that is positive only because of the barrier is zero.
    budget_price, cap_prices = dual.unpack_prices(np.where(prices > temperature, prices, 0.0))
    return budget_price / dual.cost_scale, cap_prices
