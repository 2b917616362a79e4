"""Ablations of the default model: its MSE without one component, divided by its MSE with all of them.

    python benchmarks/auto_parts.py [--rows N]

Each scenario is simulated once at the same size, and fitted once for each ablation.
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from harness import predict_uplift, print_row
from scenarios import SCENARIOS
from scoring import compute_normalized_mse

from chainlift.bayesian import priors

SCENARIO_NAMES = ("two-emails", "opposed-stages", "independent-stages")
IS_HARD_SPLIT = np.array([1, 0, 0, 0, 0])[:, None]  # by bandwidth
NO_OBLIQUE_SPLITS = patch.object(priors, "_OBLIQUE_PSEUDO_COUNT", 0)


def restrict_bandwidths(mask):
    return patch.object(priors, "_SHAPE_PSEUDO_COUNTS", priors._SHAPE_PSEUDO_COUNTS * mask + 1e-200)


ABLATIONS = {
    "the earlier stages": {"last_stage_only": True},
    "the other arms": {"separate_arms": True},
    "soft splits": {"patches": [restrict_bandwidths(IS_HARD_SPLIT), NO_OBLIQUE_SPLITS]},
    "hard splits": {"patches": [restrict_bandwidths(1 - IS_HARD_SPLIT)]},
    "oblique splits": {"patches": [NO_OBLIQUE_SPLITS]},
    "the second chain": {"specification": "auto:chains=1"},
    "two thirds of the sweeps": {"specification": "auto:sweeps=50"},
}


def compute_error(campaign, specification="auto", last_stage_only=False, separate_arms=False, patches=()):
    if last_stage_only:
        campaign = replace(campaign, stages=campaign.stages[-1:])
    train = campaign.train
    subsets = [train[train.arm.isin(["control", arm])] for arm in campaign.arms[1:]] if separate_arms else [train]
    with ExitStack() as stack:
        for prior_patch in patches:
            stack.enter_context(prior_patch)
        uplifts = [predict_uplift(specification, replace(campaign, train=subset), 0) for subset in subsets]
    return compute_normalized_mse(np.hstack(uplifts), campaign.true_uplift)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=60_000)
    row_count = parser.parse_args().rows
    campaigns = [replace(SCENARIOS[name], row_count=row_count).simulate(0) for name in SCENARIO_NAMES]
    full_errors = [compute_error(campaign) for campaign in campaigns]
    print_row("Without", *SCENARIO_NAMES, header=True)
    for component, ablation in ABLATIONS.items():
        cells = []
        for campaign, full_error in zip(campaigns, full_errors, strict=True):
            applies = len(campaign.arms) > 2 or "separate_arms" not in ablation
            cells.append(f"{compute_error(campaign, **ablation) / full_error:.2f}" if applies else "")
        print_row(component, *cells)


if __name__ == "__main__":
    main()
