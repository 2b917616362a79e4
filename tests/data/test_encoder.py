import numpy as np
import pytest
from scipy import stats

from chainlift import DataError
from chainlift.data.encoder import fit_encoder
from chainlift.io.table import Table


def fit_and_encode(**columns):
    table = Table.from_data(columns)
    encoder, excluded = fit_encoder(table, table.names, table.names)
    return encoder, encoder.encode(table), excluded


@pytest.mark.parametrize(
    "draw_sample",
    [
        lambda rng: rng.normal(1e9, 3, 5000),
        lambda rng: rng.lognormal(3, 2, 5000),
        lambda rng: -rng.lognormal(0, 1.5, 5000) * 1e-8,
        lambda rng: rng.standard_cauchy(5000),
    ],
)
def test_the_numeric_transform_is_monotone_and_near_normal(draw_sample):
    values = draw_sample(np.random.default_rng(0))
    encoded = fit_and_encode(x=values)[1][:, 0]
    assert (np.diff(encoded[np.argsort(values)]) >= 0).all()
    assert abs(encoded.mean()) < 0.2 and 0.8 < encoded.std() < 1.3 and abs(stats.skew(encoded)) < 0.8


def test_outliers_are_clipped_to_the_training_range_and_nan_is_kept():
    encoder, encoded, _ = fit_and_encode(x=np.random.default_rng(0).normal(size=500))
    later = encoder.encode(Table.from_data({"x": [1e30, -np.inf, None]}))[:, 0]
    np.testing.assert_allclose(later, [encoded.max(), encoded.min(), np.nan])


def test_rare_and_unseen_levels_get_code_zero_and_missing_is_a_level():
    encoder = fit_and_encode(city=["Oslo"] * 30 + ["Rome"] * 20 + [None] * 10 + ["Bern"])[0]
    assert encoder.encode(Table.from_data({"City": ["oslo ", "Rome", None, "Bern", "Lima"]}))[:, 0].tolist() == [
        1,
        2,
        3,
        0,
        0,
    ]


def test_ids_and_constants_are_excluded_but_unique_amounts_are_not():
    rng = np.random.default_rng(0)
    encoder, _, excluded = fit_and_encode(
        row=rng.permutation(1000),
        email=[f"u{index}@x.org" for index in range(1000)],
        userId=rng.choice(10**9, 1000),
        cents=rng.choice(10**9, 1000, replace=False),
        store_id=rng.integers(8, size=1000),
        same=[1] * 1000,
        blank=[None] * 1000,
        ticked=[1, None] * 500,
    )
    assert excluded == {"row": "id", "email": "id", "userId": "id", "same": "constant", "blank": "constant"}
    assert {feature.name: feature.kind for feature in encoder.features} == {
        "cents": "number",
        "ticked": "number",
        "store_id": "category",
    }


@pytest.mark.parametrize(("unique_count", "excluded"), [(70_000, {"x": "id"}), (62_000, {})])
def test_a_long_column_is_an_id_only_if_90_percent_of_labels_are_unique(unique_count, excluded):
    table = Table.from_data({"x": [f"a{row % unique_count}" for row in range(70_000)]})
    assert fit_encoder(table, ["x"], ["x"])[1] == excluded


def test_missing_columns_are_named_together():
    with pytest.raises(DataError, match=r"2 columns.*'a', 'b'"):
        fit_and_encode(a=[1.5, 2], b=[3.5, 4], c=[1.5, 0])[0].encode(Table.from_data({"c": [1]}))
