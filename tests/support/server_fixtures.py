"""Servers that start too slowly for one test, and so are shared. tests/conftest.py loads this as a plug-in."""

import pytest


@pytest.fixture(scope="session")
def opensearch_url():
    """One OpenSearch for the whole run. Tests keep apart by `servers.unique_service()`."""
    from support import servers

    with servers.opensearch() as url:
        yield url


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "opensearch_url" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.full)
            item.add_marker(pytest.mark.timeout(400))  # the first of them installs and starts it
            if not item.get_closest_marker("xdist_group"):
                item.add_marker(pytest.mark.xdist_group("opensearch"))
