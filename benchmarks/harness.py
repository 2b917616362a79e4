"""Model fitting, timing and table formatting that the benchmarks share."""

import json
import time
from functools import partial

import numpy as np
from scipy import stats

import chainlift


def measure_time(clock, function, *arguments):
    """Return the result of calling `function`, and the seconds that the call took by `clock`."""
    start = clock()
    return function(*arguments), clock() - start


measure_cpu_time, measure_wall_time = partial(measure_time, time.process_time), partial(measure_time, time.perf_counter)


def compute_margin(values):
    """Return the half-width of the 95% t interval for the mean of `values`."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def format_mean(values, digits):
    """Format the mean and, given several values, its 95% interval."""
    return f"{np.mean(values):.{digits}f}" + (f" ± {compute_margin(values):.{digits}f}" if len(values) > 1 else "")


def print_row(*cells, header=False):
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(cells)} |" + f"\n{'|---' * len(cells)}|" * header, flush=True)


def parse_setting(text):
    """Parse NAME=VALUE. A value that is not JSON is a string."""
    name, value = text.split("=")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def create_model(specification, seed, control="control"):
    """`specification` is a model's name and any settings, such as cfrnet:distance=wasserstein."""
    name, *settings = specification.split(":")
    return chainlift.MODELS[name](control=control, random_state=seed, **dict(map(parse_setting, settings)))


def fit_model(specification, campaign, seed):
    train, model = campaign.train, create_model(specification, seed)
    return model.fit(train[campaign.features], train[campaign.stages], treatment=train.arm, sample_weight=train.weight)


def predict_uplift(specification, campaign, seed):
    """Fit a model, and return last-stage uplift with shape (test rows, treated arms)."""
    return fit_model(specification, campaign, seed).predict(campaign.test[campaign.features])
