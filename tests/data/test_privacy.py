"""No stored value identifies one person, and categories that many people share stay usable."""

import zipfile

import numpy as np
import pandas as pd
import pytest

import chainlift
from chainlift.data.encoder import fit_encoder
from chainlift.io.table import Table

PERSON_COUNT, ROW_COUNT = 400, 3_600
RNG = np.random.default_rng(5)
# Person 0 has 600 rows, and the others about 8 each.
PERSON = RNG.permutation(np.r_[np.zeros(600, int), RNG.integers(1, PERSON_COUNT, ROW_COUNT - 600)])


def fit_columns(customer=None, categorical=(), **columns):
    table = Table.from_data(columns)
    encoder, excluded = fit_encoder(table, table.names, table.names, customer=customer, categorical=categorical)
    return {feature.name: feature for feature in encoder.features}, excluded


def format_labels(template, codes=PERSON):
    return [template.format(code) for code in codes]


@pytest.mark.parametrize("customer", [None, PERSON], ids=["no id", "id"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x1", format_labels("p{}@example.org")),
        ("x1", format_labels("+44 7700 9{:05}")),
        ("x1", format_labels("Ann Lee{}")),
        ("fullName", format_labels("Ann Lee{}", PERSON % 40)),
        ("mobile", 91_000_000 + 7_919 * PERSON),
        ("x1", 447_700_000_000 + 104_729 * PERSON),
    ],
    ids=["email", "phone", "opaque", "name", "short phone number", "long phone number"],
)
def test_a_column_that_identifies_people_is_excluded(name, values, customer):
    assert fit_columns(customer, **{name: values}) == ({}, {name: "personal"})


def test_a_level_needs_five_customers_however_many_rows_it_has():
    job = np.select([PERSON == 0, PERSON < 5, PERSON < 10], ["mayor", "judge", "pilot"], "clerk")
    assert fit_columns(PERSON, job=job)[0]["job"].levels == ("clerk", "pilot")


@pytest.mark.parametrize("customer", [None, np.arange(ROW_COUNT)], ids=["no id", "order id"])
def test_an_email_column_shows_the_customer_for_the_other_columns(customer):
    job = np.where(PERSON == 0, "mayor", "clerk")
    assert fit_columns(customer, job=job, x1=format_labels("p{}@example.org"))[0]["job"].levels == ("clerk",)


def test_customers_are_counted_beyond_the_first_rows():
    customer = np.arange(30_000) // 100
    tier = np.select([customer >= 296, customer >= 291], ["four", "five"], "rest")
    assert fit_columns(customer, tier=tier)[0]["tier"].levels == ("rest", "five")


def test_one_address_among_few_labels_is_not_stored():
    source = np.where(PERSON == 0, "ann@example.org", np.where(PERSON % 2, "ad", "search"))
    assert set(fit_columns(source=source)[0]["source"].levels) == {"ad", "search"}


@pytest.mark.parametrize(
    ("name", "level_count", "customer"),
    [("city", 200, None), ("product_id", 200, None), ("x1", 60, None), ("x1", 200, np.arange(ROW_COUNT))],
)
def test_categories_with_many_shared_levels_stay(name, level_count, customer):
    values = format_labels("L{}", np.arange(ROW_COUNT) % level_count)
    assert len(fit_columns(customer, **{name: values})[0][name].levels) == level_count


def test_long_integers_that_are_quantities_stay_numbers_without_any_rows_value():
    columns = {
        "last_login": 1_700_000_007 + 86_413 * PERSON,
        "house_price": 300_000_000 + 1_000_000 * PERSON,
        "x1": 41_234_567 + 7_919 * PERSON,
        "email": PERSON % 30,
    }
    features = fit_columns(**columns)[0]
    assert {name: feature.kind for name, feature in features.items()} == dict.fromkeys(columns, "number")
    assert not np.isin(features["x1"].constants, columns["x1"]).any()
    assert features["x1"].low < columns["x1"].min() < columns["x1"].max() < features["x1"].high


def test_categorical_numbers_match_in_any_type_at_scoring():
    table = Table.from_data({"zone": [10115] * 9 + [80331] * 7})
    encoder = fit_encoder(table, ["zone"], ["zone"], categorical=["Zone"])[0]
    for values in ([80331, 10115, 5], [80331.0, 10115.0, 5.0], ["80331", "10115.0", "SW1"]):
        assert encoder.encode(Table.from_data({"zone": values}))[:, 0].tolist() == [2, 1, 0]


def test_the_model_file_and_its_export_hold_no_address(tmp_path):
    features = pd.DataFrame({"contact": format_labels("p{}@example.org"), "city": format_labels("Graz{}", PERSON % 9)})
    model = chainlift.TLearner(max_trees=2).fit(features, PERSON % 2, treatment=np.arange(ROW_COUNT) % 2)
    model.save(tmp_path / "m.chainlift")
    with zipfile.ZipFile(tmp_path / "m.chainlift") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"Graz3" in content and b"example.org" not in content
    pytest.importorskip("onnxruntime")
    chainlift.to_onnx(model, tmp_path / "m.onnx")
    content = (tmp_path / "m.onnx").read_bytes()
    assert b"graz3" in content and b"example.org" not in content
