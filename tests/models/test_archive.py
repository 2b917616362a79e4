"""The model file: any composition of predictors round-trips, and an invalid file raises DataError."""

import json
import re
import subprocess
import sys
import zipfile
from copy import copy
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest
from common import ROLES
from hypothesis import given, settings
from hypothesis import strategies as st

import chainlift
from chainlift.bayesian.predictor import BasisExpansion
from chainlift.persistence.schema import RECORD_SCHEMAS
from chainlift.predictors.booster_text import BoosterText
from chainlift.predictors.composites import Concatenation, ConstantPredictor, OddsProduct, StageProduct, WeightedSum
from chainlift.predictors.trees import TreePredictor

EXPERIMENT = chainlift.simulate(1_500).table.to_pandas()
X = EXPERIMENT[["past_spend", "age", "city", "joined"]]
BOOSTER, MANIFEST = "booster-0.txt", "manifest.json"
DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=120)


@cache
def fit_model(name):
    model = chainlift.MODELS[name](control="none")
    model.set_params(**({"max_trees": 2} if name == "s-learner" else {"max_epochs": 1, "hidden": 8}))
    return model.fit(X, EXPERIMENT[["click", "order"]], treatment=EXPERIMENT.offer, value=EXPERIMENT.spend)


@cache
def train_booster(seed):
    """Deep trees, with missing values, splits on the arm and splits on many levels at once."""
    rng, encoder = np.random.default_rng(seed), fit_model("s-learner").fitted.encoder
    features = np.column_stack(
        [encoder.encode(fit_model("s-learner").fitted.to_table(X)), rng.integers(3, size=len(X))]
    )
    rows = lgb.Dataset(features, rng.integers(2, size=len(X)), categorical_feature=[3])
    return lgb.train({"objective": "binary", "min_data_per_group": 5, "cat_smooth": 1, "verbosity": -1}, rows, 2)


def build_model(funnel):
    model = chainlift.SLearner(control="none")
    model.fitted_ = replace(fit_model("s-learner").fitted, funnel=funnel)
    return model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("archive") / "m.chainlift"


@pytest.fixture(scope="module")
def members(path):
    """The members of a file of trees and of a file of a network."""
    by_name = {}
    for name, model in {
        "trees": build_model(StageProduct((TreePredictor(train_booster(0), 3),) * 2)),
        "network": fit_model("ple"),
    }.items():
        model.save(path)
        with zipfile.ZipFile(path) as archive:
            by_name[name] = {member: archive.read(member) for member in archive.namelist()}
    return by_name


def write_archive(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def draw_rates(arms):
    probability = st.floats(0.01, 0.99)
    constants = st.lists(probability, min_size=arms, max_size=arms).map(
        lambda values: ConstantPredictor(np.array(values))
    )
    return constants | st.integers(0, 2).map(lambda seed: TreePredictor(train_booster(seed), arms))


def combine_predictors(predictors):
    pairs = st.tuples(predictors, predictors)
    return pairs.map(OddsProduct) | st.builds(
        lambda pair, fraction: WeightedSum(pair, (fraction, 1 - fraction)), pairs, st.floats(0, 1)
    )


STAGE = st.recursive(
    draw_rates(3) | st.tuples(draw_rates(1), draw_rates(2)).map(lambda pair: Concatenation(pair, 1)),
    combine_predictors,
    max_leaves=5,
)


@settings(DETERMINISTIC, max_examples=30)
@given(st.tuples(STAGE, STAGE), st.lists(st.text() | st.integers() | st.booleans(), min_size=3, max_size=3))
def test_any_composition_round_trips_and_saves_to_the_same_bytes(path, stages, labels):
    model = build_model(StageProduct(stages))
    model.fitted_ = replace(model.fitted, labels=tuple(labels))
    model.save(path)
    first, loaded = path.read_bytes(), chainlift.load(path)
    np.testing.assert_array_equal(loaded.predict_funnel(X[:200]), model.predict_funnel(X[:200]))
    assert list(map(repr, loaded.arms_)) == list(map(repr, labels))
    loaded.save(path)
    assert path.read_bytes() == first


@DETERMINISTIC
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 8))
def test_truncation_or_a_flipped_bit_is_rejected_or_changes_nothing(path, members, position, bit):
    content = bytearray(write_archive(path, members["trees"], zipfile.ZIP_DEFLATED).read_bytes())
    expected, offset = chainlift.load(path).predict_funnel(X[:20]), int(position * len(content))
    content[offset] ^= 1 << bit & 255
    path.write_bytes(content if bit < 8 else content[:offset])
    try:
        loaded = chainlift.load(path)
    except chainlift.DataError as error:
        assert "is damaged" in str(error)
    else:
        assert bit < 8
        np.testing.assert_array_equal(loaded.predict_funnel(X[:20]), expected)


