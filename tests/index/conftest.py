import pytest

from feedloom.index import replica, view
from tests.shared_site import SharedSite


@pytest.fixture(scope="session")
def site_backup():
    """The keys of the populated site, once a test has created them."""
    return {}


@pytest.fixture
def site(server, clock, tmp_path, monkeypatch, site_backup):
    monkeypatch.setenv("FEEDLOOM_SNAPSHOT_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(view, "MIN_LARGE_ROW_COUNT", 50)
    monkeypatch.setattr(replica, "RETRY_SECONDS", 0.0)
    site = SharedSite(server, clock, tmp_path / "cache")
    if site_backup:
        site.restore_keys(site_backup)
    else:
        site.populate()
        site_backup.update(site.dump_keys())
    yield site
    for engine in site.engines:
        engine.close()
