"""Recognising a model's training rows, reordered or as a subset, without storing them.

The same customers may be in a later experiment, so matching features prove nothing. The evidence is that rows with an
uncommon outcome recur with the same arm and outcome.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from chainlift.io.storage import FeatureMatrix
from chainlift.parallel.threads import split_range

_MAX_HASHES = 2_048
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHUNK_ROWS = 20_000


@dataclass(frozen=True)
class Fingerprint:
    digest: str  # of all rows together
    row_hashes: np.ndarray  # the lowest feature hashes among the unique rows with an uncommon outcome
    outcome_codes: np.ndarray  # those rows' arm and funnel depth

    @classmethod
    def from_rows(cls, features: FeatureMatrix, arm: np.ndarray, reached: np.ndarray) -> Self:
        hashes, codes = _hash_rows(features), _encode_outcomes(arm, reached)
        digest, depth = _compute_digest(hashes, codes), codes % (reached.shape[1] + 1)
        common = np.argmax([np.count_nonzero(depth == level) for level in range(reached.shape[1] + 1)])
        uncommon = np.flatnonzero(depth != common)
        uncommon = uncommon[np.argsort(hashes[uncommon])]
        candidates = hashes[uncommon]
        hashes.sort()
        is_unique = np.searchsorted(hashes, candidates, "right") - np.searchsorted(hashes, candidates) == 1
        selected = np.flatnonzero(is_unique)[:_MAX_HASHES]
        return cls(digest, candidates[selected], codes[uncommon[selected]].astype(np.uint64))

    def matches_rows(self, features: FeatureMatrix, arm: np.ndarray, reached: np.ndarray) -> bool:
        hashes, codes = _hash_rows(features), _encode_outcomes(arm, reached)
        if _compute_digest(hashes, codes) == self.digest:
            return True
        matches = np.flatnonzero(hashes <= self.row_hashes.max(initial=0))
        matches = matches[np.isin(hashes[matches], self.row_hashes)]
        index = np.searchsorted(self.row_hashes, hashes[matches])
        match_count, has_same_outcome = len(np.unique(index)), self.outcome_codes[index] == codes[matches]
        return match_count >= 10 and len(np.unique(index[has_same_outcome])) > 0.9 * match_count


def _hash_rows(features: FeatureMatrix) -> np.ndarray:
    """Return one hash for each row. The low bits of each float are dropped, since machines may round differently."""
    factors = _mix_bits(np.arange(1, features.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes = np.empty(len(features), np.uint64)
    for rows in split_range(len(hashes), _CHUNK_ROWS):
        chunk = features[rows]
        hashes[rows] = _mix_bits(((chunk.view(np.uint32) << 1 >> 9) + (chunk < 0) * np.uint32(1 << 23)) @ factors)
    return hashes


def _mix_bits(values: np.ndarray) -> np.ndarray:
    values = values * _MULTIPLIER
    return (values ^ (values >> np.uint64(32))) * _MULTIPLIER


def _encode_outcomes(arm: np.ndarray, reached: np.ndarray) -> np.ndarray:
    return arm.astype(np.uint16) * (reached.shape[1] + 1) + reached.sum(axis=1, dtype=np.uint16)


def _compute_digest(hashes: np.ndarray, codes: np.ndarray) -> str:
    total = sum(int(_mix_bits(hashes[rows] + codes[rows]).sum()) for rows in split_range(len(hashes), _CHUNK_ROWS))
    return f"{len(hashes)}-{total % 2**64:x}"