def assert_rejected_or_usable(path):
    try:
        scores = chainlift.score(path, X[:5])
    except chainlift.DataError:
        return
    assert all(np.isfinite(column.to_numpy()).all() for column in scores.columns)


def iterate_entries(value):
    """Yield the container and key of each entry in a manifest, and of only the first two items of a list."""
    for key in value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ():
        yield value, key
        yield from iterate_entries(value[key])


INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    10**12,
    0.5,
    float("nan"),
    "",
    "x",
    [],
    [[]],
    {},
    {"type": "array", "name": "0"},
]


@settings(DETERMINISTIC, max_examples=300)
@given(st.sampled_from(["trees", "network"]), st.randoms(use_true_random=True), st.sampled_from(INVALID_VALUES))
def test_a_manifest_changed_anywhere_is_rejected_or_still_scores(path, members, kind, random, replacement):
    manifest = json.loads(members[kind][MANIFEST])
    container, key = random.choice(list(iterate_entries(manifest)))
    container[key] = replacement
    assert_rejected_or_usable(write_archive(path, members[kind] | {MANIFEST: json.dumps(manifest)}))


@DETERMINISTIC
@given(st.randoms(use_true_random=True), st.sampled_from(["", "0", "1", "-1", "2", "-99", "2000000000", "nan", "0 0"]))
def test_a_booster_changed_anywhere_is_rejected_or_still_scores(path, members, random, replacement):
    text = members["trees"][BOOSTER].decode()
    number = random.choice(list(re.finditer(r"-?\d[-\d.e]*", text)))
    changed = text[: number.start()] + replacement + text[number.end() :]
    assert_rejected_or_usable(write_archive(path, members["trees"] | {BOOSTER: changed}))


def test_rewritten_text_predicts_as_lightgbm_does():
    features = np.random.default_rng(0).integers(-2, 60, (500, 5)) / [20, 20, 20, 1, 20]
    features[::3, :3] = np.nan
    read = BoosterText.read(train_booster(0).model_to_string())
    assert any(
        len(tree.get_left_levels(split) or ()) > 1 for tree in read.trees for split in range(len(tree.threshold))
    )
    np.testing.assert_array_equal(
        lgb.Booster(model_str=read.write()).predict(features), train_booster(0).predict(features)
    )


AUTO = Path(__file__).parent / "saved" / "auto.chainlift"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("numeric_count", lambda count: 10**12),
        ("input_features", lambda indexes: indexes + 99),
        ("table_offsets", lambda offsets: offsets + 1),
        ("lookup_table", lambda table: table[:-1]),  # which only the last level or a missing value would reach
        ("lookup_table", lambda table: np.append(table[:-1], np.nan)),
        ("factor_inputs", lambda indexes: indexes + 10**6),
        ("factor_parameters", lambda parameters: parameters[:, :, None]),
        ("coefficients", lambda coefficients: np.zeros((len(coefficients), 0, 10**9))),
    ],
)
def test_an_inconsistent_basis_expansion_is_rejected(path, name, change):
    def apply_change(predictor):
        return (
            replace(predictor, **{name: change(getattr(predictor, name))})
            if isinstance(predictor, BasisExpansion)
            else predictor.map(apply_change)
        )

    model = chainlift.load(AUTO)
    model.fitted_ = replace(model.fitted, funnel=apply_change(model.fitted.funnel))
    model.save(path)
    with pytest.raises(chainlift.DataError, match="is damaged"):
        chainlift.load(path)


def test_the_default_model_scores_and_exports_without_torch_or_numba(tmp_path):
    code = "import chainlift, sys; chainlift.to_onnx(*sys.argv[1:]); print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, AUTO, tmp_path / "m.onnx"], text=True) == "set()\n"


