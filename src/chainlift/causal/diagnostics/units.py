"""The unit of randomisation: a column whose rows share an arm, and ids that were logged under several arms."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from chainlift.causal.design_record import DesignRecord
from chainlift.causal.experiment import Experiment
from chainlift.causal.findings import MIN_SURPRISAL
from chainlift.data.checks import read_unit_codes
from chainlift.data.dataset import cross_tabulate
from chainlift.data.encoder import ID_NAME
from chainlift.errors import DataError
from chainlift.io.column import as_arrow
from chainlift.io.strings import factorize
from chainlift.io.table import Table

_SAMPLE_ROWS = 20_000
_ROWS_PER_ROOT = 100  # 100 * sqrt(n) rows of n contain 5,000 complete households of two
_MIN_AGREEMENT = 0.8  # Cohen's kappa between the arms of rows that share a value
_MIN_UNITS = 8  # a column with fewer values is treated as a rule that set the arm


def exclude_mixed_ids(experiment: Experiment, record: DesignRecord) -> Experiment:
    """Give weight 0 to ids that were logged under several arms, unless each row was randomised afresh."""
    column = experiment.roles.id
    if not (column and experiment.repeated_id_count):
        return experiment
    record.checks.append("ids logged under several arms")
    unit, arm = read_unit_codes(experiment.table, column), experiment.dataset.arm
    sizes, first_arm = np.bincount(unit), np.empty(unit.max() + 1, arm.dtype)
    first_arm[unit] = arm
    is_mixed = np.bincount(unit, first_arm[unit] != arm) > 0
    mixed_count, repeated_count = int(is_mixed.sum()), int((sizes > 1).sum())
    if not 0 < mixed_count < len(sizes) / 2 or experiment.design.given_propensity is not None:
        return experiment
    size, size_count = np.unique(sizes[sizes > 1], return_counts=True)
    probability = 1 - ((np.bincount(arm) / len(arm))[:, None] ** size).sum(axis=0)
    expected, variance = size_count @ probability, size_count @ (probability * (1 - probability))
    excess = mixed_count - expected
    limit = 0.4 * (repeated_count - expected if excess > 0 else expected)
    # Fresh draws have their own outcomes. Rows that merely repeat an id carry the same one under each arm.
    events = np.bincount(unit, experiment.dataset.reached[:, -1])[is_mixed]
    agreeing, rate = np.count_nonzero(events == sizes[is_mixed]), experiment.dataset.reached[:, -1].mean()
    has_same_outcome = agreeing >= 0.95 * np.count_nonzero(events) and agreeing * (1 - rate) >= 10
    is_plausible = abs(excess) <= max(3 * np.sqrt(variance), limit) and not (mixed_count == repeated_count < 20)
    if is_plausible and not has_same_outcome:
        return experiment
    excluded = is_mixed[unit]
    message = (
        f"{mixed_count:,} of the {len(sizes):,} ids in {column!r} were logged under more than one arm, although the "
        f"experiment gives the others one each. Their {excluded.sum():,} rows are left out, since their outcomes "
        "cannot be attributed to either arm."
    )
    statement = f"{mixed_count:,} ids with several arms are left out."
    record.add_finding("mixed-ids", message, column, correction=statement)
    return experiment.reweight(~excluded)


def detect_unit(
    experiment: Experiment, names: Sequence[str], times: Mapping[str, np.ndarray], record: DesignRecord
) -> tuple[Experiment, list[str]]:
    """Find the coarsest of the columns `names`, or of the days in `times`, by which arms were assigned.

    Returns the experiment with that column as its cluster, and a list of that column, if any. `roles.cluster` is
    unchanged, so plans still assign each customer separately.
    """
    if not experiment.has_constant_propensity:
        return experiment, []  # a logged policy also gives similar rows one arm
    record.checks.append("an undeclared unit of randomisation")
    rows = experiment.sample_rows(max(_SAMPLE_ROWS, int(_ROWS_PER_ROOT * len(experiment) ** 0.5)))
    if experiment.dataset.unit is not None:  # only a coarser unit is of interest
        rows = np.sort(rows[np.unique(experiment.dataset.unit[rows], return_index=True)[1]])
    subset, arm, stratum = experiment.table.take(rows), experiment.dataset.arm[rows], experiment.dataset.stratum[rows]
    candidates = []
    for name in dict.fromkeys([*names, *times]):
        with suppress(DataError, pa.ArrowException):  # such as a dropped column of lists
            values = as_arrow(np.floor(times[name][rows]) if name in times else subset.get_values(name))
            if name not in experiment.roles.strata and (candidate := _test_column(name, values, arm, stratum)):
                candidates.append((*candidate, name))
    if not candidates:
        return experiment, []
    *_, name = min(candidates)
    if name in times:
        unit, label = np.unique(np.floor(times[name]), return_inverse=True)[1], f"a day of {name!r}"
    else:
        unit, label = read_unit_codes(experiment.table, name), repr(name)
    message = (
        f"Rows that share {label} got the same arm, so its {unit.max() + 1:,} values are taken as the units that were "
        "randomised, in splits and intervals. Plans still give each customer their own arm and cost; pass --cluster or "
        "--assign-by for one arm per unit."
    )
    record.add_finding("clusters", message, name, correction=f"The unit of randomisation is {label} (detected).")
    return experiment.replace_dataset(unit=unit), [name]


def _test_column(name: str, values: pa.Array, arm: np.ndarray, stratum: np.ndarray) -> tuple[int, bool] | None:
    """If rows that share one of `values` share an arm, return the number of units, and whether they are numbers."""
    if pa.types.is_floating(values.type) and (values[:100].to_numpy(zero_copy_only=False) % 1 > 0).any():
        return None
    codes, distinct = factorize(values)
    codes, arm, stratum = codes[codes >= 0], arm[codes >= 0], stratum[codes >= 0]
    if len(codes) < len(values) / 2 or not _MIN_UNITS <= len(distinct) < len(codes):
        return None
    counts = cross_tabulate(codes, arm, weight=None)
    sizes, expected_agreement = counts.sum(axis=1), _compute_expected_agreement(arm, stratum)
    # Each unit counts by its size and not by its pairs, so that one large group, such as blanks, cannot decide.
    partner_count = (sizes - 1).clip(0)
    agreeing = ((counts * (counts - 1)).sum(axis=1) / sizes.clip(1)).sum()
    disagreeing = partner_count.sum() - agreeing
    if (
        disagreeing >= (1 - _MIN_AGREEMENT) * (1 - expected_agreement) * partner_count.sum()
        or -partner_count.sum() * np.log(expected_agreement) < MIN_SURPRISAL * (1 + (disagreeing > 0))
        or sizes.max() > len(codes) / 2
    ):
        return None
    if counts[:, 0].max() > 0.9 * counts[:, 0].sum():  # one value for all of control describes the offer
        return None
    column = Table.from_data({name: distinct})
    is_number = column.get_type(name) in ("number", "date") and not ID_NAME.search(name)
    if is_number:  # a threshold on a number also gives equal values equal arms, and their neighbours too
        ordered = counts.argmax(axis=1)[np.argsort(column.get_numbers(name))]
        expected_changes = 1 - _compute_expected_agreement(ordered, np.zeros_like(ordered))
        if np.mean(ordered[1:] != ordered[:-1]) < 0.4 * expected_changes:
            return None
    return len(distinct), is_number


def _compute_expected_agreement(arm: np.ndarray, stratum: np.ndarray) -> float:
    """Return the probability that two rows of one stratum share an arm."""
    counts = cross_tabulate(stratum, arm, weight=None)
    return float(((counts**2).sum(axis=1) / counts.sum(axis=1).clip(1)).sum() / len(arm))
