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
        item.add_marker(pytest.mark.xdist_group(group))
