"""The benchmark's metrics equal CausalML's, averaged over the arms."""

import numpy as np
import pandas as pd
import pytest
from paper_protocol import Split, compute_ranking_metrics, evaluate_candidates

import chainlift

CAMPAIGN = chainlift.simulate(3_000, effect=2)
LOG = CAMPAIGN.table.to_pandas()
ROLES = {"treatment": "offer", "control": "none", "funnel": ["click", "order"], "features": ["days_since_order"]}


def test_ranking_metrics_equal_the_mean_of_causalml_over_arms():
    metrics = pytest.importorskip("causalml.metrics")
    overall, given_click = CAMPAIGN.funnel[:, :, 1], CAMPAIGN.funnel[:, :, 1] / CAMPAIGN.funnel[:, :, 0]
    actual = compute_ranking_metrics(Split(LOG, LOG, ROLES, 0), CAMPAIGN.arms, overall, given_click)

    def compute_reference(metric, probability, subset, arm):
        uplift = probability[:, arm] - probability[:, 0]
        table = pd.DataFrame({"y": LOG.order, "w": (LOG.offer != "none") * 1, "uplift": uplift})
        return metric(table[subset & LOG.offer.isin(["none", CAMPAIGN.arms[arm]])])["uplift"]

    for suffix, probability, subset in (("", overall, True), (", clickers", given_click, LOG.click == 1)):
        for name, metric in (("AUUC", metrics.auuc_score), ("Qini", metrics.qini_score)):
            expected = np.mean([compute_reference(metric, probability, subset, arm) for arm in (1, 2)])
            assert actual[name + suffix] == pytest.approx(expected, abs=1e-6)


def test_clickers_only_model_ignores_rows_without_a_click():
    def compute_metrics(train):
        ((_, metrics),) = evaluate_candidates(Split(train, LOG, ROLES, 0), {"baseline": ("t-learner", True)})
        return metrics["AUUC"], metrics["Qini, clickers"]

    assert compute_metrics(LOG) == compute_metrics(LOG[(LOG.click == 1) | (LOG.index % 2 == 0)])
