"""A campaign's decisions and totals in SQLite, shared by every process that serves it."""

import json
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from chainlift.errors import DataError
from chainlift.policy.online import Decision, OnlinePlan, Unit, Usage

LOCK_TIMEOUT = 5.0  # seconds
RETRY_INTERVAL = 0.001  # seconds

_APPLICATION_ID = int.from_bytes(b"CLft")
_FORMAT = 1
_SCHEMA = (
    "CREATE TABLE campaign (digest TEXT NOT NULL, name TEXT, key_column TEXT)",
    "CREATE TABLE totals (arm TEXT PRIMARY KEY, key_count INTEGER NOT NULL, spend REAL NOT NULL) WITHOUT ROWID",
    """CREATE TABLE decisions (
        key_hash INTEGER PRIMARY KEY, arm TEXT NOT NULL, "group" TEXT NOT NULL, propensity REAL NOT NULL,
        charge REAL NOT NULL, members TEXT NOT NULL  -- JSON: [expected_gain, expected_cost] for each member
    )""",
)
_SELECT_DECISION = 'SELECT arm, "group", propensity, charge, members FROM decisions WHERE key_hash = ?'
_ADD_TO_TOTALS = (
    "INSERT INTO totals VALUES (?, 1, ?) "
    "ON CONFLICT (arm) DO UPDATE SET key_count = key_count + 1, spend = spend + excluded.spend"
)


def get_default_path(plan_path: Path, plan: OnlinePlan) -> Path:
    """Return the campaign's ledger path in the directory of `plan_path`."""
    return plan_path.expanduser().resolve().with_name(f"ledger-{plan.campaign_digest}.sqlite")


def is_busy(error: sqlite3.Error) -> bool:
    """Return whether `error` is SQLITE_BUSY or one of its extended codes: another connection holds a lock."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


class SpendLedger:
    """Callers must serialize `record_decisions`. It never waits for a lock, so an event loop may call it."""

    def __init__(self, path: Path, plan: OnlinePlan) -> None:
        """Open or create the ledger at `path`. Raise DataError if it is unwritable or not the ledger of `plan`."""
        self.path, self.plan = path.expanduser().resolve(), plan
        deadline = time.monotonic() + LOCK_TIMEOUT
        while True:
            try:
                self._connection = self._open_connection()
                return
            except (OSError, sqlite3.Error) as error:
                # A busy timeout is not enough: the switch to WAL can fail without calling SQLite's busy handler.
                if not (isinstance(error, sqlite3.Error) and is_busy(error) and time.monotonic() < deadline):
                    raise DataError(
                        f"Cannot open the ledger {self.path}: {error}. "
                        "Pass --ledger with this campaign's ledger, or a new file in a writable local directory."
                    ) from error
            time.sleep(RETRY_INTERVAL)

    def _open_connection(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            # Each decision rewrites two pages. Small ones let a checkpoint, with its fsyncs, cover more requests.
            connection.execute("PRAGMA page_size = 1024")
            connection.execute("PRAGMA wal_autocheckpoint = 4000")
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if connection.execute("SELECT 1 FROM sqlite_schema").fetchone():
                    self._validate_campaign(connection)
                else:
                    self._create_schema(connection)
                connection.execute(f"PRAGMA user_version = {_FORMAT}")  # always writes, so a read-only file fails here
            connection.execute("PRAGMA journal_mode = WAL")
            # In WAL mode, a commit then survives the death of the process without an fsync for each request.
            connection.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            connection.close()
            raise
        return connection

    def _create_schema(self, connection: sqlite3.Connection) -> None:
        plan = self.plan
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        for statement in _SCHEMA:
            connection.execute(statement)
        connection.execute(
            "INSERT INTO campaign VALUES (?, ?, ?)", (plan.campaign_digest, plan.campaign, plan.roles.id)
        )

    def _validate_campaign(self, connection: sqlite3.Connection) -> None:
        if connection.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise DataError(f"{self.path} is a database, but not a chainlift ledger. Pass --ledger with a new file.")
        if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > _FORMAT:
            raise DataError(f"{self.path} has format {version}, and this chainlift reads up to {_FORMAT}. Upgrade it.")
        digest, name, key_column = connection.execute("SELECT digest, name, key_column FROM campaign").fetchone()
        if digest != self.plan.campaign_digest:
            raise DataError(
                f"A ledger belongs to one campaign, and {self.path} belongs to "
                f"{repr(name) if name else 'another, unnamed plan'}. Serve that campaign's plan.json to continue it, "
                "or pass --ledger with a new file to start this one with nothing spent."
            )
        if key_column != self.plan.roles.id:
            raise DataError(
                f"A campaign has one key column: {self.path} counts {name!r} by {key_column!r}, but the plan's key is "
                f"{self.plan.roles.id!r}. Plan with the same --id and --assign-by, or with a new --campaign."
            )

    def record_decisions(self, units: Sequence[Unit]) -> tuple[list[Decision], list[Decision]]:
        """Return each unit's decision, and those of them that are new, once all are committed.

        Raises:
            sqlite3.Error: Nothing was recorded. Retry if `is_busy`.
        """
        decisions, new_decisions = [], []
        with self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")  # takes the write lock, so the totals cannot change before COMMIT
            usage = _select_usage(connection)
            for unit in units:
                if stored := connection.execute(_SELECT_DECISION, (unit.key_hash,)).fetchone():
                    decisions.append(Decision._make((*stored[:-1], json.loads(stored[-1]))))
                    continue
                decision = self.plan.decide_unit(unit, usage)
                usage.add_decision(decision)
                connection.execute(
                    "INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?)",
                    (unit.key_hash, *decision[:-1], json.dumps(decision.members)),
                )
                connection.execute(_ADD_TO_TOTALS, (decision.arm, decision.charge))
                decisions.append(decision)
                new_decisions.append(decision)
        return decisions, new_decisions

    def read_usage(self) -> Usage:
        """Return the committed totals of all processes. Any thread may call this; it does not wait for writers."""
        uri = f"{self.path.as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, timeout=LOCK_TIMEOUT, uri=True)) as connection:
            return _select_usage(connection)

    def close(self) -> None:
        self._connection.close()


def _select_usage(connection: sqlite3.Connection) -> Usage:
    totals = connection.execute("SELECT arm, key_count, spend FROM totals").fetchall()
    return Usage(sum(spend for _, _, spend in totals), {arm: key_count for arm, key_count, _ in totals})
