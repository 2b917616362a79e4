"""Errors and warnings name keywords in Python, and flags on the command line."""

import pickle

import pytest

from chainlift import DataError, DataWarning
from chainlift.errors import render_flags


@pytest.mark.parametrize("category", [DataError, DataWarning])
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass --value-cap, or --drop it.", "Pass `value_cap`, or `drop` it."),
        ("Pass --design randomized or --any-arm.", 'Pass `design="randomized"` or `any_arm=True`.'),
        ("Pass --scores ARM=COL or --policy COL.", "Pass `scores={ARM: COL}` or `policy=COL`."),
        ("The model's --time is the arms' (--id).", "The model's `time` is the arms' (`id`)."),
        (
            """Rename 'a --cost', "it's --cost" or “ --cost” for --id.""",
            """Rename 'a --cost', "it's --cost" or “ --cost” for `id`.""",
        ),
        ("Run `chainlift fit --cost a=1` with --unknown on --cost.csv or a/--cost.", None),
    ],
)
def test_only_known_flags_outside_quotes_become_keywords(category, message, expected):
    error = pickle.loads(pickle.dumps(category(message)))
    with render_flags():
        assert str(error) == message
    assert str(error) == (expected or message)
