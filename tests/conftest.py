from contextlib import suppress

import pytest

_WITH_A_CLUSTER = {"controlplane", "faults", "kubelet", "test_sandbox.py"}

# `make test-gpu` runs without it.
with suppress(ImportError):
    from hypothesis import HealthCheck, settings

    # Seeded, so that a failure in CI is the same failure here.
    unhurried = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
    settings.register_profile("seeded", unhurried, derandomize=True)
    settings.register_profile("fuzz", unhurried, derandomize=False, max_examples=5000)
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        if _WITH_A_CLUSTER & {item.path.name, item.path.parent.name}:
            item.add_marker(pytest.mark.cluster)
        group = "clusters" if item.get_closest_marker("cluster") else "rest"
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))
    # Each change of settings restarts the scheduler, so tests with the same ones run together.
    places = [n for n, item in enumerate(items) if item.path.parent.name == "controlplane"]
    for place, item in zip(places, sorted((items[n] for n in places), key=_settings), strict=True):
        items[place] = item


def _settings(item):
    marker = item.get_closest_marker("settings")
    return str(marker.kwargs) if marker else ""
