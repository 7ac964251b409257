"""`make faults` is the long run."""

import pytest

from tests.faults import faults
from tests.faults.rig import fault_rig
from tests.faults.running import Run


@pytest.mark.timeout(600)
async def test_every_promise_holds_through_an_upgrade_and_each_kind_of_fault(tmp_path):
    kinds = 1 + len(faults.RESTARTS + faults.OF_THE_NETWORK + faults.OTHERS)
    async with fault_rig(tmp_path, nodes=4, lease_seconds=5) as rig:
        outcome = await Run(rig, seed=1).go(pods=200, count=kinds)
    assert (outcome.violations, outcome.upgrade_refusals) == ([], [])
    assert len(outcome.faults) == kinds
    assert outcome.versions > outcome.bound > 100
