import numpy as np
import pytest

from chainlift.decide.allocation import allocate
from chainlift.decide.hashed_random import EXPLORE, HOLDOUT, PLAN
from chainlift.errors import DataError

ROW_COUNT = 40_000
COST = np.array([1.0, 2.0, 3.0])


@pytest.fixture(scope="module")
def gain():
    return np.random.default_rng(0).normal(1, 1, (ROW_COUNT, 3))


def test_drawn_units_count_against_every_limit(gain):
    plan = allocate(gain, COST, 20_000, caps=[6000, np.inf, 0], holdout=0.1, explore=0.2, fixed_spend=500)
    counts = np.bincount(plan.arm, minlength=4)[1:]
    assert 19_998 <= counts @ COST + 500 == plan.spend <= 20_000
    assert (counts[0], counts[2]) == (pytest.approx(5999.5, abs=0.5), 0)
    assert np.bincount(plan.group)[[PLAN, HOLDOUT, EXPLORE]] / ROW_COUNT == pytest.approx([0.7, 0.1, 0.2], abs=0.01)
    assert not plan.arm[plan.group == HOLDOUT].any()

    roi_plan = allocate(gain, COST, min_roi=1.2, holdout=0.1, explore=0.2)
    total_gain = gain[roi_plan.arm > 0, roi_plan.arm[roi_plan.arm > 0] - 1].sum()
    assert 1.2 <= total_gain / (np.bincount(roi_plan.arm)[1:] @ COST) < 1.201


@pytest.mark.parametrize("tied", [False, True], ids=["varied", "tied"])
def test_inverse_propensity_weights_average_one_in_every_arm_and_segment(gain, tied):
    eligible = np.random.default_rng(1).random((ROW_COUNT, 3)) < 0.7
    scores = np.ones_like(gain) if tied else gain
    plan = allocate(scores, COST, 25_000, eligible=eligible, holdout=0.1, explore=0.3)
    for arm, is_eligible in enumerate(np.column_stack([np.ones(ROW_COUNT, bool), eligible]).T):
        assert not (plan.arm[~is_eligible] == arm).any()
        for in_segment in (gain[:, 0] > 1.5, gain[:, 0] <= 1.5):
            weights = ((plan.arm == arm) / plan.propensity)[is_eligible & in_segment]
            assert weights.mean() == pytest.approx(1, abs=4 * weights.std() / np.sqrt(len(weights)))


def test_draws_depend_only_on_the_key_and_the_seed(gain):
    keys = np.arange(ROW_COUNT)
    full_plan = allocate(gain, COST, 30_000, holdout=0.2, explore=0.2, keys=keys)
    subset_plan = allocate(-gain[::-7], COST, 9000, holdout=0.2, explore=0.2, keys=keys[::-7])
    assert (subset_plan.group == full_plan.group[::-7]).all()
    assert (subset_plan.arm == full_plan.arm[::-7])[subset_plan.group == EXPLORE].all()
    reseeded = allocate(gain, COST, 30_000, holdout=0.2, explore=0.2, keys=keys, random_state=1)
    assert (reseeded.group == full_plan.group).mean() == pytest.approx(0.6**2 + 2 * 0.2**2, abs=0.01)


def test_a_group_shares_one_draw(gain):
    plan = allocate(gain[:900], COST, 900, groups=np.arange(900) // 3, holdout=0.2, explore=0.2, exact=False)
    for column in (plan.arm, plan.group, plan.propensity):
        assert (column.reshape(-1, 3) == column[::3, None]).all()
        assert len(np.unique(column)) > 2


@pytest.mark.parametrize(
    ("limits", "message"),
    [({"budget": 100}, "budget of 100 .* explore less"), ({"caps": [9000, 50, 9000]}, "cap of 50 on arm 'b'")],
)
def test_exploration_beyond_a_limit_raises(gain, limits, message):
    with pytest.raises(DataError, match=message):
        allocate(gain, COST, explore=0.5, arms=["a", "b", "c"], **limits)
