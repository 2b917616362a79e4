"""Public experiments, with the roles of their columns. Downloads are verified by checksum and cached."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pooch
import pyarrow as pa

from chainlift.errors import DataError, summarize_error
from chainlift.files import StrPath

CACHE_VARIABLE = "CHAINLIFT_DATA"


@dataclass(frozen=True)
class Download:
    name: str
    url: str
    sha256: str


HILLSTROM = Download(
    "hillstrom.csv",
    "http://www.minethatdata.com/Kevin_Hillstrom_MineThatData_E-MailAnalytics_DataMiningChallenge_2008.03.20.csv",
    "0e5893329d8b93cefecc571777672028290ab69865718020c78c7284f291aece",
)
CRITEO = Download(
    "criteo-research-uplift-v2.1.csv.gz",
    "https://huggingface.co/datasets/criteo/criteo-uplift/resolve/2424920019e49d52d72c13ac1143ec5d53af276b/"
    "criteo-research-uplift-v2.1.csv.gz",
    "2716e1bf0fd157a93b5bf86924d9088419dfbac2022c6cd90030220634f616dc",
)
MT_LIFT_HOME = "https://github.com/MTDJDSP/MT-LIFT"


@dataclass(frozen=True)
class PublicData:
    """A table and its column roles, for `chainlift.run(data.table, **data.roles)`."""

    table: pa.Table
    roles: dict[str, Any]
    test: pa.Table | None = None  # the publisher's test split, if there is one


def load_hillstrom(path: StrPath | None = None, *, rows: int | None = None) -> PublicData:
    """Load Kevin Hillstrom's e-mail experiment of 2008: a (64,000, 12) table with three arms.

    `path` is a local copy to read instead of the download. `rows` is the size of a repeatable random sample.

    >>> data = load_hillstrom(rows=10_000)  # doctest: +SKIP
    """
    features = ["recency", "history_segment", "history", "mens", "womens", "zip_code", "newbie", "channel"]
    roles = _build_roles("segment", "No E-Mail", ["visit", "conversion"], features) | {"value": "spend"}
    return PublicData(_read_csv(path or fetch_file(HILLSTROM), roles, rows), roles)


def load_criteo(path: StrPath | None = None, *, rows: int | None = None) -> PublicData:
    """Load CRITEO-UPLIFT v2.1 (Diemert et al. 2018; CC BY-NC-SA 4.0): a (14 million, 15) table, 85% treated.

    `path` is a local copy to read instead of the 311 MB download. `rows` is the size of a repeatable random sample; the
    file is sorted by arm, so its first rows are not one. The column `exposure` leaks the arm and is omitted.

    >>> data = load_criteo(rows=1_000_000)  # doctest: +SKIP
    """
    roles = _build_roles("treatment", 0, ["visit", "conversion"], [f"f{index}" for index in range(12)])
    return PublicData(_read_csv(path or fetch_file(CRITEO), roles, rows), roles)


def load_mt_lift(folder: StrPath, *, rows: int | None = None) -> PublicData:
    """Load Meituan's coupon experiment: `table` and `test`, each (rows, 102), with five arms.

    `folder` is the directory with train.csv and test.csv. `rows` is the size of a repeatable random sample of each.

    >>> data = load_mt_lift("~/MT-LIFT", rows=1_000_000)  # doctest: +SKIP
    """
    roles = _build_roles("treatment", 0, ["click", "conversion"], [f"f{index}" for index in range(99)])
    train, test = (Path(folder, name).expanduser() for name in ("train.csv", "test.csv"))
    if not (train.is_file() and test.is_file()):
        raise DataError(f"{folder} must contain train.csv and test.csv. Download them from {MT_LIFT_HOME}.")
    return PublicData(_read_csv(train, roles, rows), roles, _read_csv(test, roles, rows))


def fetch_file(download: Download) -> Path:
    """Return the cached file, downloading it if it is missing or corrupt. CHAINLIFT_DATA sets the cache directory."""
    directory = os.environ.get(CACHE_VARIABLE) or pooch.os_cache("chainlift")
    try:
        return Path(pooch.retrieve(download.url, f"sha256:{download.sha256}", download.name, directory))
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot fetch {download.url}: {str(error).rstrip('.')}. Try again, or get a copy and pass its path."
        ) from error


def _build_roles(treatment: str, control: str | int, funnel: list[str], features: list[str]) -> dict[str, Any]:
    return {"treatment": treatment, "control": control, "funnel": funnel, "features": features}


def _read_csv(path: StrPath, roles: dict[str, Any], rows: int | None) -> pa.Table:
    if rows is not None and not (isinstance(rows, int) and rows > 0):
        raise DataError(f"rows must be a positive integer, but is {rows!r}.")
    columns = [*roles["features"], roles["treatment"], *roles["funnel"], *filter(None, [roles.get("value")])]
    # A sample is repeatable only on one thread. It streams, so the whole file is never in memory.
    sample, config = (f"USING SAMPLE reservoir({rows} ROWS) REPEATABLE (0)", {"threads": "1"}) if rows else ("", {})
    # Integers in a file's first rows may be followed by fractions, which an integer column would round.
    query = f"SELECT {', '.join(columns)} FROM read_csv(?, auto_type_candidates = ['DOUBLE', 'VARCHAR']) {sample}"
    try:
        with duckdb.connect(config={**config}) as database:
            return database.sql(query, params=[str(Path(path).expanduser())]).to_arrow_table()
    except duckdb.Error as error:
        raise DataError(
            f"Cannot read {path}: {summarize_error(error)}. Check that it is the published file, and complete."
        ) from error
