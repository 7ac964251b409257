"""A seeded sample. `python -m benchmarks.node_filters --scores` is the long form."""

import pytest

from tests.comparison.real_scheduler import real_scheduler
from tests.comparison.scores import KINDS, ScoreComparison


@pytest.mark.cluster
async def test_each_node_gets_the_total_that_kube_scheduler_gives_it(tmp_path):
    comparison = ScoreComparison()
    async with real_scheduler(tmp_path) as scheduler:
        for seed in range(2):
            await comparison.run(scheduler, seed)
    assert not comparison.mismatches, "\n".join(comparison.mismatches[:20])
    assert comparison.pods > 60
    assert [kind for kind in KINDS if comparison.decisive[kind] < 3] == []
