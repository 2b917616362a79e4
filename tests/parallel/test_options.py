import pytest

import chainlift
from chainlift.cli.app import normalize_ray_flag


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("fit --ray data.csv", "fit --ray=true data.csv"),
        ("fit data.csv --ray", "fit data.csv --ray=true"),
        ("fit --ray --seed 1", "fit --ray=true --seed 1"),
        ("fit --ray head:6379 data.csv", "fit --ray head:6379 data.csv"),
        ("fit --ray auto", "fit --ray auto"),
    ],
)
def test_ray_takes_the_next_argument_only_if_it_is_an_address(arguments, expected):
    assert normalize_ray_flag(arguments.split()) == expected.split()


def test_a_ray_client_address_raises_before_any_connection():
    with pytest.raises(chainlift.DataError, match="Ray Client"), chainlift.on_ray("ray://localhost:1"):
        pass
