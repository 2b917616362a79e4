"""The loaders, against a server on this machine."""

import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest
from common import get_public_data_path

import chainlift
from chainlift import DataError
from chainlift.datasets import public


def build_sorted_table(rows, features, first_stage):
    """Mimic Criteo's file: the treated rows come first, and `exposure` leaks the arm."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, features)).round(3)).add_prefix("f")
    treated, reached = np.arange(rows) < 0.85 * rows, rng.random(rows)
    columns = {"treatment": treated, "conversion": reached < 0.1, first_stage: reached < 0.3, "exposure": treated}
    return table.join(pd.DataFrame(columns).astype(int))


@pytest.fixture
def serve_download(tmp_path, monkeypatch):
    """Yield a function that serves bytes as a download, and returns the served file and the list of requests."""
    served_directory, requests = tmp_path / "site", []
    served_directory.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def serve_download(name, content, sha256=None):
        file = served_directory / getattr(public, name).name
        file.write_bytes(content)
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        monkeypatch.setattr(
            public, name, public.Download(file.name, url, sha256 or hashlib.sha256(content).hexdigest())
        )
        return file, requests

    monkeypatch.setenv(public.CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=served_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield serve_download
        server.shutdown()


CRITEO = gzip.compress(build_sorted_table(5_000, 12, "visit").to_csv(index=False).encode())


def test_a_download_is_cached_and_fetched_again_if_corrupt(serve_download, tmp_path):
    file, requests = serve_download("CRITEO", CRITEO)
    table = chainlift.load_criteo().table
    assert len(table) == 5_000 and chainlift.load_criteo().table == table and len(requests) == 1
    (tmp_path / "cache" / file.name).write_bytes(CRITEO[:100])
    assert chainlift.load_criteo().table == table and len(requests) == 2


@pytest.mark.parametrize(("failure", "message"), [("changed", "SHA256"), ("missing", "404")])
def test_a_changed_or_missing_download_raises_and_is_not_cached(serve_download, tmp_path, failure, message):
    file, _ = serve_download("CRITEO", CRITEO)
    file.write_bytes(CRITEO + b" ") if failure == "changed" else file.unlink()
    with pytest.raises(DataError, match=f"{message}.*pass its path"):
        chainlift.load_criteo()
    assert not list((tmp_path / "cache").iterdir())


def test_a_sample_of_a_sorted_file_is_random_repeatable_and_fits_its_roles(serve_download):
    serve_download("CRITEO", CRITEO)
    data = chainlift.load_criteo(rows=1_000)
    assert data.table == chainlift.load_criteo(rows=1_000).table
    audit = chainlift.audit(data.table, **data.roles)
    assert list(audit.arms) == ["0", "1"] and 110 < audit.arms["0"].rows < 190
    assert "exposure" not in data.table.column_names and len(audit.features) == 12


def test_hillstrom_has_the_published_checksum_and_rates(serve_download):
    serve_download("HILLSTROM", get_public_data_path("hillstrom.csv").read_bytes(), public.HILLSTROM.sha256)
    data = chainlift.load_hillstrom()
    visits = data.table.to_pandas().groupby(data.roles["treatment"]).visit.mean()
    assert visits[data.roles["control"]] == pytest.approx(0.10617, abs=1e-5)


def test_mt_lift_is_read_from_a_directory(tmp_path):
    build_sorted_table(50, 99, "click").to_csv(tmp_path / "train.csv", index=False)
    with pytest.raises(DataError, match=r"must contain train\.csv and test\.csv"):
        chainlift.load_mt_lift(tmp_path)
    build_sorted_table(20, 99, "visit").to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(DataError, match="click"):
        chainlift.load_mt_lift(tmp_path)
    build_sorted_table(20, 99, "click").to_csv(tmp_path / "test.csv", index=False)
    data = chainlift.load_mt_lift(tmp_path, rows=30)
    assert (data.table.shape, data.test.shape) == ((30, 102), (20, 102))
