from hypothesis import settings

# Seeded, so that a failure in CI is the same failure here.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
