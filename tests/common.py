"""Constants and helpers that the end-to-end tests share."""

import os
from pathlib import Path

import pytest

ROLES = {"treatment": "offer", "control": "none", "funnel": ["click", "order"], "value": "spend", "id": "customer_id"}
# The only features that the fast test model can use.
NUMERIC_FEATURES = ["days_since_order", "past_spend", "share_on_sale", "member"]
DATA_DIRECTORY = os.environ.get("CHAINLIFT_DATA")  # read at import, since the download tests override the variable


def get_public_data_path(name):
    """Return the path of a public data set, or skip the test if it is missing."""
    if not DATA_DIRECTORY or not (path := Path(DATA_DIRECTORY, name)).exists():
        pytest.skip(f"Set CHAINLIFT_DATA to a directory that holds {name}.")
    return path


def is_near(estimate, truth, standard_errors=3.5):
    return abs(estimate.value - truth) <= standard_errors * estimate.error


def get_finding_kinds(audit):
    return {finding.kind for finding in audit.findings}


def get_effect(audit, arm, outcome):
    return next(row.effect for row in audit.effects if (row.arm, row.outcome) == (arm, outcome))


def covers_truth(audit, truth):
    """Return whether the last effect is within three standard errors of `truth`."""
    return is_near(audit.effects[-1].effect, truth, 3)


def get_message(audit, kind):
    return " ".join(finding.message for finding in audit.findings if finding.kind == kind)