def generate_malformed_files(members):
    """Yield each file's members, and a pattern that its error must match."""
    trees, network = members["trees"], members["network"]

    def edit_member(base, member, old, new):
        text, count = re.subn(old, new, base[member].decode(), count=1)
        assert count == 1
        return base | {member: text}

    def replace_funnel(wrap):
        manifest = json.loads(trees[MANIFEST])
        manifest["fitted"]["funnel"] = wrap(manifest["fitted"]["funnel"])
        return trees | {MANIFEST: json.dumps(manifest)}

    def nest_predictor(predictor, depth=100):
        return nest_predictor({"type": "Odds", "parts": [predictor]}, depth - 1) if depth else predictor

    yield trees | {"arrays.safetensors": bytes(2**25)}, "would unpack to"
    yield trees | {MANIFEST: "[" * 200_000 + "]" * 200_000}, "nested more than 128 deep"
    yield trees | {MANIFEST: '["\\"]",' * 200 + "0" + "]" * 200}, "nested more than 128 deep"  # brackets in strings
    yield trees | {MANIFEST: "[" + "[]," * 4_000_000 + "0]"}, "lists and records"
    yield replace_funnel(nest_predictor), "nested more than"
    yield replace_funnel(lambda predictor: {"type": "Odds", "parts": [predictor] * 5_000}), BOOSTER
    yield replace_funnel(lambda predictor: {"type": "Popen", "args": "true"}), "'Popen'.*Upgrade"
    yield edit_member(trees, MANIFEST, '"format": 2', '"format": 3'), "has format 3.*Upgrade"
    yield edit_member(trees, MANIFEST, '"arms": 3', '"arms": 2000000000'), "a booster's shape"
    yield (
        edit_member(trees, BOOSTER, r"max_feature_idx=\d+", "max_feature_idx=999999999"),
        "unsupported objective or feature count",
    )
    yield edit_member(trees, BOOSTER, r"left_child=-?\d+", "left_child=0"), "invalid tree"  # a cycle
    yield edit_member(trees, BOOSTER, r"split_feature=\d+", "split_feature=2000000000"), "invalid tree"
    yield trees | {BOOSTER: trees[BOOSTER][:-500]}, "is truncated"
    for setting in ("hidden", "levels", "experts", "embedding_dim"):
        pattern = rf'(?s)("type": "Network".*?"{setting}": )\d+'
        yield edit_member(network, MANIFEST, pattern, r"\g<1>100000000"), "larger network than its weights"
    for setting, value in {"head": '"product"', "ordering_penalty": "-1", "levels": "0"}.items():
        pattern = rf'(?s)("type": "Network".*?"{setting}": )[^,]+'
        yield edit_member(network, MANIFEST, pattern, rf"\g<1>{value}"), f"{setting} must be"
    yield edit_member(network, MANIFEST, '"stages": 2', '"stages": 100000'), "a network"


LOAD_WITH_RESOURCE_LIMITS = """
import resource, sys, time
import chainlift
chainlift.load(sys.argv[1])
with open("/proc/self/statm") as status:
    limit = int(status.read().split()[0]) * resource.getpagesize() + 2**27
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5,) * 2)
for path in sys.argv[2:]:
    try:
        print("loaded", chainlift.load(path))
    except chainlift.DataError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the resource limits need Linux")
def test_malformed_files_are_rejected_within_128_mb_and_5_seconds_in_all(members, tmp_path):
    cases = [
        (write_archive(tmp_path / str(index), contents, zipfile.ZIP_DEFLATED), pattern)
        for index, (contents, pattern) in enumerate(generate_malformed_files(members))
    ]
    cases.append((write_archive(tmp_path / "bzip2", members["trees"], zipfile.ZIP_BZIP2), "another way"))
    with zipfile.ZipFile(wrong_size := tmp_path / "wrong_size", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(MANIFEST, bytes(2**28))
        archive.getinfo(MANIFEST).file_size = 1_000
    cases.append((wrong_size, "Bad CRC"))
    command = [
        sys.executable,
        "-c",
        LOAD_WITH_RESOURCE_LIMITS,
        write_archive(tmp_path / "valid", members["network"]),
        *dict(cases),
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for line, (path, pattern) in zip(lines, cases, strict=True):
        assert re.search(f"^{re.escape(str(path))} .*{pattern}", line)


@pytest.mark.parametrize("schema", RECORD_SCHEMAS.values(), ids=RECORD_SCHEMAS)
def test_each_schema_stores_every_field_of_its_class(schema):
    assert sorted(schema.attributes.values()) == sorted(field.name for field in fields(schema.import_class()))


@cache
def fit_with_draws():
    table = chainlift.simulate(1_500, targeting=1).table
    return chainlift.fit(table, settings={"sweeps": 10}, design="observational", **ROLES)


@pytest.mark.parametrize(
    "change",
    [
        lambda draws: {"deviations": draws.deviations[:, :, :, 1:]},
        lambda draws: {"deviations": draws.deviations[:, :, :1]},
        lambda draws: {"deviations": draws.deviations * np.nan},
        lambda draws: {"mean": replace(draws.mean, link=None)},
        lambda draws: {"mean": replace(draws.mean, link=replace(draws.mean.link, scale=np.inf))},
        lambda draws: {"mean": replace(draws.mean, function_factors=draws.mean.function_factors + 10**6)},
        lambda draws: {
            "mean": replace(
                draws.mean, propensity_index=replace(index := draws.mean.propensity_index, table=index.table[:, 1:])
            )
        },
    ],
)
def test_inconsistent_posterior_draws_are_rejected(path, change):
    model, posterior = copy(fit_with_draws()), fit_with_draws().fitted.posterior
    model.fitted_ = replace(model.fitted, posterior=replace(posterior, **change(posterior)))
    model.save(path)
    with pytest.raises(chainlift.DataError, match="is damaged"):
        chainlift.load(path)
