"""Which values a model may store: none that identifies one person.

Labels are counted by customer. Where the data does not say who the customers are, a label on eight rows may be a
village or one person, so the column's name, the labels' format and their row counts decide.
"""

import re
import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from chainlift.io.strings import TEXT_TYPES, factorize, match_regex
from chainlift.io.table import Table

MIN_LABEL_CUSTOMERS = 5
MIN_IDENTIFIER = 10**6  # the smallest integer that may be a phone or account number

_MAX_ENUM_LABELS = 20  # a column with more labels may name people
_MIN_LABEL_ROWS = 30  # in such a column, if customers are unknown
_MIN_DOMINANT_LABEL_ROWS = 1_000  # the same, where most rows have a label that is rarer than that
_MIN_INFERRED_CUSTOMERS = 50
_SAMPLE_ROWS = 200

_PERSON = (
    "customer|cust|user|client|member|account|person|visitor|subscriber|contact|guest|patient|player|shopper|buyer"
    "|employee|student|recipient|donor|borrower|applicant|cardholder"
)
_CONTACT = "e ?mail|phone|telephone|tel|mobile|cell|msisdn"
_KEY = "id|uuid|guid|hash|number|num|no|nr"
# These patterns match a name in lower case, with a space between words.
_IDENTIFIER_NAME = re.compile(
    rf"(.* )?(({_PERSON}) ?(id|uuid|guid|hash|number|name)|({_CONTACT}) ?(address|hash|number)"
    r"|(first|last|full|given|family|sur|nick) ?name|ssn|iban|ip address|passport number)"
)
# These also name enumerations: `member` may hold tiers, and `phone` operating systems.
_AMBIGUOUS_NAME = re.compile(
    rf"(({_PERSON}|{_CONTACT}|home|work|primary|billing|shipping|delivery|street|hashed) )?"
    rf"(({_PERSON}|{_CONTACT}|login|cookie|passport|ip|address)( ?({_KEY}|key|code|ref|\d))?"
    rf"|(card|loyalty|loyalty card|device|national|tax) ?({_KEY}))|name|uid"
)
_PLACE_OR_PRODUCT_NAME = re.compile(
    r"(.* )?(city|town|state|province|county|country|region|district|market|zip|post(al)?|store|shop|branch|merchant"
    r"|restaurant|product|item|sku|brand|category|campaign|channel|segment|model|version|language)"
    rf"( ?({_KEY}|name|code))?"
)
_EMAIL_ADDRESS = r"[^\s@]@[^\s@]+\.\pL{2,}"
_PERSONAL_LABEL = "|".join(
    [
        _EMAIL_ADDRESS,
        r"^\+\d(?:[ ().-]*\d){7,14}$",  # an international phone number
        r"^(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}$",  # a North American one
        rf"^(?i:{_PERSON})[ _#-]?\d{{3,}}$",
    ]
)


class Customers:
    """Each row's customer: as given, or inferred from an identifier column on first use, in any thread."""

    def __init__(self, table: Table, feature_names: Sequence[str], given_codes: np.ndarray | None) -> None:
        self._table, self._feature_names, self._codes = table, feature_names, given_codes
        self._lock = threading.Lock()
        # An id that never repeats may be that of an order or a visit, so a feature can still show the customer.
        self._is_resolved = given_codes is not None and given_codes.max(initial=0) + 1 < len(given_codes)

    def get_codes(self) -> np.ndarray | None:
        with self._lock:
            if not self._is_resolved:
                self._infer_codes()
                self._is_resolved = True
            return self._codes

    def _infer_codes(self) -> None:
        """Use the column with the most distinct values among those that name people."""
        candidates = self._table.names if self._codes is None else self._feature_names
        best_count = _MIN_INFERRED_CUSTOMERS - 1
        for name in sorted(filter(self._is_customer_key, candidates)):
            codes, ids = factorize(self._table.get_ids(name))
            if len(ids) > best_count and np.mean(codes >= 0) > 0.5:
                self._codes, best_count = np.where(codes < 0, len(ids) + np.arange(len(codes)), codes), len(ids)

    def _is_customer_key(self, name: str) -> bool:
        sample = self._table.take(slice(_SAMPLE_ROWS)).get_array(name)
        if pa.types.is_nested(sample.type):
            return False
        if _IDENTIFIER_NAME.fullmatch(_split_words(name)):
            return True
        return sample.type in TEXT_TYPES and bool(match_regex(sample, _EMAIL_ADDRESS).mean() > 0.5)


