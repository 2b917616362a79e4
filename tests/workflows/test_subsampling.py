"""Workflows on an experiment above the size limit for evaluation."""

import numpy as np
import pyarrow.compute as pc
import pytest
from small_memory import shrink_memory

import chainlift
from chainlift.causal.design import determine_design
from chainlift.causal.evaluation_set import EvaluationSet
from chainlift.causal.experiment import read_experiment
from chainlift.config.options import Roles
from chainlift.io.table import Table
from chainlift.io.writing import write_table
from chainlift.stats.potential_outcomes import compute_aipw_scores
from chainlift.workflows import subsampling

ROLES = {"treatment": "offer", "control": "none", "funnel": ("click", "order"), "value": "spend", "id": "customer_id"}


def test_a_run_counts_fits_and_plans_on_all_rows_and_reports_its_subsample(monkeypatch, tmp_path):
    campaign = chainlift.simulate(30_000, arms=2)
    write_table(table := campaign.table.sort_by("offer"), path := tmp_path / "sorted.parquet")
    shrink_memory(monkeypatch, 2**18)
    monkeypatch.setattr(subsampling, "MAX_VALUES", 20_000)
    result = chainlift.run(path, model="s-learner", cost={"coupon_a": 0.4}, margin=0.3, budget=3000, **ROLES)

    audit, orders = result.evaluation.audit, pc.sum(table["order"]).as_py()
    assert audit.rows == sum(arm.rows for arm in audit.arms.values()) == result.evaluation.customers == 30_000
    assert result.model.fitted.event_counts.sum() == orders
    (message,) = (finding.message for finding in audit.findings if finding.kind == "sampled")
    assert f"of the {orders:,} that reach 'order'" in message
    assert result.evaluation.evaluation_row_count < 10_000

    send_list = result.plan.table
    assert send_list["customer_id"].equals(table["customer_id"])
    assert result.plan.expected_spend == pytest.approx(3000, abs=1)
    treated = send_list["customer_id"].filter(pc.equal(send_list["arm"], "coupon_a")).to_numpy() - 1
    truth = (0.3 * (campaign.value[treated, 1] - campaign.value[treated, 0]) - 0.4).sum()
    assert result.evaluation.plan.gain.low < truth < result.evaluation.plan.gain.high

    with pytest.raises(chainlift.DataError, match="rows that the model was fitted on"):
        chainlift.evaluate(result.model, path)
    later = chainlift.simulate(30_000, arms=2, seed=1).table
    write_table(later.append_column("rule", later["member"]).append_column("s", later["share_on_sale"]), path)
    evaluation = chainlift.evaluate(result.model, path, policy="rule", scores={"coupon_a": "s"})
    assert evaluation.plan.gain.low < truth < evaluation.plan.gain.high
    assert (evaluation.customers, len(evaluation.others)) == (30_000, 2)
    assert len(chainlift.calibrate(result.model, path).fitted.fingerprints) == 2


def test_intervals_from_a_subsample_cover_the_estimate_from_all_rows(monkeypatch):
    monkeypatch.setattr(subsampling, "MAX_VALUES", 6_000)
    experiment = determine_design(
        read_experiment(Table.from_data(chainlift.simulate(20_000, arms=2).table), Roles(**ROLES)), 0
    )

    def estimate_effect(eval_set):
        dataset, table = eval_set.dataset, experiment.table.take(eval_set.rows)
        scores = compute_aipw_scores(dataset.value[:, None], dataset.arm, dataset.propensity, np.zeros((2, 1)))[:, :, 0]
        return eval_set.sample.mean((scores[:, 1] - scores[:, 0]) * (table.get_numbers("share_on_sale") > 0.4))

    truth, estimates = (
        estimate_effect(EvaluationSet(experiment)).value,
        [estimate_effect(subsampling.select_evaluation_set(experiment, seed)) for seed in range(100)],
    )
    assert np.mean([estimate.low < truth < estimate.high for estimate in estimates]) >= 0.95
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(truth, abs=0.3 * estimates[0].error)


@pytest.mark.parametrize(("cluster", "assign_by"), [("household", None), (None, "household")])
def test_a_subsample_preserves_units_and_each_arms_rates(monkeypatch, cluster, assign_by):
    monkeypatch.setattr(subsampling, "MAX_VALUES", 4_000)
    table = Table.from_data(chainlift.simulate(9000, arms=2, household=3).table)
    experiment = determine_design(read_experiment(table, Roles(cluster=cluster, features=("age",), **ROLES)), 0)
    subsample = subsampling.select_evaluation_set(experiment, 0, assign_by)
    assert len(subsample.dataset) == pytest.approx(2000, rel=0.15)
    assert set(np.bincount(subsample.rows // 3)) == {0, 3}
    assert np.average(subsample.dataset.reached, 0, subsample.dataset.weight) == pytest.approx(
        experiment.dataset.reached.mean(0), rel=0.08
    )
