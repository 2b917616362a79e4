import numpy as np
import polars as pl
import pytest
from common import NUMERIC_FEATURES
from interval_coverage import QuickLearner
from sklearn.model_selection import GridSearchCV

import chainlift

CAMPAIGN = chainlift.simulate(3000).table.to_pandas()


def fit_model(features, y=CAMPAIGN[["click", "order"]], treatment=CAMPAIGN.offer, control="none", **arguments):
    return QuickLearner(control=control).fit(features, y, treatment=treatment, **arguments)


def test_every_table_type_gives_the_same_model():
    table = chainlift.simulate(3000).table
    features = table.select([*NUMERIC_FEATURES, "age", "joined"])
    expected = fit_model(features).predict_funnel(features)
    frame = pl.from_arrow(table)
    np.testing.assert_allclose(fit_model(features.to_pandas()).predict_funnel(frame), expected)
    np.testing.assert_allclose(
        fit_model(frame[features.column_names], frame["click", "order"], frame["offer"]).predict_funnel(CAMPAIGN),
        expected,
    )


def test_the_arm_and_outcomes_are_no_features_under_any_name():
    features = CAMPAIGN[NUMERIC_FEATURES].assign(
        click=CAMPAIGN.click, variant=CAMPAIGN.offer, paid=CAMPAIGN.spend, bought=CAMPAIGN.order
    )
    with pytest.warns(chainlift.DataWarning, match="Left out"):
        model = fit_model(features, treatment=CAMPAIGN.offer.to_numpy(), value=CAMPAIGN.spend.to_numpy())
    np.testing.assert_allclose(
        model.predict_funnel(CAMPAIGN[NUMERIC_FEATURES]), fit_model(CAMPAIGN[NUMERIC_FEATURES]).predict_funnel(CAMPAIGN)
    )


def test_a_weight_named_like_a_feature_does_not_replace_it():
    model = fit_model(CAMPAIGN[NUMERIC_FEATURES], sample_weight=1 / CAMPAIGN.days_since_order)
    assert "days_since_order" in [field.name for field in model.fitted.encoder.features]


def test_arms_and_stages_are_the_users_labels():
    model = fit_model(
        CAMPAIGN[NUMERIC_FEATURES],
        treatment=CAMPAIGN.offer.map({"none": 20, "coupon_a": 100, "coupon_b": 5}),
        control=20,
    )
    assert (model.arms_, model.stages_) == ([20, 5, 100], ["click", "order"])
    funnel = model.predict_funnel(CAMPAIGN)
    np.testing.assert_array_equal(model.predict(CAMPAIGN, "click"), funnel[:, 1:, 0] - funnel[:, :1, 0])


def test_score_matches_the_stages_by_name():
    model = fit_model(CAMPAIGN[NUMERIC_FEATURES])
    click, order = model.predict_funnel(CAMPAIGN)[np.arange(len(CAMPAIGN)), CAMPAIGN.offer.map(model.arms_.index)].T
    expected = np.log(np.select([CAMPAIGN.order == 1, CAMPAIGN.click == 1], [order, click - order], 1 - click)).mean()
    for y in (CAMPAIGN[["order", "click"]], CAMPAIGN, CAMPAIGN[["click", "order"]].to_numpy()):
        assert model.score(CAMPAIGN, y, treatment=CAMPAIGN.offer) == pytest.approx(expected)


def test_a_search_without_routing_has_no_scores_and_warns():
    search = GridSearchCV(QuickLearner(control="none"), {"random_state": [0, 1]}, cv=2)
    with pytest.warns(UserWarning) as caught:
        search.fit(CAMPAIGN[NUMERIC_FEATURES], CAMPAIGN[["click", "order"]], treatment=CAMPAIGN.offer)
    assert "enable_metadata_routing=True" in str(caught[0].message)
    assert np.isnan(search.best_score_)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_model(CAMPAIGN[NUMERIC_FEATURES][:10]), "y has 3,000 rows and X has 10"),
        (lambda: fit_model(CAMPAIGN[NUMERIC_FEATURES], control=None), "control"),
        (lambda: fit_model(CAMPAIGN[NUMERIC_FEATURES]).predict(np.ones((2, 3))), "4 columns"),
        (lambda: fit_model(CAMPAIGN[NUMERIC_FEATURES]).predict(CAMPAIGN, "cart"), "'cart'.*'click', 'order'"),
        (lambda: fit_model(CAMPAIGN[NUMERIC_FEATURES]).predict_value(CAMPAIGN), "value="),
        (
            lambda: fit_model(CAMPAIGN[NUMERIC_FEATURES]).score(CAMPAIGN, CAMPAIGN[["click", "order"]]),
            "treatment=.*enable_metadata_routing",
        ),
        (
            lambda: fit_model(CAMPAIGN[NUMERIC_FEATURES]).score(CAMPAIGN, CAMPAIGN.order, treatment=CAMPAIGN.offer),
            "no column 'click'",
        ),
        (
            lambda: fit_model(CAMPAIGN[NUMERIC_FEATURES]).score(
                CAMPAIGN, CAMPAIGN.order.to_numpy(), treatment=CAMPAIGN.offer
            ),
            "one column for each",
        ),
    ],
)
def test_bad_input_is_a_data_error(call, message):
    with pytest.raises(chainlift.DataError, match=message):
        call()