def find_shared_labels(name: str, codes: np.ndarray, labels: Sequence[str], customers: Customers) -> np.ndarray:
    """Return whether each label of the column `name` belongs to several people. `codes` are -1 for a blank."""
    words, has_many_labels = _split_words(name), len(labels) > _MAX_ENUM_LABELS
    is_personal = match_regex(pa.array(labels, pa.string()), _PERSONAL_LABEL)
    has_identifier_name = _IDENTIFIER_NAME.fullmatch(words)
    if has_many_labels and (has_identifier_name or _AMBIGUOUS_NAME.fullmatch(words) or is_personal.mean() > 0.5):
        return np.zeros(len(labels), bool)
    if (customer_codes := customers.get_codes()) is not None:
        return ~is_personal & _has_enough_customers(codes, len(labels), customer_codes)
    if has_identifier_name:
        return np.zeros(len(labels), bool)
    if not has_many_labels or _PLACE_OR_PRODUCT_NAME.fullmatch(words):
        return ~is_personal
    row_counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    # Without the largest, so that one very active person does not make the others look like a long tail.
    other_counts = np.sort(row_counts)[:-1]
    is_sparse = other_counts[other_counts < _MIN_LABEL_ROWS].sum() > other_counts.sum() / 2
    return ~is_personal & (row_counts >= (_MIN_DOMINANT_LABEL_ROWS if is_sparse else _MIN_LABEL_ROWS))


def are_identifier_numbers(name: str, integers: np.ndarray) -> bool:
    """Return whether a column of `integers` holds phone, account or article numbers, which are labels."""
    sample = np.unique(integers[:: len(integers) // 1_000 + 1]).astype(np.float64)
    low, high = sample[len(sample) // 20], sample[-1 - len(sample) // 20]  # which ignores placeholders such as 0
    words = _split_words(name)
    if _IDENTIFIER_NAME.fullmatch(words) or _AMBIGUOUS_NAME.fullmatch(words):
        return bool(low >= MIN_IDENTIFIER / 10 or high >= MIN_IDENTIFIER)
    is_unix_time = any(low >= 9.4e8 * scale and high < 2.2e9 * scale for scale in (1, 1e3, 1e6, 1e9))  # 2000 to 2039
    is_date_digits = any(low >= 1900 * scale and high < 2100 * scale for scale in (1e6, 1e8, 1e10))
    is_rounded_amount = np.mean(sample % 100 == 0) > 0.5
    is_quantity = is_unix_time or is_date_digits or is_rounded_amount
    return bool(low >= 1e8 and len(sample) > _MAX_ENUM_LABELS and not is_quantity)


def _has_enough_customers(codes: np.ndarray, label_count: int, customer_codes: np.ndarray) -> np.ndarray:
    """Return whether each label has `MIN_LABEL_CUSTOMERS`, or all of them. The first rows suffice for common labels."""
    counts, stride = np.zeros(label_count + 1, np.int64), int(customer_codes.max()) + 1
    limit = min(MIN_LABEL_CUSTOMERS, max(stride, 2))
    for row_count in (20_000, len(codes)):
        is_below_limit = counts < limit
        is_below_limit[-1] = False  # the entry of code -1
        rows = np.flatnonzero(is_below_limit[codes[:row_count]])
        pairs = np.unique(codes[rows].astype(np.int64) * stride + customer_codes[rows])
        counts[is_below_limit] = np.bincount(pairs // stride, minlength=len(counts))[is_below_limit]
    return counts[:-1] >= limit


def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
