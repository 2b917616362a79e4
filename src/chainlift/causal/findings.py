"""A problem that a check found, in the user's own column names."""

from dataclasses import dataclass
from typing import Literal

AssignmentKind = Literal["imbalance", "overlap", "strata", "row-order", "sample-ratio", "clusters", "mixed-ids"]
DataKind = Literal["leak", "structural-zero", "immature", "outlier", "missing", "labels", "drift"]
PrecisionKind = Literal["few-events", "few-clusters", "small-arm"]
MinorKind = Literal["id-like", "unused", "repeated-ids", "sampled"]  # these do not affect the validity of estimates
FindingKind = Literal[AssignmentKind, DataKind, PrecisionKind, MinorKind, "unresolved"]

MIN_SURPRISAL = 25.0  # a pattern's negative log probability: significant however many columns and values are tested
POST_TREATMENT_CAVEAT = (
    "No check finds every column that was recorded after the offer went out: leave any out with --drop."
)


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    message: str
    columns: tuple[str, ...] = ()
