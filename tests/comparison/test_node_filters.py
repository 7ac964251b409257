"""A seeded sample. `python -m benchmarks.node_filters` is the long form."""

from collections import Counter

import pytest

from tests.comparison import coverage
from tests.comparison.mismatches import Comparison
from tests.comparison.real_scheduler import real_scheduler
from tests.comparison.samples import draw_sample
from tests.kube_model.filters import RULES

# Between them, these samples give every rule and every field a say.
SEEDS = (0, 2, 7)


@pytest.mark.cluster
async def test_exactly_the_feasible_nodes_reach_the_extender(tmp_path):
    comparison = Comparison()
    async with real_scheduler(tmp_path) as scheduler:
        for seed in SEEDS:
            await comparison.run(scheduler, seed)
    assert not comparison.mismatches, "\n".join(comparison.mismatches[:20])
    # Calling every pod unknown would pass the line above.
    assert 0 < comparison.unknown < comparison.pods / 8


def test_each_rule_alone_refuses_some_nodes_and_many_nodes_pass():
    counts = sum((coverage.decisive_rules(draw_sample(seed)) for seed in SEEDS), Counter())
    assert [rule for rule in RULES if counts[rule] < 5] == []
    assert counts["none"] > 500


@pytest.mark.parametrize("field", coverage.FIELDS)
def test_leaving_out_a_field_changes_some_answer(field):
    assert any(coverage.is_decisive(field, draw_sample(seed)) for seed in SEEDS)
