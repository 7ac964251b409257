from contextlib import suppress

# `make test-gpu` runs without it.
with suppress(ImportError):
    from hypothesis import HealthCheck, settings

    # Seeded, so that a failure in CI is the same failure here.
    unhurried = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
    settings.register_profile("seeded", unhurried, derandomize=True)
    settings.register_profile("fuzz", unhurried, derandomize=False, max_examples=5000)
    settings.load_profile("seeded")
