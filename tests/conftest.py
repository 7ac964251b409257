"""Decides which tests need a cluster, which of them share one, and in which order they run."""

from contextlib import suppress

import pytest

# By folder, the fixture that only the tests with a cluster use, directly or through another.
# The fault run needs a folder for its cluster, and the tests of its checker need none.
_CLUSTER_FIXTURES = {"controlplane": "box", "kubelet": "image", "faults": "tmp_path_factory"}

# `make test-gpu` runs without Hypothesis.
with suppress(ImportError):
    from hypothesis import HealthCheck, settings

    # The examples are seeded, so that a failure in CI is the same failure here.
    unhurried = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
    settings.register_profile("seeded", unhurried, derandomize=True)
    settings.register_profile("fuzz", unhurried, derandomize=False, max_examples=5000)
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # `make test-gpu` runs without xdist, and without the markers that pyproject.toml declares.
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        if cluster := _cluster_of(item):
            item.add_marker(pytest.mark.cluster)
            # xdist sends a whole group to one worker, so each cluster is started only once.
            item.add_marker(pytest.mark.xdist_group(cluster))
        if item.get_closest_marker("tour") and (cluster != "controlplane" or _settings_of(item)):
            raise pytest.UsageError(f"{item.nodeid}: the tour has one sandbox, at default settings")
    # Each change of settings restarts the scheduler, so tests with the same settings run together.
    places = [place for place, item in enumerate(items) if _cluster_of(item) == "controlplane"]
    ordered = sorted((items[place] for place in places), key=_settings_of)
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


def _cluster_of(item):
    """Names the cluster that the test runs in. Returns None if the test needs no cluster."""
    folder = item.path.parent.name
    if _CLUSTER_FIXTURES.get(folder) in item.fixturenames:
        return folder
    return "own-sandbox" if item.get_closest_marker("cluster") else None


def _settings_of(item):
    marker = item.get_closest_marker("settings")
    return str(marker.kwargs) if marker else ""
